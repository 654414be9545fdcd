//! The query and the body of `/api/v1/stats`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::time_split::LostTime;

/// Which jobs to count, over what time, and in what steps.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatsQuery {
    /// Needed unless you may list jobs in all namespaces.
    pub namespace: Option<String>,
    /// As kubectl takes it: `PyTorchJob`, or `pytorchjobs.kubeflow.org`.
    pub kind: Option<String>,
    pub api_version: Option<String>,
    pub queue: Option<String>,
    /// Moved back to the start of its period. By default, the series has 24 hours, 30 days,
    /// 12 weeks or 12 months.
    pub from: Option<Timestamp>,
    /// Moved on to the end of its period. By default, now.
    pub to: Option<Timestamp>,
    /// The step of the series, in UTC. By default, a day.
    #[param(inline)]
    pub period: Option<StatsPeriod>,
    #[param(inline)]
    pub group_by: Option<StatsGroup>,
}

/// Weeks start on Monday.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum StatsPeriod {
    Hour,
    #[default]
    Day,
    Week,
    Month,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum StatsGroup {
    Namespace,
    Kind,
    Queue,
}

/// Totals over a span of time, and what is under way now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    pub from: Timestamp,
    pub to: Timestamp,
    pub total: Tally,
    /// Oldest first. Without `groupBy` every period is there; with it, those that have jobs.
    pub series: Vec<PeriodTally>,
    /// Each group over the whole span. Empty without `groupBy`.
    pub groups: Vec<GroupTally>,
    /// The 20 nodes on which most failed jobs failed first, worst first.
    pub nodes: Vec<NodeFailures>,
    #[serde(default)]
    pub lost: LostTime,
    pub now: Unfinished,
}

/// A job counts as created, as started and as ended in the period in which each happened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    pub created: u64,
    pub started: u64,
    pub succeeded: u64,
    pub failed: u64,
    /// Deleted before they finished.
    pub deleted: u64,
    /// `succeeded / (succeeded + failed)`. Absent if none did either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub success_rate: Option<f64>,
    /// From creation to the first start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_seconds: Option<Percentiles>,
    /// From the first start to success or failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_seconds: Option<Percentiles>,
}

/// Each is within a tenth of the true value, or within a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PeriodTally {
    pub start: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    pub tally: Tally,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GroupTally {
    /// Empty for the jobs under no queue.
    pub group: String,
    pub tally: Tally,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NodeFailures {
    pub node: String,
    pub jobs: u64,
}

/// The jobs that have not finished.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Unfinished {
    /// How many are in each phase.
    pub phases: BTreeMap<String, u64>,
    /// What those that are `Running` request together, in cores, bytes and devices.
    pub resources: BTreeMap<String, f64>,
}
