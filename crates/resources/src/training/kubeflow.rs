//! The kinds of `kubeflow.org/v1`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::job_specs;
use super::{ElasticPolicy, KubeflowRunPolicy, PaddleElasticPolicy, ReplicaSpec, TrainingJob};

/// A TensorFlow job.
pub type TFJob = TrainingJob<TFJobSpec>;
/// A PyTorch job.
pub type PyTorchJob = TrainingJob<PyTorchJobSpec>;
/// An MPI job.
pub type MPIJob = TrainingJob<MPIJobSpec>;
/// An XGBoost or LightGBM job.
pub type XGBoostJob = TrainingJob<XGBoostJobSpec>;
/// A JAX job.
pub type JAXJob = TrainingJob<JAXJobSpec>;
/// A PaddlePaddle job.
pub type PaddleJob = TrainingJob<PaddleJobSpec>;

job_specs! {
    "kubeflow.org", "v1":
    TFJobSpec => "TFJob" "tfjobs",
    PyTorchJobSpec => "PyTorchJob" "pytorchjobs",
    MPIJobSpec => "MPIJob" "mpijobs",
    XGBoostJobSpec => "XGBoostJob" "xgboostjobs",
    JAXJobSpec => "JAXJob" "jaxjobs",
    PaddleJobSpec => "PaddleJob" "paddlejobs",
}

/// What a TensorFlow job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TFJobSpec {
    /// The pods of each role: `Chief`, `Master`, `PS`, `Worker` or `Evaluator`.
    pub tf_replica_specs: BTreeMap<String, ReplicaSpec>,
    /// Retries, deadlines, clean-up, scheduling and suspension.
    pub run_policy: Option<KubeflowRunPolicy>,
    /// Empty to succeed with the chief or worker 0, or `AllWorkers` to wait for every worker.
    pub success_policy: Option<String>,
    /// Lets workers come and go, by giving each a `TF_CONFIG` that names no other worker.
    pub enable_dynamic_worker: Option<bool>,
}

/// What a PyTorch job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PyTorchJobSpec {
    /// The pods of each role: `Master` or `Worker`.
    pub pytorch_replica_specs: BTreeMap<String, ReplicaSpec>,
    /// Retries, deadlines, clean-up, scheduling and suspension.
    pub run_policy: Option<KubeflowRunPolicy>,
    /// Lets training go on while workers come and go.
    pub elastic_policy: Option<ElasticPolicy>,
    /// Processes that `torchrun` starts in each pod: a number, `cpu`, `gpu` or `auto` (the
    /// default).
    pub nproc_per_node: Option<String>,
}

/// What an MPI job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MPIJobSpec {
    /// The pods of each role: `Launcher` or `Worker`.
    pub mpi_replica_specs: BTreeMap<String, ReplicaSpec>,
    /// Retries, deadlines, clean-up, scheduling and suspension.
    pub run_policy: Option<KubeflowRunPolicy>,
    /// How many processes the hostfile allows on each worker. Defaults to 1.
    pub slots_per_worker: Option<i32>,
    /// The workers' container in which the launcher starts processes.
    pub main_container: Option<String>,
    /// Applies when `runPolicy.cleanPodPolicy` is not set.
    pub clean_pod_policy: Option<String>,
}

/// What an XGBoost job runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct XGBoostJobSpec {
    /// The pods of each role: `Master` or `Worker`.
    pub xgb_replica_specs: BTreeMap<String, ReplicaSpec>,
    /// Retries, deadlines, clean-up, scheduling and suspension.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_policy: Option<KubeflowRunPolicy>,
}

/// What a JAX job runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JAXJobSpec {
    /// The pods of each role: only `Worker`.
    pub jax_replica_specs: BTreeMap<String, ReplicaSpec>,
    /// Retries, deadlines, clean-up, scheduling and suspension.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_policy: Option<KubeflowRunPolicy>,
}

/// What a PaddlePaddle job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PaddleJobSpec {
    /// The pods of each role: `Master` or `Worker`.
    pub paddle_replica_specs: BTreeMap<String, ReplicaSpec>,
    /// Retries, deadlines, clean-up, scheduling and suspension.
    pub run_policy: Option<KubeflowRunPolicy>,
    /// Accepted, with no effect.
    pub elastic_policy: Option<PaddleElasticPolicy>,
}
