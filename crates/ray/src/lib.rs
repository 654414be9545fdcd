//! The RayService, RayCluster and RayJob reconcilers.
//!
//! `cluster` plans a RayCluster's pods. `service` plans a RayService's clusters and moves its
//! traffic. `job` plans a RayJob's attempts. Calls to Ray's `dashboard` and reads of a pod's Events
//! have their own work queues, so that a slow one delays no reconcile.

mod apply;
mod auth;
mod backoff;
mod cluster;
mod dashboard;
mod engine;
mod heartbeats;
mod job;
mod json;
mod memory;
mod observe;
mod plan;
mod queue;
mod reconcilers;
mod record;
mod render;
mod report;
mod service;
mod settings;
mod spec_hash;
#[cfg(test)]
mod testing;
mod unwatched;
mod users;

pub use reconcilers::run;
pub use render::{objects_of_cluster, objects_of_job, objects_of_service};
pub use settings::Settings;
