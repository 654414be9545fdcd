//! The plan, driven against a simulated cluster.

mod kubelet;
mod property;
mod queued;
mod stories;
mod world;
