//! A job's pods as they are now, as the REST API gives them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One pod of a job of any kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replica {
    pub role: String,
    pub index: u32,
    /// The number of the attempt that is under way, or of the last if the pod has ended.
    pub attempt: u32,
    pub pod: String,
    pub node: Option<String>,
    pub state: ReplicaState,
    /// Why it is in that state, in Kubernetes' word, such as `ImagePullBackOff`.
    pub reason: String,
    /// The same in plain words. It holds none of the container's output.
    pub message: String,
    /// What to do about it. Absent if the pod needs no help.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
    pub created_at: Timestamp,
    /// When this attempt's main container started.
    pub started_at: Option<Timestamp>,
    /// The main container first.
    pub containers: Vec<String>,
    pub init_containers: Vec<String>,
    /// Where the operator's log store has its logs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_url: Option<String>,
}

/// `Pending` has no node yet. `Starting` has one, and its main container does not run.
/// `Stopped` was ended by Slipway, as when its job had ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub enum ReplicaState {
    #[default]
    Pending,
    Starting,
    Running,
    Terminating,
    Succeeded,
    Failed,
    Stopped,
}
