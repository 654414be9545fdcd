//! TrainingRuntime and ClusterTrainingRuntime, which have one spec.
//!
//! The template is a JobSet's. Fields that Slipway refuses are in the schema too, since the API server
//! would otherwise drop them in silence.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::is_default;
use crate::kinds::Group;

/// The two kinds of runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeKind {
    Cluster,
    Namespaced,
}

impl RuntimeKind {
    pub const ALL: [Self; 2] = [Self::Cluster, Self::Namespaced];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Cluster => "ClusterTrainingRuntime",
            Self::Namespaced => "TrainingRuntime",
        }
    }

    pub fn resource(self) -> ApiResource {
        let group = Group::Trainer;
        ApiResource::from_gvk(&GroupVersionKind::gvk(group.name(), group.version(), self.name()))
    }

    /// The kind and name of the runtime that a TrainJob refers to, if it is of either kind.
    pub fn referred_to_by(job: &Value) -> Option<(Self, &str)> {
        let reference = &job["spec"]["runtimeRef"];
        let text = |field: &str| reference[field].as_str().filter(|text| !text.is_empty());
        let wanted = text("kind").unwrap_or(Self::Cluster.name());
        let kind = Self::ALL.into_iter().find(|kind| kind.name() == wanted)?;
        let is_ours = text("apiGroup").is_none_or(|group| group == Group::Trainer.name());
        Some((kind, text("name").filter(|name| is_ours && crate::ray::is_object_name(name))?))
    }
}

/// A template for TrainJobs.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TrainingRuntimeSpec {
    /// The framework whose variables and files the pods get.
    pub ml_policy: Option<MlPolicy>,
    /// Has a gang scheduler place the pods together.
    pub pod_group_policy: Option<PodGroupPolicy>,
    /// The pods, in the form of a JobSet.
    pub template: JobSetTemplate,
}

/// The number of nodes, and at most one framework.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MlPolicy {
    /// How many pods train, unless the job says. Defaults to 1.
    pub num_nodes: Option<i32>,
    pub torch: Option<TorchPolicy>,
    pub mpi: Option<MpiPolicy>,
    pub jax: Option<NoSettings>,
    pub xgboost: Option<NoSettings>,
    /// Refused.
    #[schemars(schema_with = "crate::schema::any_object")]
    pub flux: Option<Value>,
}

/// It has no settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("properties" = {}))]
pub struct NoSettings {}

/// The variables that `torchrun` reads.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TorchPolicy {
    pub env_injection: Option<EnvInjection>,
    /// Processes in each pod unless the job says, as Trainer 2.0 and 2.1 had it.
    pub num_proc_per_node: Option<IntOrString>,
    /// Refused.
    #[schemars(schema_with = "crate::schema::any_object")]
    pub elastic_policy: Option<Value>,
}

/// Other containers that get the variables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EnvInjection {
    #[serde(default)]
    pub targets: Vec<EnvInjectionTarget>,
}

/// Containers or init containers of one job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EnvInjectionTarget {
    pub job_name: String,
    pub container_names: Vec<String>,
}

/// The job `launcher` runs `mpirun`, which reaches the job `node` over SSH.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MpiPolicy {
    /// Slots on each host. 1 gives way to the number of GPUs.
    pub num_proc_per_node: Option<i32>,
    /// Only `OpenMPI`.
    pub mpi_implementation: Option<String>,
    /// Where the job's SSH keys are mounted.
    pub ssh_auth_mount_path: Option<String>,
    /// Counts the launcher as one of the nodes.
    pub run_launcher_as_node: Option<bool>,
}

/// One gang scheduler.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodGroupPolicy {
    pub coscheduling: Option<Coscheduling>,
    pub volcano: Option<Volcano>,
}

/// A PodGroup for the coscheduling plugin.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Coscheduling {
    /// How long some pods wait for the rest. Defaults to 60.
    pub schedule_timeout_seconds: Option<i32>,
}

/// A PodGroup for Volcano.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volcano {
    /// Copied to the PodGroup.
    #[schemars(schema_with = "crate::schema::any_object")]
    pub network_topology: Option<Value>,
}

