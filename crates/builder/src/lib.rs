//! Turns a BentoRequest into an image and a Bento.
//!
//! `control` watches requests and writes their status. For each edit it starts a run (`build`),
//! which downloads the bento (`source`), finds its environment in the Dockerfile (`recipe`), has a
//! `pod` build whatever the `registry` lacks, and appends the code and the models as `layers`.

mod build;
mod cluster_config;
mod control;
mod error;
mod layers;
mod network;
mod pod;
mod progress;
mod recipe;
mod reference;
mod registry;
mod request;
mod scratch;
mod secret_args;
mod security_context;
mod semaphore;
mod settings;
mod source;
mod streams;

pub use control::run;
pub use settings::Settings;
