//! The plan, driven against a simulated cluster.

mod driver;
mod kubelet;
mod logs;
mod nodes;
mod property;
mod queued;
mod stories;
mod world;
