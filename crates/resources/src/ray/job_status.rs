//! A RayJob's status: KubeRay's fields with KubeRay's meaning, and ours under `slipway`.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::crd::open_object;
use super::{RayClusterStatus, RayStatus, SubmissionMode};
use crate::after::Predecessor;
use crate::claim::Claim;
use crate::json::is_default;
use crate::lifecycle::{Attempt, Phase, Transition};
use crate::record::Version;
use crate::status::Backoff;

/// Where a RayJob stands.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RayJobStatus {
    /// Initializing, Waiting, Running, Retrying, Suspending, Suspended, Complete, Failed or
    /// ValidationFailed.
    pub job_deployment_status: String,
    /// What Ray says of the job: PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED.
    pub job_status: String,
    /// The submission id in Ray.
    pub job_id: String,
    pub ray_cluster_name: String,
    #[serde(rename = "dashboardURL")]
    pub dashboard_url: String,
    /// Why the job has failed.
    pub reason: String,
    pub message: String,
    /// When the job was started, retried or resumed. `activeDeadlineSeconds` counts from here.
    pub start_time: Option<Time>,
    /// When the job succeeded or failed. Deletion rules count from here.
    pub end_time: Option<Time>,
    pub ray_job_info: RayJobInfo,
    /// How many attempts have succeeded.
    pub succeeded: Option<i32>,
    /// How many attempts have failed.
    pub failed: Option<i32>,
    pub ray_cluster_status: RayClusterStatus,
    /// Since when the dashboard has not said how the job stands.
    pub job_status_check_failure_start_time: Option<Time>,
    pub observed_generation: i64,
    /// Only SetAside, while Slipway cannot read the job.
    pub conditions: Vec<Condition>,
    /// Slipway's own record of the job.
    #[serde(deserialize_with = "unless_erased")]
    #[schemars(schema_with = "open_object")]
    pub slipway: Option<RayJobRecord>,
}

/// The times that Ray gives for the job.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RayJobInfo {
    pub start_time: Option<Time>,
    pub end_time: Option<Time>,
}

/// The values of `jobDeploymentStatus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum DeploymentState {
    Initializing,
    Waiting,
    Running,
    Retrying,
    Suspending,
    Suspended,
    Complete,
    Failed,
    ValidationFailed,
}

/// The values of `jobStatus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum RayJobState {
    Pending,
    Running,
    Succeeded,
    Failed,
    Stopped,
}

/// `status.slipway` of a RayJob: all that its reconciler must remember.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RayJobRecord {
    #[serde_with(skip_apply)]
    pub version: Version,
    #[serde_with(skip_apply)]
    pub phase: Phase,
    /// Why the job is in this phase, or what it waits for, in one word.
    pub reason: String,
    /// The same in plain words.
    pub message: String,
    /// The fields of the manifest that have no effect.
    pub warnings: Vec<String>,
    /// Retries used, which `backoffLimit` bounds.
    #[serde_with(skip_apply)]
    pub retries: u32,
    pub claim: Option<Claim>,
    /// The work that it waits for, or came after.
    pub after: Option<Predecessor>,
    pub waits_for_predecessor: bool,
    /// Since when it has waited for something that may need a person.
    pub blocked_since: Option<Timestamp>,
    /// The present attempt, until what it made has gone.
    pub run: Option<Run>,
    /// The number of the last attempt that has ended.
    pub past_attempts: u32,
    /// When Ray took that attempt, which tells it from a later one with the same id.
    pub past_submission: Option<Timestamp>,
    pub backoff: Option<Backoff>,
    /// Raised to discard what Ray has answered so far.
    pub inquiry: u32,
    /// The latest transitions, oldest first. History has them all.
    #[serde_with(skip_apply)]
    pub transitions: Vec<Transition>,
    /// The first failure and the latest attempts, oldest first. History has them all.
    pub attempts: Vec<Attempt>,
}

