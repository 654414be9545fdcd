//! The plan, driven against a simulated cluster.

mod kubelet;
mod logs;
mod nodes;
mod property;
mod queued;
mod stories;
mod world;
