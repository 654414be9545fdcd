//! Fakes of the nodes and servers around Slipway. They record what really happened to each
//! container, image and notification.

mod kubelet;
mod nodes;
mod program;
mod servers;

pub use nodes::{Nodes, evict};
pub use servers::{FakeServer, FakeServers, code};

/// Kubernetes' times are in whole seconds.
fn seconds(time: jiff::Timestamp) -> String {
    format!("{time:.0}")
}
