//! What a manifest may hold. Templates stay JSON, so that fields newer than our types reach the pod.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::crd::{open_object, open_objects};
use super::{RayClusterStatus, RayServiceStatus};
use crate::json::is_default;
use crate::kueue::MULTIKUEUE;

/// Ray Serve applications, and the cluster that they run on.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "ray.io", version = "v1", kind = "RayService", namespaced)]
#[kube(status = "RayServiceStatus", schema = "disabled")]
#[kube(doc = "A RayService, for use with `kube::Api`.")]
#[serde(rename_all = "camelCase")]
pub struct RayServiceSpec {
    /// The Serve config, as YAML. A change is applied in place.
    pub serve_config_v2: Option<String>,
    /// The cluster. Most changes start a new one, which takes the traffic when it is ready.
    pub ray_cluster_config: RayClusterSpec,
    pub upgrade_strategy: Option<ServiceUpgradeStrategy>,
    /// How long a cluster outlives its use. The default is 60.
    pub ray_cluster_deletion_delay_seconds: Option<i32>,
    /// A Service to base the serve Service on.
    #[serde(default)]
    #[schemars(schema_with = "open_object")]
    pub serve_service: Option<Value>,
    /// Sends no requests to the head.
    pub exclude_head_pod_from_serve_svc: Option<bool>,
    /// Deletes the clusters and Services until it is unset.
    pub suspend: Option<bool>,
    /// `kueue.x-k8s.io/multikueue` leaves the service to that controller.
    pub managed_by: Option<String>,
    /// Has no effect.
    pub service_unhealthy_second_threshold: Option<i32>,
    /// Has no effect.
    pub deployment_unhealthy_second_threshold: Option<i32>,
}

/// What a change to the cluster leads to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "RayServiceUpgradeStrategy")]
pub struct ServiceUpgradeStrategy {
    /// `NewCluster`, the default, or `None` to keep the present cluster.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_: Option<String>,
    /// Not supported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "open_object")]
    pub cluster_upgrade_options: Option<Value>,
}

/// A head, and groups of workers.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "ray.io", version = "v1", kind = "RayCluster", namespaced)]
#[kube(status = "RayClusterStatus", schema = "disabled")]
#[kube(doc = "A RayCluster, for use with `kube::Api`.")]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "RayClusterConfig")]
pub struct RayClusterSpec {
    /// The version of Ray in the images. It chooses the probes.
    pub ray_version: Option<String>,
    #[serde_with(skip_apply)]
    pub head_group_spec: HeadGroupSpec,
    pub worker_group_specs: Vec<WorkerGroupSpec>,
    /// Runs Ray's autoscaler beside the head.
    pub enable_in_tree_autoscaling: Option<bool>,
    pub autoscaler_options: Option<AutoscalerOptions>,
    pub head_service_annotations: BTreeMap<String, String>,
    pub gcs_fault_tolerance_options: Option<GcsFaultToleranceOptions>,
    pub auth_options: Option<AuthOptions>,
    /// Deletes the pods until it is unset.
    pub suspend: Option<bool>,
    /// `kueue.x-k8s.io/multikueue` leaves the cluster to that controller.
    pub managed_by: Option<String>,
    pub upgrade_strategy: Option<ClusterUpgradeStrategy>,
    /// Not supported.
    #[schemars(schema_with = "open_object")]
    pub network_policy: Option<Value>,
    /// Not supported.
    #[schemars(schema_with = "open_object")]
    pub tls_options: Option<Value>,
    /// Not supported.
    #[schemars(schema_with = "open_object")]
    pub history_server_options: Option<Value>,
}

/// What a change to a pod template leads to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "UpgradeStrategy")]
pub struct ClusterUpgradeStrategy {
    /// `None`, the default, leaves running pods alone. `Recreate` replaces them all.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_: Option<String>,
}

/// The head node.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HeadGroupSpec {
    /// The pod. Ray runs in its first container.
    #[schemars(schema_with = "crate::schema::pod_template")]
    #[serde_with(skip_apply)]
    pub template: Value,
    /// Flags of `ray start`. A shell expands their values.
    pub ray_start_params: BTreeMap<String, String>,
    /// What each node offers to Ray, in place of its container's limits.
    pub resources: BTreeMap<String, String>,
    /// Labels for both the Ray node and the pod.
    pub labels: BTreeMap<String, String>,
    /// The type of the head and serve Services.
    pub service_type: Option<String>,
    /// A Service to base the head Services on.
    #[schemars(schema_with = "open_object")]
    pub head_service: Option<Value>,
    /// Makes an Ingress to the dashboard.
    pub enable_ingress: Option<bool>,
    pub ingress_options: Option<IngressOptions>,
}

/// The Ingress to the dashboard.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IngressOptions {
    pub host: Option<String>,
    pub path: Option<String>,
    pub path_type: Option<String>,
    #[schemars(schema_with = "open_objects")]
    pub tls: Vec<Value>,
}

