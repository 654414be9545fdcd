//! Jobs whose number of workers may change while they run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Settings for `torchrun`'s elastic mode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ElasticPolicy {
    /// The fewest workers that training goes on with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_replicas: Option<i32>,
    /// The most workers that may join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_replicas: Option<i32>,
    /// How workers find each other: `c10d` (the default), `etcd` or `etcd-v2`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdzv_backend: Option<String>,
    /// The rendezvous host. Defaults to worker 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdzv_host: Option<String>,
    /// The rendezvous port. Defaults to the workers' port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdzv_port: Option<i32>,
    /// Names the rendezvous, so that several jobs can share a backend.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdzv_id: Option<String>,
    /// Further settings for the backend.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rdzv_conf: Vec<RendezvousSetting>,
    /// Runs a rendezvous of its own inside a single pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standalone: Option<bool>,
    /// Processes in each pod. Prefer `spec.nprocPerNode`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub n_proc_per_node: Option<i32>,
    /// How often `torchrun` restarts its processes before it gives up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_restarts: Option<i32>,
    /// Metrics for a HorizontalPodAutoscaler that resizes the workers. With none, there is no
    /// autoscaler.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::schema::metrics")]
    pub metrics: Vec<Value>,
}

/// One setting of a rendezvous backend.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "RdzvConf")]
pub struct RendezvousSetting {
    /// The setting's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Its value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
}

/// A PaddleJob's elastic settings, which are accepted and have no effect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "KubeflowElasticPolicy")]
pub struct PaddleElasticPolicy {
    /// The fewest workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_replicas: Option<i32>,
    /// The most workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_replicas: Option<i32>,
    /// The most restarts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_restarts: Option<i32>,
    /// Metrics to scale on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::schema::metrics")]
    pub metrics: Vec<Value>,
}