/// One attempt, in which the entrypoint runs at most once. Edits of the job's mode and cluster
/// reach only the next one.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Run {
    pub number: u32,
    #[serde_with(skip_apply)]
    pub mode: SubmissionMode,
    pub cluster: String,
    /// The cluster is not the job's own.
    pub is_shared: bool,
    /// The submission id. It is empty until the user of an interactive job gives one.
    pub id: String,
    pub since: Timestamp,
    /// Another operator began it, and may have submitted it.
    pub is_adopted: bool,
    /// Recorded before anything is submitted.
    pub head: Option<BoundHead>,
    /// When Ray took the job, by the head's clock.
    pub submitted_at: Option<Timestamp>,
    pub submitter: Option<Submitter>,
    pub workers: Roster,
    /// The latest loss of one of the cluster's pods that was no fault of the job's.
    pub disruption: Option<Disruption>,
    pub stop: Option<Stop>,
    /// Its outcome is recorded, and only its cluster and its submitter are left.
    pub has_ended: bool,
    /// Ray did not confirm the stop, so only deleting the cluster ensures it.
    pub is_unstopped: bool,
}

/// The one start of Ray that an attempt may be submitted to. Ray refuses a second submission with
/// the same id only for as long as it remembers the first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BoundHead {
    pub pod: String,
    pub uid: String,
    pub node: String,
    pub restarts: i32,
    /// Ray's name for that start.
    pub session: String,
}

/// The latest submitter pod of an attempt. Each name is created at most once.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Submitter {
    pub pod: String,
    /// Counts from 1 within the attempt.
    pub number: u32,
    /// How many of them have failed, which `submitterConfig.backoffLimit` bounds.
    pub failures: u32,
    pub since: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// It has a command of the user's, which may have run the work under an id of its own.
    pub may_have_run: bool,
    /// What became of it.
    pub message: String,
}

/// How many workers there were, and when the last was created. Fewer of that age show a deletion
/// that no watch saw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Roster {
    pub count: u32,
    pub created_by: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disruption {
    pub at: Timestamp,
    /// Such as `EvictionByEvictionAPI`.
    pub reason: String,
    pub message: String,
}

/// A decision to stop an attempt, which is never taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub cause: StopCause,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum StopCause {
    JobDeleted,
    DeadlineExceeded,
    PreRunningDeadlineExceeded,
    SubmissionFailed,
    Suspended,
    Requeued,
}

impl RayJobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl RayJobStatus {
    pub const KIND: &str = "RayJob";
    /// The JSON pointer of the cluster's spec in a manifest.
    pub const CLUSTER_SPEC: &str = "/spec/rayClusterSpec";

    pub fn deployment_state(&self) -> Option<DeploymentState> {
        self.job_deployment_status.parse().ok()
    }

    pub fn job_state(&self) -> Option<RayJobState> {
        self.job_status.parse().ok()
    }

    /// The phase of a job that another controller runs.
    pub fn phase_by_fields(&self) -> Phase {
        use DeploymentState::*;
        match self.deployment_state() {
            None => Phase::Pending,
            Some(Initializing | Waiting) => Phase::Starting,
            Some(Running) => Phase::Running,
            Some(Retrying) => Phase::Restarting,
            Some(Suspending | Suspended) => Phase::Suspended,
            // A job that someone stopped is `Complete` too.
            Some(Complete) if self.job_state() == Some(RayJobState::Succeeded) => Phase::Succeeded,
            Some(Complete | Failed | ValidationFailed) => Phase::Failed,
        }
    }

    /// KubeRay copies Ray's message, which may go on to quote the entrypoint's output.
    pub fn message_without_output(&self) -> &str {
        let first_line = self.message.lines().next().unwrap_or_default();
        first_line.split(", last available logs").next().unwrap_or_default()
    }

    /// The numbers of desired and of running pods in the job's own cluster.
    pub fn pod_counts(&self) -> (u32, u32) {
        let is_own = match &self.slipway {
            Some(record) => record.run.as_ref().is_some_and(|run| !run.is_shared),
            None => !self.phase_by_fields().is_finished() && !self.ray_cluster_name.is_empty(),
        };
        if is_own { self.ray_cluster_status.pod_counts() } else { (0, 0) }
    }
}

/// A client that does not know the field may write it back empty.
fn unless_erased<'de, D: Deserializer<'de>>(from: D) -> Result<Option<RayJobRecord>, D::Error> {
    Ok(Option::<RayJobRecord>::deserialize(from)?.filter(|record| !record.transitions.is_empty()))
}
