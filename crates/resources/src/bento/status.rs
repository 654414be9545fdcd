//! A request's status: yatai-image-builder's fields, and Slipway's record under `slipway`.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::BentoSpec;
use crate::after::Predecessor;
use crate::claim::Claim;
use crate::json::is_default;
use crate::lifecycle::{Phase, Transition};
use crate::record::Version;

/// The status of a BentoRequest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BentoRequestStatus {
    pub conditions: Vec<Condition>,
    /// The status of the latest build pod. It is empty for a build that needed none.
    pub image_builder_pod_status: serde_json::Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slipway: Option<BuildRecord>,
}

/// The status of a Bento.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BentoStatus {
    pub ready: bool,
}

/// `status.slipway`: the state of a build that must survive a restart of the builder.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct BuildRecord {
    pub version: Version,
    /// The [revision](super::revision) of the request that the other fields describe.
    pub revision: String,
    pub phase: Phase,
    /// A [`BuildReason`], or why it waits in a queue.
    pub reason: String,
    /// The reason as a sentence.
    pub message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// How many errors this build has retried.
    pub retries: u32,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// The name that was looked for in the registry.
    pub image: Option<String>,
    /// A digest of the files that went into the image.
    pub source_digest: Option<String>,
    /// The Bento that the build made, from which a deleted one is recreated.
    pub bento: Option<BentoSpec>,
    /// While the build needs a pod: the fields of the pod's spec that bear on quota.
    pub pod: Option<Value>,
    /// The quota of its pod. It passes from one revision to the next.
    pub claim: Option<Claim>,
    /// The work that this revision waits for, or came after.
    pub after: Option<Predecessor>,
    #[serde(skip_serializing_if = "is_default")]
    pub waits_for_predecessor: bool,
    /// Since when it has waited for something that may need a person.
    pub blocked_since: Option<Timestamp>,
    /// The latest runs that have ended, oldest first. History has them all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<BuildRun>,
    /// The latest transitions, oldest first. History has them all.
    pub transitions: Vec<Transition>,
}

/// One ended run of a build. Each edit of a BentoRequest starts another.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildRun {
    /// `Succeeded` or `Failed`.
    pub phase: Phase,
    /// How it got its image, or why it failed.
    pub reason: String,
    pub started_at: Option<Timestamp>,
    /// The time of its `succeeded` or `failed` event, which identifies it within its request.
    pub finished_at: Timestamp,
    pub bento_tag: String,
    /// The image's name with its digest. Absent if the run failed.
    pub image: Option<String>,
    /// A digest of the files that went into the image.
    pub source_digest: Option<String>,
    /// The work that the image came after. For an image that was already there, it is what the
    /// image names.
    pub after: Option<Predecessor>,
}

/// The values of [`BuildRecord::reason`], which Events and metrics repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[non_exhaustive]
pub enum BuildReason {
    WaitingForPredecessor,
    // The stage of a running build.
    Checking,
    Waiting,
    Downloading,
    Preparing,
    Building,
    Pushing,
    Publishing,
    // How a successful build got its image.
    Existing,
    FastPath,
    NewEnvironment,
    FullBuild,
    // Why a build failed.
    Invalid,
    CheckFailed,
    DownloadFailed,
    BuildFailed,
    PushFailed,
    Timeout,
    PredecessorFailed,
    DependencyCycle,
    /// Slipway only observes the request, and another builder runs it.
    Observed,
}

impl BuildReason {
    /// The phase of a build that has this reason.
    pub fn phase(self) -> Phase {
        use BuildReason::*;
        match self {
            WaitingForPredecessor => Phase::Pending,
            Checking | Waiting | Downloading | Preparing | Building | Pushing | Publishing
            | Observed => Phase::Running,
            Existing | FastPath | NewEnvironment | FullBuild => Phase::Succeeded,
            Invalid | CheckFailed | DownloadFailed | BuildFailed | PushFailed | Timeout
            | PredecessorFailed | DependencyCycle => Phase::Failed,
        }
    }
}

/// How many pods are active, succeeded and failed, given `imageBuilderPodStatus`.
pub fn pod_counts(status: &serde_json::Map<String, Value>) -> [u32; 3] {
    match status.get("phase").and_then(Value::as_str) {
        None => [0, 0, 0],
        Some("Succeeded") => [0, 1, 0],
        Some("Failed") => [0, 0, 1],
        Some(_) => [1, 0, 0],
    }
}
