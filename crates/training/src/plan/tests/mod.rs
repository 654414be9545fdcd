//! The plan, driven against a simulated cluster.

mod hangs;
mod kubelet;
mod nodes;
mod property;
mod queued;
mod stories;
mod world;
