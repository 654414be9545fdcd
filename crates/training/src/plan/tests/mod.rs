//! The plan, driven against a simulated cluster.

mod kubelet;
mod property;
mod stories;
mod world;
