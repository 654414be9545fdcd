//! The kinds of `training.kubedl.io/v1alpha1`. Their run policy lies directly under `spec`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::job::job_specs;
use super::{CacheBackend, KubedlReplicaSpec, KubedlRunPolicy, ModelVersion, TrainingJob};
use crate::json::is_default;
use crate::quantity::Quantity;

/// A TensorFlow job.
pub type TFJob = TrainingJob<TFJobSpec>;
/// A PyTorch job.
pub type PyTorchJob = TrainingJob<PyTorchJobSpec>;
/// An MPI job.
pub type MPIJob = TrainingJob<MPIJobSpec>;
/// An XGBoost job.
pub type XGBoostJob = TrainingJob<XGBoostJobSpec>;
/// An X-DeepLearning job.
pub type XDLJob = TrainingJob<XDLJobSpec>;
/// A Mars cluster.
pub type MarsJob = TrainingJob<MarsJobSpec>;
/// An ElasticDL job.
pub type ElasticDLJob = TrainingJob<ElasticDLJobSpec>;

job_specs! {
    "training.kubedl.io", "v1alpha1":
    TFJobSpec => "TFJob" "tfjobs",
    PyTorchJobSpec => "PyTorchJob" "pytorchjobs",
    MPIJobSpec => "MPIJob" "mpijobs",
    XGBoostJobSpec => "XGBoostJob" "xgboostjobs",
    XDLJobSpec => "XDLJob" "xdljobs",
    MarsJobSpec => "MarsJob" "marsjobs",
    ElasticDLJobSpec => "ElasticDLJob" "elasticdljobs",
}

/// What a TensorFlow job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TFJobSpec {
    /// The pods of each role: `Chief`, `Master`, `PS`, `Worker` or `Evaluator`.
    pub tf_replica_specs: BTreeMap<String, KubedlReplicaSpec>,
    #[serde(flatten)]
    pub run_policy: KubedlRunPolicy,
    /// Empty to succeed with the chief or worker 0, or `AllWorkers` to wait for every worker.
    pub success_policy: Option<String>,
    /// Mounts storage for the model, and records a version of it on success.
    pub model_version: Option<ModelVersion>,
    /// Mounts a cached data set.
    pub cache_backend: Option<CacheBackend>,
}

/// What a PyTorch job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PyTorchJobSpec {
    /// The pods of each role: `Master` or `Worker`.
    pub pytorch_replica_specs: BTreeMap<String, KubedlReplicaSpec>,
    #[serde(flatten)]
    pub run_policy: KubedlRunPolicy,
    /// Mounts storage for the model, and records a version of it on success.
    pub model_version: Option<ModelVersion>,
    /// Mounts a cached data set.
    pub cache_backend: Option<CacheBackend>,
}

/// What an MPI job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MPIJobSpec {
    /// The pods of each role: `Launcher` or `Worker`.
    pub mpi_replica_specs: BTreeMap<String, KubedlReplicaSpec>,
    #[serde(flatten)]
    pub run_policy: KubedlRunPolicy,
    /// A second place for the run policy. A field set directly under `spec` wins.
    #[serde(rename = "runPolicy")]
    pub nested_run_policy: Option<KubedlRunPolicy>,
    /// How many processes the hostfile allows on each worker. Defaults to 1.
    pub slots_per_worker: Option<i32>,
    /// The workers' container in which the launcher starts processes.
    pub main_container: Option<String>,
    /// `OpenMPI` (the default), `IntelMPI` or `MPICH`.
    pub mpi_distribution: Option<String>,
    #[serde(flatten)]
    pub legacy: MpiLegacy,
}

/// An older way to size an MPI job, from one template.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MpiLegacy {
    /// GPUs for the whole job. It cannot be set with `processingUnits`.
    pub gpus: Option<i32>,
    /// GPUs on each worker.
    pub gpus_per_node: Option<i32>,
    /// Processing units for the whole job.
    pub processing_units: Option<i32>,
    /// Processing units on each worker.
    pub processing_units_per_node: Option<i32>,
    /// The resource that a processing unit is, such as `cpu` or `nvidia.com/gpu`.
    pub processing_resource_type: Option<String>,
    /// Accepted, with no effect.
    pub launcher_on_master: Option<bool>,
    /// How many workers there are, when no units are given.
    pub replicas: Option<i32>,
    /// The pod of each role that `mpiReplicaSpecs` leaves out.
    #[schemars(schema_with = "crate::schema::pod_template")]
    pub template: Value,
}

/// What an XGBoost job runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct XGBoostJobSpec {
    /// The pods of each role: `Master` or `Worker`.
    pub xgb_replica_specs: BTreeMap<String, KubedlReplicaSpec>,
    #[serde(flatten)]
    pub run_policy: KubedlRunPolicy,
    /// Where KubeDL's Go client puts the run policy. A field set directly under `spec` wins.
    #[serde(rename = "RunPolicy", skip_serializing_if = "Option::is_none")]
    pub nested_run_policy: Option<KubedlRunPolicy>,
}

/// What an X-DeepLearning job runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct XDLJobSpec {
    /// The pods of each role: `PS`, `Scheduler`, `Worker` or `ExtendRole`.
    pub xdl_replica_specs: BTreeMap<String, KubedlReplicaSpec>,
    #[serde(flatten)]
    pub run_policy: KubedlRunPolicy,
    /// How many workers must succeed for the job to succeed.
    pub min_finish_work_num: Option<i32>,
    /// The same as a percentage, which wins. With neither, it is 90.
    pub min_finish_work_rate: Option<i32>,
}

/// What a Mars cluster runs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MarsJobSpec {
    /// The pods of each role: `Scheduler`, `WebService` or `Worker`.
    pub mars_replica_specs: BTreeMap<String, KubedlReplicaSpec>,
    #[serde(flatten)]
    pub run_policy: KubedlRunPolicy,
    /// How workers cache and spill data.
    pub worker_memory_tuning_policy: Option<WorkerMemoryTuningPolicy>,
    /// The host name of an Ingress to the web services. With none, there is no Ingress.
    pub web_host: Option<String>,
}

/// How Mars workers use memory and disk.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkerMemoryTuningPolicy {
    /// The directory of the shared-memory store. Defaults to `/dev/shm`.
    pub plasma_store: Option<String>,
    /// Whether spilled files are written without locks. Defaults to true.
    #[serde(rename = "lockFreeFileIO")]
    pub lock_free_file_io: Option<bool>,
    /// Directories for data that does not fit in memory.
    pub spill_dirs: Vec<String>,
    /// The cache's share of a worker's memory, at most 100.
    pub worker_cache_percentage: Option<i32>,
    /// The cache's size, which wins over the share.
    pub worker_cache_size: Option<Quantity>,
}

/// What an ElasticDL job runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ElasticDLJobSpec {
    /// The pods of each role: only `Master`, which starts its own workers.
    pub elasticdl_replica_specs: BTreeMap<String, KubedlReplicaSpec>,
    #[serde(flatten)]
    pub run_policy: KubedlRunPolicy,
}
