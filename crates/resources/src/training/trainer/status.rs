//! The fields of a status that only a TrainJob has.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where one of the runtime's jobs stands. The counts are of jobs, so each is 0 or 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReplicatedJobStatus {
    pub name: String,
    pub ready: i32,
    pub succeeded: i32,
    pub failed: i32,
    pub active: i32,
    pub suspended: i32,
}

/// The progress that the program itself has reported.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TrainerStatus {
    pub last_updated_time: Option<Time>,
    pub progress_percentage: Option<i32>,
    pub estimated_remaining_seconds: Option<i32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub metrics: Vec<TrainerMetric>,
}

/// One figure, such as the loss.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainerMetric {
    pub name: String,
    pub value: String,
}
