//! The statuses of both kinds: KubeRay's fields with KubeRay's meaning, and ours under `slipway`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::crd::open_object;
use crate::after::Predecessor;
use crate::claim::Claim;
use crate::json::is_default;
use crate::lifecycle::{Phase, Transition};
use crate::quantity::Quantity;
use crate::record::Version;

/// Where a service stands.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RayServiceStatus {
    /// Ready, UpgradeInProgress, Suspending and Suspended.
    pub conditions: Vec<Condition>,
    pub observed_generation: i64,
    pub last_update_time: Option<Time>,
    /// `Running` while the service is ready.
    pub service_status: String,
    /// Ready pods behind the serve Service.
    pub num_serve_endpoints: i32,
    /// The cluster that has the traffic.
    pub active_service_status: ServingStatus,
    /// The cluster that is being made ready for it.
    pub pending_service_status: ServingStatus,
    /// Slipway's own record of the service.
    #[serde(deserialize_with = "unless_erased")]
    #[schemars(schema_with = "open_object")]
    pub slipway: Option<RayRecord>,
}

/// One of a service's clusters.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServingStatus {
    pub ray_cluster_name: String,
    pub ray_cluster_status: RayClusterStatus,
    pub application_statuses: BTreeMap<String, ApplicationStatus>,
}

/// What Ray Serve says of an application.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationStatus {
    pub status: String,
    pub message: String,
    pub serve_deployment_statuses: BTreeMap<String, DeploymentStatus>,
}

/// What Ray Serve says of a deployment.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeploymentStatus {
    pub status: String,
    pub message: String,
}

/// Where a cluster stands.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RayClusterStatus {
    /// HeadPodReady, RayClusterProvisioned, ReplicaFailure, RayClusterSuspending and
    /// RayClusterSuspended.
    pub conditions: Vec<Condition>,
    /// `ready` while every pod is, `suspended`, or absent.
    pub state: String,
    /// What the cluster waits for.
    pub reason: String,
    /// The head Service's ports: the node port, or else the target port.
    pub endpoints: BTreeMap<String, String>,
    pub head: HeadInfo,
    pub ready_worker_replicas: i32,
    pub available_worker_replicas: i32,
    pub desired_worker_replicas: i32,
    pub min_worker_replicas: i32,
    pub max_worker_replicas: i32,
    #[serde(rename = "desiredCPU")]
    pub desired_cpu: Option<Quantity>,
    pub desired_memory: Option<Quantity>,
    #[serde(rename = "desiredGPU")]
    pub desired_gpu: Option<Quantity>,
    #[serde(rename = "desiredTPU")]
    pub desired_tpu: Option<Quantity>,
    pub state_transition_times: BTreeMap<String, Time>,
    pub last_update_time: Option<Time>,
    pub observed_generation: i64,
    /// Slipway's own record of the cluster. A cluster that a RayService or a RayJob owns has none.
    #[serde(deserialize_with = "unless_erased")]
    #[schemars(schema_with = "open_object")]
    pub slipway: Option<RayRecord>,
}

/// Where the head is.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HeadInfo {
    pub pod_name: String,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    pub service_name: String,
    #[serde(rename = "serviceIP")]
    pub service_ip: String,
}

/// `status.slipway` of a service, or of a bare cluster.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RayRecord {
    pub version: Version,
    pub phase: Phase,
    /// Why the object is in this phase, or what it waits for, as one CamelCase word.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// The reason as a sentence.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The fields of the manifest that have no effect.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Since when a service has been starting, if it has not served since it was made or resumed.
    pub starting_since: Option<Timestamp>,
    /// When a service first served, or a cluster was first ready.
    pub started_at: Option<Timestamp>,
    /// Since when the active cluster's dashboard has not answered.
    pub unreachable_since: Option<Timestamp>,
    /// Identifies the Serve config that was last seen running in full.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub served_config: String,
    /// The work that a service waits for, or came after.
    pub after: Option<Predecessor>,
    #[serde(skip_serializing_if = "is_default")]
    pub waits_for_predecessor: bool,
    /// Since when it has waited for something that may need a person.
    pub blocked_since: Option<Timestamp>,
    /// The image that a service last served from, with its digest if the kubelet gave one.
    pub image: Option<String>,
    /// Its quota. That of a service covers all of its clusters.
    pub claim: Option<Claim>,
    /// The latest transitions, oldest first. History has them all.
    pub transitions: Vec<Transition>,
}

impl RayServiceStatus {
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    pub fn holds(&self, type_: &str) -> bool {
        self.condition(type_).is_some_and(|condition| condition.status == "True")
    }
}

impl RayClusterStatus {
    /// Whether any operator has acted on the cluster's spec.
    pub fn has_been_run(&self) -> bool {
        !self.conditions.is_empty() || !self.endpoints.is_empty()
    }

    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    pub fn holds(&self, type_: &str) -> bool {
        self.condition(type_).is_some_and(|condition| condition.status == "True")
    }
}

/// Reads an empty record as absent. A client that does not know the field may write it back empty.
fn unless_erased<'de, D: Deserializer<'de>>(from: D) -> Result<Option<RayRecord>, D::Error> {
    Ok(Option::<RayRecord>::deserialize(from)?.filter(|record| !record.transitions.is_empty()))
}
