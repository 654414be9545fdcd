//! One role of a job: how many pods, and what they run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::is_default;

/// The pods of one role.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaSpec {
    /// How many pods the role has. Most roles default to 1.
    pub replicas: Option<i32>,
    /// What follows a failure: `Always`, `OnFailure`, `Never` or `ExitCode`. The default depends on
    /// the kind.
    pub restart_policy: Option<String>,
    /// The pod that each replica runs.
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
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpotReplicaSpec {
    /// How many of the highest indexes are spot replicas.
    pub spot_replica_number: Option<i32>,
    /// The PriorityClass of their pods.
    pub priority_class_name: Option<String>,
    /// Labels added to their pods.
    pub labels: BTreeMap<String, String>,
}
