//! The RayService and RayCluster reconcilers.
//!
//! Three queues share the watches. `cluster` keeps a RayCluster's pods. `service` keeps a
//! RayService's clusters and moves its traffic. `dashboard` alone talks to Ray, so that a head that
//! hangs holds up no plan.

mod apply;
mod cluster;
mod dashboard;
mod engine;
mod json;
mod memory;
mod observe;
mod onlooker;
mod pass;
mod pauses;
mod plan;
mod render;
mod report;
mod service;
mod settings;
mod shape;
#[cfg(test)]
mod testing;

pub use engine::run;
pub use render::objects_of_service;
pub use settings::Settings;
