//! What a Queue's status, and the REST API, show of a queue.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Period;

/// How a queue is used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueStatus {
    pub state: QueueState,
    /// What is wrong with an invalid queue.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Jobs that hold quota.
    pub admitted: i64,
    /// Jobs that wait for quota.
    pub waiting: i64,
    pub resources: Vec<ResourceStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<BudgetStatus>,
}

/// Only an active queue admits jobs.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    ToSchema,
    strum::Display,
)]
pub enum QueueState {
    #[default]
    Active,
    Paused,
    Invalid,
}

/// One quota, in Kubernetes quantities.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, ToSchema)]
pub struct ResourceStatus {
    pub resource: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flavor: Option<String>,
    pub quota: String,
    pub used: String,
    /// The part of `used` that is past the quota.
    pub borrowed: String,
    /// The part of its idle quota that other queues are using.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lent: Option<String>,
}

/// One budget, in its present period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BudgetStatus {
    pub resource: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flavor: Option<String>,
    pub period: Period,
    pub hours: f64,
    pub spent_hours: f64,
    /// When the next period starts.
    #[schemars(with = "String")]
    pub renews_at: jiff::Timestamp,
}
