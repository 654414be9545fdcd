//! What a RayJob's manifest may hold.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{RayClusterSpec, RayJobStatus, label};
use crate::json::{is_default, items};
use crate::kueue::MULTIKUEUE;
use crate::manifest;

/// A command for Ray to run to its end, and the cluster that it runs on.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "ray.io", version = "v1", kind = "RayJob", namespaced)]
#[kube(status = "RayJobStatus", schema = "disabled")]
#[kube(doc = "A RayJob, for use with `kube::Api`.")]
#[serde(rename_all = "camelCase")]
pub struct RayJobSpec {
    /// The command. A shell reads it.
    pub entrypoint: Option<String>,
    /// Ray's runtime environment, as YAML.
    #[serde(rename = "runtimeEnvYAML")]
    pub runtime_env_yaml: Option<String>,
    /// Stored with the job in Ray.
    pub metadata: BTreeMap<String, String>,
    /// The CPUs that Ray reserves for the command itself.
    pub entrypoint_num_cpus: Option<f64>,
    /// The GPUs that Ray reserves for the command itself.
    pub entrypoint_num_gpus: Option<f64>,
    /// Its custom resources, as a JSON object.
    pub entrypoint_resources: Option<String>,
    /// The submission id in Ray. Unset, one is made for each attempt.
    pub job_id: Option<String>,
    /// Who submits: `K8sJobMode` (a pod, the default), `HTTPMode` (Slipway), `SidecarMode` (a
    /// container beside the head) or `InteractiveMode` (you, who then set `jobId`).
    pub submission_mode: Option<String>,
    /// A cluster of the job's own, which is made anew for each attempt.
    pub ray_cluster_spec: Option<RayClusterSpec>,
    /// Names an existing cluster by the key `ray.io/cluster`.
    pub cluster_selector: BTreeMap<String, String>,
    /// The pod that submits in `K8sJobMode`. A first container with no command is given one.
    #[schemars(schema_with = "crate::schema::pod_template")]
    pub submitter_pod_template: Option<Value>,
    pub submitter_config: Option<SubmitterConfig>,
    /// How often the job runs again after it has failed. The default is 0.
    pub backoff_limit: Option<i32>,
    /// The job is stopped and fails this long after `status.startTime`.
    pub active_deadline_seconds: Option<i32>,
    /// An attempt fails if it cannot be submitted within this time.
    pub pre_running_deadline_seconds: Option<i32>,
    /// Stops the job and deletes its cluster until it is unset.
    pub suspend: Option<bool>,
    /// Deletes the job's cluster when the job has ended.
    pub shutdown_after_job_finishes: Option<bool>,
    /// Delays that deletion.
    pub ttl_seconds_after_finished: Option<i32>,
    pub deletion_strategy: Option<DeletionStrategy>,
    /// `kueue.x-k8s.io/multikueue` leaves the job to that controller.
    pub managed_by: Option<String>,
}

/// The submitter of `K8sJobMode`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SubmitterConfig {
    /// How often a submitter that fails is replaced. The default is 2.
    pub backoff_limit: Option<i32>,
}

/// What is deleted when the job has ended: by `onSuccess` and `onFailure`, or by `deletionRules`.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeletionStrategy {
    pub on_success: Option<DeletionPolicy>,
    pub on_failure: Option<DeletionPolicy>,
    pub deletion_rules: Vec<DeletionRule>,
}

/// What is deleted after that end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeletionPolicy {
    /// `DeleteNone`, `DeleteWorkers`, `DeleteCluster` or `DeleteSelf`.
    pub policy: String,
}

/// One deletion, and when it is due.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeletionRule {
    /// `DeleteNone`, `DeleteWorkers`, `DeleteCluster` or `DeleteSelf`.
    pub policy: String,
    pub condition: DeletionCondition,
}

/// An end of the job, by one of its two statuses.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeletionCondition {
    /// `SUCCEEDED` or `FAILED`.
    pub job_status: Option<String>,
    /// `Failed`.
    pub job_deployment_status: Option<String>,
    /// How long after that end the rule is due.
    pub ttl_seconds: Option<i32>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
pub enum SubmissionMode {
    #[default]
    K8sJobMode,
    #[serde(rename = "HTTPMode")]
    #[strum(serialize = "HTTPMode")]
    HttpMode,
    SidecarMode,
    InteractiveMode,
}

/// From the weakest to the strongest.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
pub enum Deletion {
    DeleteNone,
    DeleteWorkers,
    DeleteCluster,
    DeleteSelf,
}

impl RayJobSpec {
    pub fn is_managed_elsewhere(&self) -> bool {
        self.managed_by.as_deref() == Some(MULTIKUEUE)
    }

    pub fn mode(&self) -> SubmissionMode {
        self.submission_mode.as_deref().and_then(|mode| mode.parse().ok()).unwrap_or_default()
    }

    /// The existing cluster that the job runs on.
    pub fn selected_cluster(&self) -> Option<&str> {
        self.cluster_selector.get(label::CLUSTER).map(String::as_str)
    }

    /// The spec of the job's own cluster. A selector takes precedence.
    pub fn own_cluster(&self) -> Option<&RayClusterSpec> {
        self.ray_cluster_spec.as_ref().filter(|_| self.cluster_selector.is_empty())
    }

    pub fn given_id(&self) -> Option<&str> {
        self.job_id.as_deref().filter(|id| !id.is_empty())
    }

    pub fn command(&self) -> &str {
        self.entrypoint.as_deref().unwrap_or_default().trim()
    }

    /// Whether a submitter's template says itself what to run.
    pub fn has_own_submitter(&self) -> bool {
        let container = self.submitter_pod_template.as_ref().map(|it| &it["spec"]["containers"][0]);
        self.mode() == SubmissionMode::K8sJobMode
            && container.is_some_and(|container| !items(&container["command"]).is_empty())
    }

    pub fn runtime_env(&self) -> Result<Map<String, Value>, String> {
        let text = self.runtime_env_yaml.as_deref().unwrap_or_default();
        let documents = manifest::read(text.as_bytes()).map_err(|error| {
            error.to_string().replace("apiVersion and kind", "keys such as pip or env_vars")
        })?;
        match &documents[..] {
            [] => Ok(Map::new()),
            [only] => Ok(only.object.as_object().cloned().unwrap_or_default()),
            _ => Err("only one document is allowed".to_owned()),
        }
    }

    pub fn custom_resources(&self) -> Result<BTreeMap<String, f64>, String> {
        let Some(text) = self.entrypoint_resources.as_deref().filter(|it| !it.trim().is_empty())
        else {
            return Ok(BTreeMap::new());
        };
        serde_json::from_str(text).map_err(|error| {
            format!(r#"must be a JSON object of numbers, such as {{"disk": 1}}: {error}"#)
        })
    }
}