/// Labels and annotations, which go to the pods below.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMetadata {
    /// Only a volume claim uses it.
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// The pods of a runtime.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobSetTemplate {
    pub metadata: Option<TemplateMetadata>,
    pub spec: JobSetSpec,
}

/// The groups of pods, and the rules between them.
#[serde_with::apply(Option => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobSetSpec {
    pub replicated_jobs: Vec<ReplicatedJob>,
    pub network: Option<JobSetNetwork>,
    pub success_policy: Option<SuccessPolicy>,
    pub failure_policy: Option<FailurePolicy>,
    pub startup_policy: Option<StartupPolicy>,
    pub volume_claim_policies: Option<Vec<VolumeClaimPolicy>>,
    /// Has no effect: the TrainJob's own decides.
    pub suspend: Option<bool>,
    /// Refused.
    pub ttl_seconds_after_finished: Option<i32>,
    /// Refused.
    pub managed_by: Option<String>,
    /// Refused.
    #[schemars(schema_with = "crate::schema::any_object")]
    pub coordinator: Option<Value>,
}

/// One group of equal pods.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicatedJob {
    pub name: String,
    /// Only 1.
    pub replicas: Option<i32>,
    /// Becomes the label `jobset.sigs.k8s.io/group-name`.
    pub group_name: Option<String>,
    /// Earlier jobs that this one waits for.
    pub depends_on: Option<Vec<DependsOn>>,
    pub template: JobTemplate,
}

/// A job to wait for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DependsOn {
    pub name: String,
    /// `Ready` or `Complete`.
    pub status: String,
}

/// One group's pods, in the form of a batch Job.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobTemplate {
    pub metadata: Option<TemplateMetadata>,
    pub spec: JobTemplateSpec,
}

/// How many pods a group has, and how often they are retried. A Job's other fields are refused.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct JobTemplateSpec {
    /// Defaults to 1. For the trainer, `numNodes` decides.
    pub parallelism: Option<i32>,
    /// The same as `parallelism`.
    pub completions: Option<i32>,
    /// Only `Indexed`.
    pub completion_mode: Option<String>,
    /// Only `Failed`.
    pub pod_replacement_policy: Option<String>,
    /// Retries. Defaults to 6. The trainer's is the whole job's.
    pub backoff_limit: Option<i32>,
    #[schemars(schema_with = "crate::schema::pod_template")]
    pub template: Value,
}

/// The headless Service under which pods have their host names.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobSetNetwork {
    /// Its name. Defaults to the job's.
    pub subdomain: Option<String>,
    /// Only true.
    #[serde(rename = "enableDNSHostnames")]
    pub enable_dns_hostnames: Option<bool>,
    /// Only true.
    pub publish_not_ready_addresses: Option<bool>,
}

/// Which jobs decide success.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SuccessPolicy {
    /// `All` or `Any`.
    pub operator: String,
    /// Defaults to every job.
    pub target_replicated_jobs: Option<Vec<String>>,
}

/// More retries, once a job's own are used.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailurePolicy {
    /// How many times the trainer gets its retries again.
    pub max_restarts: Option<i32>,
    /// `Recreate` or `BlockingRecreate`. Under both, the old pods stop first.
    pub restart_strategy: Option<String>,
    /// Refused.
    #[schemars(schema_with = "crate::schema::any_objects")]
    pub rules: Vec<Value>,
}

/// The older way to order jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StartupPolicy {
    /// `AnyOrder`, or `InOrder` to start each job once the one before it is ready.
    pub startup_policy_order: String,
}

/// Claims that each TrainJob gets, named `TEMPLATE-JOB`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeClaimPolicy {
    /// A pod has a claim as a volume if one of its containers mounts the template's name.
    pub templates: Vec<ClaimTemplate>,
    pub retention_policy: Option<RetentionPolicy>,
}

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimTemplate {
    pub metadata: TemplateMetadata,
    #[schemars(schema_with = "crate::schema::claim_spec")]
    pub spec: Value,
    /// Written by Go clients, and not read.
    #[serde(default, skip_serializing)]
    #[schemars(schema_with = "crate::schema::any_object")]
    pub status: Option<Value>,
}

/// What becomes of the claims.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RetentionPolicy {
    /// When the job is deleted: `Delete` (the default) or `Retain`.
    pub when_deleted: Option<String>,
}
