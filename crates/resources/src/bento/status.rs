//! A request's status: upstream's conditions, and our record under `slipway`.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::BentoSpec;
use crate::lifecycle::{Phase, Transition};
use crate::record::Version;

/// Where a build stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BentoRequestStatus {
    pub conditions: Vec<Condition>,
    /// The status of the latest build pod. It is empty for a build that needed none.
    pub image_builder_pod_status: serde_json::Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slipway: Option<BuildRecord>,
}

/// Where a Bento stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BentoStatus {
    pub ready: bool,
}

/// `status.slipway`: all that the builder must remember.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct BuildRecord {
    pub version: Version,
    /// The edit of the request that the rest describes.
    pub revision: String,
    pub phase: Phase,
    /// The step under way, the step that failed, or how the image was made, in one word.
    pub reason: String,
    /// The same in plain words.
    pub message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Passing faults met in this run.
    pub retries: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// The name that was looked for in the registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// A digest of the files that went into the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_digest: Option<String>,
    /// What the run made, from which a deleted Bento is made again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bento: Option<BentoSpec>,
    /// The latest transitions, oldest first. History has them all.
    pub transitions: Vec<Transition>,
}

/// The values of [`BuildRecord::reason`], which Events and metrics repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[non_exhaustive]
pub enum BuildReason {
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
    /// Slipway only observes the request, and another builder runs it.
    Observed,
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
