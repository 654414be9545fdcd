//! Turns a BentoRequest into an image and a Bento.
//!
//! `control` watches requests and writes their status. For each revision of a request it starts a
//! `build`, which downloads the bento (`source`), finds its environment in the Dockerfile
//! (`recipe`), has a `pod` build whatever the `registry` lacks, and appends the code and the models
//! as `layers`.
//!
//! A bento is BentoML's archive of a service, and its environment is the part of its image that
//! does not depend on its code or models. A build that appends layers to an existing environment
//! needs no pod, which is called the fast path. "The operator" is whoever installed Slipway.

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
