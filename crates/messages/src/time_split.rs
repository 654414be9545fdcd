//! Where the time went in which a job held its resources.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The time in which a job held its resources. Time in a queue or suspended is in none of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TimeSplit {
    pub starting_seconds: f64,
    pub running_seconds: f64,
    /// From a failure, or from admission after a preemption, until it ran again.
    pub restarting_seconds: f64,
    /// With `runningSeconds`, it adds up to the job's `runSeconds`.
    pub stalled_seconds: f64,
}

/// The GPU-hours that jobs' pods held on nodes and did not run in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LostTime {
    /// By `Starting`, `Stalled`, `Preempted`, or the category of what caused a restart. Most first.
    pub by_cause: Vec<Loss>,
    /// The 20 nodes whose failures cost most, worst first.
    pub by_node: Vec<Loss>,
}

/// What one cause or one node cost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    pub name: String,
    pub gpu_hours: f64,
}
