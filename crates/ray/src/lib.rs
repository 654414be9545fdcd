//! The RayService and RayCluster reconcilers.
//!
//! `cluster` keeps a RayCluster's pods. `service` keeps a RayService's clusters and moves its
//! traffic. Calls to Ray's `dashboard` and reads of a pod's Events have queues of their own, so that
//! a slow one holds up no plan.

mod apply;
mod auth;
mod backoff;
mod cluster;
mod dashboard;
mod engine;
mod json;
mod memory;
mod observe;
mod plan;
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

pub use reconcilers::run;
pub use render::{objects_of_cluster, objects_of_service};
pub use settings::Settings;
