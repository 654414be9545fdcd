//! What plays the world around Slipway, so that the truth about each program, image and delivery
//! is known.

mod kubelet;
mod nodes;
mod program;
mod sites;

pub use nodes::{Nodes, evict};
pub use sites::{Site, Sites, code};

/// Kubernetes' times are in whole seconds.
fn seconds(time: jiff::Timestamp) -> String {
    format!("{time:.0}")
}
