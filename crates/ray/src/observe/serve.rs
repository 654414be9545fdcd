//! What Ray Serve reports about a cluster.

use std::collections::BTreeMap;

use slipway_resources::ray::ApplicationStatus;

/// The result of one poll of a head. The applications were read after the config was sent.
#[derive(Clone, Debug, PartialEq)]
pub struct ServeObservation {
    pub head_uid: String,
    /// The id of the config that the cluster should have run at the time of the poll.
    pub config_id: String,
    pub state: ServeState,
    pub applications: BTreeMap<String, ApplicationStatus>,
    /// Whether the head's proxy is healthy. `None` if nothing on the head could be reached.
    pub head_serves: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServeState {
    /// Ray runs the applications of the config.
    Current,
    /// Ray runs them, but the deployment that the message names has lost every replica.
    NoReplicas(String),
    /// Ray does not run the config yet.
    Outdated,
    /// Ray rejected the config, with this message.
    Rejected(String),
    /// The poll failed, for this reason.
    Unreachable(String),
}

/// Identifies a Serve config by its text.
pub fn config_id(text: &str) -> String {
    crate::spec_hash::digest(&text.into())
}
