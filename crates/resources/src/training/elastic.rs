//! Jobs whose number of workers may change while they run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::is_default;

/// Settings for `torchrun`'s elastic mode.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ElasticPolicy {
    /// The fewest workers that training goes on with.
    pub min_replicas: Option<i32>,
    /// The most workers that may join.
    pub max_replicas: Option<i32>,
    /// How workers find each other: `c10d` (the default), `etcd` or `etcd-v2`.
    pub rdzv_backend: Option<String>,
    /// The rendezvous host. Defaults to worker 0.
    pub rdzv_host: Option<String>,
    /// The rendezvous port. Defaults to the workers' port.
    pub rdzv_port: Option<i32>,
    /// Names the rendezvous, so that several jobs can share a backend.
    pub rdzv_id: Option<String>,
    /// Further settings for the backend.
    pub rdzv_conf: Vec<RendezvousSetting>,
    /// Runs a rendezvous of its own inside a single pod.
    pub standalone: Option<bool>,
    /// Processes in each pod. Prefer `spec.nprocPerNode`.
    pub n_proc_per_node: Option<i32>,
    /// How often `torchrun` restarts its processes before it gives up.
    pub max_restarts: Option<i32>,
    /// Metrics for a HorizontalPodAutoscaler that resizes the workers. With none, there is no
    /// autoscaler.
    #[schemars(schema_with = "crate::schema::metrics")]
    pub metrics: Vec<Value>,
}

/// One setting of a rendezvous backend.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "RdzvConf")]
pub struct RendezvousSetting {
    /// The setting's name.
    pub key: Option<String>,
    /// Its value.
    pub value: Option<String>,
}

/// A PaddleJob's elastic settings, which are accepted and have no effect.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "KubeflowElasticPolicy")]
pub struct PaddleElasticPolicy {
    /// The fewest workers.
    pub min_replicas: Option<i32>,
    /// The most workers.
    pub max_replicas: Option<i32>,
    /// The most restarts.
    pub max_restarts: Option<i32>,
    /// Metrics to scale on.
    #[schemars(schema_with = "crate::schema::metrics")]
    pub metrics: Vec<Value>,
}
