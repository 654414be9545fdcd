//! The kinds of `trainer.kubeflow.org/v1alpha1`: a TrainJob, and the runtimes that it is made from.

mod crd;
mod runtime;
mod status;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::crd::add_job_rules;
pub use self::crd::runtime_crd;
pub use self::runtime::*;
pub use self::status::*;
use super::TrainingJob;
use super::job::job_specs;
use crate::json::is_default;

/// The values of `managedBy`. The first means Slipway.
pub const MANAGERS: [&str; 2] =
    ["trainer.kubeflow.org/trainjob-controller", "kueue.x-k8s.io/multikueue"];

/// A job that is made from a runtime.
pub type TrainJob = TrainingJob<TrainJobSpec>;

job_specs! {
    "trainer.kubeflow.org", "v1alpha1":
    TrainJobSpec => "TrainJob" "trainjobs",
}

/// The runtime that a job is made from, and what the job changes in it.
#[serde_with::apply(
    Option => #[serde(default, skip_serializing_if = "is_default")],
    Vec => #[serde(default, skip_serializing_if = "is_default")],
    BTreeMap => #[serde(default, skip_serializing_if = "is_default")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TrainJobSpec {
    /// The runtime. The job keeps a copy, so later edits of it change nothing.
    pub runtime_ref: RuntimeRef,
    /// The program, and how many nodes run it.
    pub trainer: Option<Trainer>,
    /// What is downloaded before training starts.
    pub initializer: Option<Initializers>,
    /// Changes to the runtime's templates, applied in order and before `trainer`.
    pub runtime_patches: Vec<RuntimePatch>,
    /// While true, the job has no pods. Setting it on a running job deletes them.
    pub suspend: Option<bool>,
    /// Fails the job this many seconds after it starts or resumes.
    pub active_deadline_seconds: Option<i64>,
    /// The controller in charge: `trainer.kubeflow.org/trainjob-controller` (the default, meaning
    /// this one) or `kueue.x-k8s.io/multikueue`.
    pub managed_by: Option<String>,
    /// Labels for every pod, as Trainer 2.0 and 2.1 had them.
    pub labels: BTreeMap<String, String>,
    /// Annotations for every pod, as Trainer 2.0 and 2.1 had them.
    pub annotations: BTreeMap<String, String>,
    /// Refused: use `runtimePatches`.
    #[schemars(schema_with = "crate::schema::any_objects")]
    pub pod_spec_overrides: Vec<Value>,
    /// Refused: use `runtimePatches`.
    #[schemars(schema_with = "crate::schema::any_objects")]
    pub pod_template_overrides: Vec<Value>,
}

/// Names a runtime.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RuntimeRef {
    pub name: String,
    /// Only `trainer.kubeflow.org`.
    pub api_group: Option<String>,
    /// `ClusterTrainingRuntime` (the default), or `TrainingRuntime` for one in the job's namespace.
    pub kind: Option<String>,
}

/// What a job changes in the runtime's container `node`.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Trainer {
    pub image: Option<String>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    /// Variables, which replace the runtime's of the same name.
    #[schemars(schema_with = "crate::schema::variables")]
    pub env: Vec<Value>,
    /// How many pods train. Defaults to the runtime's, or 1.
    pub num_nodes: Option<i32>,
    /// Requests and limits, which replace the runtime's for the same resource.
    #[schemars(schema_with = "crate::schema::resources")]
    pub resources_per_node: Option<Value>,
    /// How many processes each pod runs. By default one for each GPU.
    pub num_proc_per_node: Option<IntOrString>,
}

/// What is downloaded before training starts.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Initializers {
    pub dataset: Option<Initializer>,
    pub model: Option<Initializer>,
}

/// What a job changes in one of the runtime's initializers.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Initializer {
    /// What to download, such as `hf://OWNER/NAME`. It becomes `STORAGE_URI`.
    pub storage_uri: Option<String>,
    /// Variables, which replace the runtime's of the same name.
    #[schemars(schema_with = "crate::schema::variables")]
    pub env: Vec<Value>,
    /// A Secret whose keys become variables.
    pub secret_ref: Option<SecretRef>,
}

/// Names a Secret in the job's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "InitializerSecret")]
pub struct SecretRef {
    pub name: String,
}

/// One manager's changes to the runtime.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RuntimePatch {
    /// Who made it, such as `example.com/platform`. Each has one patch.
    pub manager: String,
    /// When it was made. It has no effect.
    pub time: Option<Time>,
    pub training_runtime_spec: Option<RuntimeSpecPatch>,
}

/// Changes to a runtime's spec.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RuntimeSpecPatch {
    pub template: Option<JobSetPatch>,
}

/// Changes to a runtime's template.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobSetPatch {
    pub metadata: Option<TemplateMetadata>,
    pub spec: Option<JobSetSpecPatch>,
}

/// Changes to a runtime's jobs.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobSetSpecPatch {
    pub replicated_jobs: Vec<ReplicatedJobPatch>,
}

/// Changes to the runtime's job of this name.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReplicatedJobPatch {
    pub name: String,
    pub template: Option<JobPatch>,
}

/// Changes to one job's template.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobPatch {
    pub metadata: Option<TemplateMetadata>,
    pub spec: Option<JobSpecPatch>,
}

/// Changes to one job's pods.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobSpecPatch {
    /// Labels, annotations, and the parts of a pod spec to merge.
    #[schemars(schema_with = "crate::schema::pod_template_patch")]
    pub template: Option<Value>,
}
