//! A training job's status: upstream's fields with upstream's meaning, and ours under `slipway`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};

use crate::after::Predecessor;
use crate::claim::Claim;
use crate::failure::TransitionFailure;
use crate::json::is_default;
use crate::lifecycle::{Attempt, Phase, Transition};
use crate::ranges::{Counts, Indexes};
use crate::record::Version;
use crate::training::trainer::{ReplicatedJobStatus, TrainerStatus};

/// The condition of an object, of any kind, that Slipway cannot read and so leaves alone.
pub const SET_ASIDE: &str = "SetAside";

/// Where a training job stands.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobStatus {
    /// One entry for each type. The last one is the job's state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Pod counts for each role.
    #[serde(default)]
    pub replica_statuses: BTreeMap<String, ReplicaStatus>,
    /// When the job first made pods, or last resumed. The deadline counts from here.
    pub start_time: Option<Time>,
    /// When the job succeeded or failed. The time to live counts from here.
    pub completion_time: Option<Time>,
    /// Kept if another client sets it. Slipway does not.
    pub last_reconcile_time: Option<Time>,
    /// KubeDL: the ModelVersion made when the job succeeded.
    pub model_version_name: Option<String>,
    /// KubeDL: the CacheBackend that the pods mount.
    pub cache_backend_name: Option<String>,
    /// Mars: where each web service can be reached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub web_service_addresses: Vec<String>,
    /// Where each of the runtime's jobs stands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jobs_status: Vec<ReplicatedJobStatus>,
    /// The progress that the program has reported. The reconciler only keeps it.
    pub trainer_status: Option<TrainerStatus>,
    /// Slipway's own record of the job.
    #[serde(default, deserialize_with = "unless_erased")]
    #[schemars(schema_with = "open_object")]
    pub slipway: Option<JobRecord>,
}

/// One fact about a job, and since when it has held.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// Created, Queuing, Running, Restarting, Suspended, Waiting, Succeeded or Failed.
    #[serde(rename = "type")]
    pub type_: String,
    /// True, False or Unknown.
    pub status: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    pub last_update_time: Option<Time>,
    pub last_transition_time: Option<Time>,
}

/// How many of a role's pods are in each state.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaStatus {
    pub active: i32,
    pub succeeded: i32,
    pub failed: i32,
    /// KubeDL: kept for its clients, and never set.
    pub evicted: i32,
    /// Selects the role's pods, for the scale subresource.
    pub selector: Option<String>,
    /// Kubeflow: kept for its clients, and never set.
    #[schemars(schema_with = "open_object")]
    pub label_selector: Option<serde_json::Value>,
}

/// `status.slipway`: all that the reconciler must remember, so that a restart loses nothing.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct JobRecord {
    #[serde_with(skip_apply)]
    pub version: Version,
    #[serde_with(skip_apply)]
    pub phase: Phase,
    /// Why the job is in this phase, or what it waits for, in one word.
    pub reason: String,
    /// The same in plain words.
    pub message: String,
    /// What in the manifest has no effect, or may not do what its author meant.
    pub warnings: Vec<String>,
    /// Retries used, which `backoffLimit` bounds.
    #[serde_with(skip_apply)]
    pub retries: u32,
    /// What the job has asked its queue for, and what it holds.
    pub claim: Option<Claim>,
    /// The work that it waits for, or came after.
    pub after: Option<Predecessor>,
    /// That work has not succeeded yet.
    pub waits_for_predecessor: bool,
    /// Since when it has waited for something that may need a person.
    pub blocked_since: Option<Timestamp>,
    /// What has become of its code snapshot. `None` while history may still get it.
    pub code: Option<CodeState>,
    /// Every pod of the job has existed at once, so a refused pod no longer rolls the launch back.
    pub launched: bool,
    /// The pods are being stopped, and no new one starts until the last has gone.
    pub draining: bool,
    pub backoff: Option<Backoff>,
    /// The latest rejection by a kubelet, until every pod has been admitted.
    pub rejection: Option<Rejection>,
    /// When a pod was last disrupted. Peers that fail soon after share that disruption.
    pub disrupted_at: Option<Timestamp>,
    /// The pod whose stopping caused the latest transition. Deletion times are too coarse to tell it
    /// from the peers that the restart then deletes.
    pub disrupted_pod: Option<String>,
    /// The earliest time at which any pod in a role's `stopping` was told to stop.
    pub stopping_since: Option<Timestamp>,
    /// When the run of a job that restarts whole was interrupted. No later exit is a success.
    pub interrupted_at: Option<Timestamp>,
    /// When a failure was first seen that is not classified yet, since a peer may report its cause.
    pub settling_since: Option<Timestamp>,
    /// The hardware faults that used no retry, oldest first.
    pub hardware_faults: Vec<HardwareFault>,
    /// The time of the latest run that `cronPolicy` started or skipped.
    pub last_schedule_time: Option<Timestamp>,
    /// A TrainJob's runtime as it was when the job first found it: its `spec`, as JSON text.
    pub runtime: Option<String>,
    /// Set while the operator that started the job may be running it through a Job or a JobSet.
    pub runner: Option<RunnerState>,
    pub roles: BTreeMap<String, RoleRecord>,
    /// The latest transitions, oldest first. History has them all.
    #[serde_with(skip_apply)]
    pub transitions: Vec<Transition>,
    /// What led to those of them that restarted or failed the job.
    pub failures: Vec<TransitionFailure>,
    /// The first failure and the latest attempts, oldest first. History has them all.
    pub attempts: Vec<Attempt>,
}

/// Whether history has a job's code snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CodeState {
    Stored,
    /// The job has finished, and its snapshot could not be read; or no history is kept.
    NotKept,
}

/// What is known of the Job or JobSet that another operator made for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunnerState {
    /// There may be none.
    Unread,
    /// Its outcome will be the job's.
    Followed,
    /// Slipway deletes it, and then runs the job itself.
    Stopping,
}

/// The back-off before replicas run again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backoff {
    /// Restarts in quick succession. Each doubles the delay.
    pub streak: u32,
    pub until: Timestamp,
}

/// A fault of a node's hardware under one of the job's pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HardwareFault {
    pub node: String,
    pub time: Timestamp,
    /// The job's new pods keep off the node.
    pub avoided: bool,
}

/// A kubelet would not start one of the job's pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    /// How many launches in a row had a pod rejected.
    pub count: u32,
    pub message: String,
}

/// What has become of each replica of one role.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RoleRecord {
    pub succeeded: Indexes,
    /// Failed for good.
    pub failed: Indexes,
    /// Seen still running after being told to stop.
    pub stopping: Indexes,
    /// Attempts made by the replica's earlier pods. The next pod starts with the attempt after.
    pub past_attempts: Counts,
    /// Container restarts in the present pod that have been counted.
    pub counted_restarts: Counts,
}

impl RoleRecord {
    pub fn is_finished(&self, index: u32) -> bool {
        self.succeeded.contains(index) || self.failed.contains(index)
    }

    /// How many of the replica's attempts have been counted.
    pub fn attempts(&self, index: u32) -> u32 {
        self.past_attempts.get(index) + self.counted_restarts.get(index)
    }
}

/// A client that does not know the block may leave it empty.
fn unless_erased<'de, D: Deserializer<'de>>(from: D) -> Result<Option<JobRecord>, D::Error> {
    Ok(Option::<JobRecord>::deserialize(from)?.filter(|record| !record.transitions.is_empty()))
}

fn open_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true})
}
