//! What Ray Serve reports about a cluster.

use std::collections::BTreeMap;

use slipway_resources::ray::ApplicationStatus;

/// What one head said in one visit. The applications were read after the config was sent.
#[derive(Clone, Debug, PartialEq)]
pub struct ServeObservation {
    pub head_uid: String,
    /// The config that the cluster was meant to have at the time.
    pub config_id: String,
    pub state: ServeState,
    pub applications: BTreeMap<String, ApplicationStatus>,
    /// Whether the head's proxy is healthy. `None` if nothing on the head could be reached.
    pub head_serves: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServeState {
    /// The applications are those of the config.
    Current,
    /// They are, but a deployment has lost every replica.
    NoReplicas(String),
    Outdated,
    Rejected(String),
    Unreachable(String),
}

pub fn config_id(text: &str) -> String {
    crate::spec_hash::digest(&text.into())
}
