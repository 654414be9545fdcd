//! How a job is scheduled, retried and cleaned up.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::is_default;
use crate::quantity::Quantity;

/// The part of a run policy that both API groups share.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunLimits {
    /// Which pods are deleted when the job ends: `All`, `Running` or `None`.
    pub clean_pod_policy: Option<String>,
    /// Deletes the job this many seconds after it ends.
    pub ttl_seconds_after_finished: Option<i32>,
    /// Fails the job this many seconds after it starts.
    pub active_deadline_seconds: Option<i64>,
    /// How many retries the job may use before it fails.
    pub backoff_limit: Option<i32>,
}

/// How a Kubeflow job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "RunPolicy")]
pub struct KubeflowRunPolicy {
    #[serde(flatten)]
    pub limits: RunLimits,
    /// Settings for the queue and the gang scheduler.
    pub scheduling_policy: Option<KubeflowSchedulingPolicy>,
    /// While true, the job has no pods. Setting it on a running job deletes them.
    pub suspend: Option<bool>,
    /// The controller in charge: the upstream operator (the default, meaning this one) or
    /// `kueue.x-k8s.io/multikueue`. It cannot be changed.
    pub managed_by: Option<String>,
}

/// How a Kubeflow job's pods are scheduled together.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "SchedulingPolicy")]
pub struct KubeflowSchedulingPolicy {
    /// How many pods must fit before any is scheduled. Defaults to all of them.
    pub min_available: Option<i32>,
    /// The queue that the job waits in. It cannot be changed.
    pub queue: Option<String>,
    /// What must be free before any pod is scheduled.
    pub min_resources: BTreeMap<String, Quantity>,
    /// The PriorityClass of the job as a whole.
    pub priority_class: Option<String>,
    /// How long the gang scheduler holds some pods while it waits for the rest.
    pub schedule_timeout_seconds: Option<i32>,
}

/// How a KubeDL job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "KubeDLRunPolicy")]
pub struct KubedlRunPolicy {
    #[serde(flatten)]
    pub limits: RunLimits,
    /// Settings for the queue and the gang scheduler.
    pub scheduling_policy: Option<KubedlSchedulingPolicy>,
    /// Runs the job again on a schedule.
    pub cron_policy: Option<CronPolicy>,
}

/// How a KubeDL job's pods are scheduled together.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "KubeDLSchedulingPolicy")]
pub struct KubedlSchedulingPolicy {
    /// How many pods must fit before any is scheduled.
    pub min_available: Option<i32>,
    /// The queue that the job waits in.
    pub queue: Option<String>,
    /// The job's rank in its queue; higher goes first.
    pub priority: Option<i32>,
    /// The PriorityClass that gives the rank when `priority` is not set.
    pub priority_class_name: Option<String>,
}

/// When a job runs again.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CronPolicy {
    /// A cron expression, such as `0 3 * * *`.
    pub schedule: String,
    /// What happens when a run is due while another is active: `Allow`, `Forbid` or `Replace`.
    pub concurrency_policy: Option<String>,
    /// While true, no new run starts.
    pub suspend: Option<bool>,
    /// No run starts after this time.
    pub deadline: Option<Time>,
    /// How many past runs are kept.
    pub history_limit: Option<i32>,
}
