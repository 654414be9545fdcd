//! One role of a job: how many pods, and what they run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The pods of one role.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaSpec {
    /// How many pods the role has. Most roles default to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// What follows a failure: `Always`, `OnFailure`, `Never` or `ExitCode`. The default depends on
    /// the kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_policy: Option<String>,
    /// The pod that each replica runs.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "crate::schema::pod_template")]
    pub template: Value,
}

/// The pods of one role of a KubeDL job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "KubeDLReplicaSpec")]
pub struct KubedlReplicaSpec {
    #[serde(flatten)]
    pub replica: ReplicaSpec,
    /// Marks some of the replicas as able to run on capacity that may be taken away.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spot_replica_spec: Option<SpotReplicaSpec>,
}

/// The replicas that run on spot capacity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpotReplicaSpec {
    /// How many of the highest indexes are spot replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spot_replica_number: Option<i32>,
    /// The PriorityClass of their pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    /// Labels added to their pods.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}