/// Workers that are alike.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkerGroupSpec {
    pub group_name: String,
    /// The pod. Ray runs in its first container.
    #[schemars(schema_with = "crate::schema::pod_template")]
    pub template: Value,
    /// Flags of `ray start`. A shell expands their values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ray_start_params: BTreeMap<String, String>,
    /// What each node offers to Ray, in place of its container's limits.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resources: BTreeMap<String, String>,
    /// Labels for both the Ray node and the pod.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// With autoscaling, only the number to start with.
    pub replicas: Option<i32>,
    pub min_replicas: Option<i32>,
    pub max_replicas: Option<i32>,
    /// Pods in each replica. They come and go together.
    pub num_of_hosts: Option<i32>,
    pub scale_strategy: Option<ScaleStrategy>,
    /// Read by the autoscaler.
    pub idle_timeout_seconds: Option<i32>,
    /// Read by the autoscaler.
    pub priority: Option<i32>,
    /// Deletes the group's pods until it is unset.
    pub suspend: Option<bool>,
}

/// Written by the autoscaler.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScaleStrategy {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workers_to_delete: Vec<String>,
}

/// Ray's autoscaler, and the container that it runs in.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AutoscalerOptions {
    /// `v1` or `v2`. Unset, Ray chooses.
    pub version: Option<String>,
    pub idle_timeout_seconds: Option<i32>,
    /// `Default`, `Aggressive` or `Conservative`.
    pub upscaling_mode: Option<String>,
    pub image: Option<String>,
    pub image_pull_policy: Option<String>,
    #[schemars(schema_with = "open_object")]
    pub resources: Option<Value>,
    #[schemars(schema_with = "open_object")]
    pub security_context: Option<Value>,
    #[schemars(schema_with = "open_objects")]
    pub env: Vec<Value>,
    #[schemars(schema_with = "open_objects")]
    pub env_from: Vec<Value>,
    #[schemars(schema_with = "open_objects")]
    pub volume_mounts: Vec<Value>,
    pub command: Vec<String>,
    pub args: Vec<String>,
}

/// Keeps the head's state in Redis, so that workers outlive the head.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GcsFaultToleranceOptions {
    pub redis_address: Option<String>,
    #[schemars(with = "Option<RedisUsername>")]
    pub redis_username: Option<RedisCredential>,
    pub redis_password: Option<RedisCredential>,
    /// The default is the cluster's UID, which keeps old and new clusters apart.
    pub external_storage_namespace: Option<String>,
    /// Not supported.
    pub backend: Option<String>,
    /// Not supported.
    #[schemars(schema_with = "open_object")]
    pub storage: Option<Value>,
}

// The published SDK has one class for the user name and another for the password.
/// A value, or where to get it, as for an environment variable.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct RedisUsername {
    #[serde(flatten)]
    credential: RedisCredential,
}

/// A value, or where to get it, as for an environment variable.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "RedisPassword")]
pub struct RedisCredential {
    pub value: Option<String>,
    #[schemars(schema_with = "open_object")]
    pub value_from: Option<Value>,
}

/// Who may use the cluster.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuthOptions {
    /// `token` or `disabled`.
    pub mode: Option<String>,
    /// A Secret with the key `auth_token`. Unset, one is made under the cluster's name.
    pub secret_name: Option<String>,
    /// Not supported.
    pub enable_k8s_token_auth: Option<bool>,
}

pub(super) const MANAGERS: &[&str] = &["ray.io/kuberay-operator", MULTIKUEUE];

impl RayServiceSpec {
    pub fn is_managed_elsewhere(&self) -> bool {
        self.managed_by.as_deref() == Some(MULTIKUEUE)
    }

    /// Whether a change to the cluster starts a new one.
    pub fn upgrades(&self) -> bool {
        self.upgrade_strategy.as_ref().is_none_or(|it| it.type_.as_deref() != Some("None"))
    }
}

impl RayClusterSpec {
    pub fn is_managed_elsewhere(&self) -> bool {
        self.managed_by.as_deref() == Some(MULTIKUEUE)
    }

    pub fn autoscales(&self) -> bool {
        self.enable_in_tree_autoscaling == Some(true)
    }

    pub fn autoscaler_version(&self) -> Option<&str> {
        self.autoscaler_options.as_ref().filter(|_| self.autoscales())?.version.as_deref()
    }

    pub fn uses_token(&self) -> bool {
        self.auth_options.as_ref().is_some_and(|auth| auth.mode.as_deref() == Some("token"))
    }

    /// False if the version is absent or cannot be read.
    pub fn has_ray(&self, major: u32, minor: u32) -> bool {
        self.ray_version.as_deref().and_then(super::version) >= Some((major, minor))
    }
}

impl WorkerGroupSpec {
    /// `replicas`, held within its bounds.
    pub fn desired_replicas(&self) -> u32 {
        if self.suspend == Some(true) {
            return 0;
        }
        let floored = self.replicas.unwrap_or(0).max(self.min_replicas.unwrap_or(0));
        floored.min(self.max_replicas.unwrap_or(i32::MAX)).max(0).unsigned_abs()
    }

    pub fn hosts(&self) -> u32 {
        self.num_of_hosts.unwrap_or(1).max(1).unsigned_abs()
    }

    /// About how large each of its pods is, as JSON.
    pub fn pod_bytes(&self) -> usize {
        const ADDED: usize = 2048;
        let parts = (&self.template, &self.ray_start_params, &self.resources, &self.labels);
        ADDED + serde_json::to_vec(&parts).map_or(0, |json| json.len())
    }

    pub fn desired_pods(&self) -> u32 {
        self.desired_replicas().saturating_mul(self.hosts())
    }
}
