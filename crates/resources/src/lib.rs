//! The Kubernetes resources that Slipway serves, and the reading and checking of their manifests.
//! Nothing here does I/O.

pub mod after;
pub mod bad_node;
pub mod bento;
pub mod changes;
pub mod claim;
pub mod code;
mod crd;
pub mod demand;
pub mod failure;
pub mod json;
pub mod kinds;
pub mod kueue;
pub mod labels;
pub mod lifecycle;
pub mod manifest;
pub mod notification;
pub mod placement;
pub mod problem;
pub mod quantity;
pub mod queue;
pub mod ranges;
pub mod ray;
pub mod reason;
pub mod record;
pub mod schedulers;
pub mod schema;
pub mod status;
pub mod text;
pub mod time;
pub mod training;
pub mod workload;

pub use crd::job_crd;
