//! The runtime, the status service and the server. The tests play the reconcilers' part.

mod access;
mod bounds;
mod history;
mod kube_events;
mod leases;
mod lineage;
mod outages;
mod process;
pub mod rig;
mod slow;
mod stream;
mod time_split;
