//! MPIJob of `kubeflow.org/v2beta1`, and how it is told from `v1`, whose CRD it shares.
//!
//! Without a conversion webhook, a stored job is served in either version. So each version's schema
//! defaults one annotation to its own name, and forbids changing it. The API server then marks a job
//! as it is created, and marks one that was stored earlier by the version that it was stored in.
//!
//! The mark is on the pod templates because a default cannot go in a job's own metadata, and typed
//! clients and earlier releases would drop or refuse a new field of `spec`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::job::job_specs;
use super::{KubeflowRunPolicy, ReplicaSpec, TrainingJob};
use crate::json::items;
use crate::kinds::Group;

/// On each pod template of a `kubeflow.org` MPIJob: the version in which the job was created.
pub const VERSION_ANNOTATION: &str = "slipway.dev/mpi-version";

const TEMPLATE: &str =
    "/properties/spec/properties/mpiReplicaSpecs/additionalProperties/properties/template";

/// An MPI job whose launcher reaches its workers over SSH.
pub type MPIJob = TrainingJob<MPIJobSpec>;

job_specs! {
    "kubeflow.org", "v2beta1":
    MPIJobSpec => "MPIJob" "mpijobs",
}

/// What an MPI job runs over SSH.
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
    /// v2beta1: `OpenMPI` (the default), `Intel` or `MPICH`.
    pub mpi_implementation: Option<String>,
    /// v2beta1: where the job's SSH keys are mounted. Defaults to `/root/.ssh`.
    pub ssh_auth_mount_path: Option<String>,
    /// v2beta1: `AtStartup` or `WaitForWorkersReady`. Under both, the launcher waits.
    pub launcher_creation_policy: Option<String>,
    /// v2beta1: lists the launcher first in the hostfile, so that it runs ranks too.
    pub run_launcher_as_worker: Option<bool>,
}

/// The API that a job was created in, if its spec is marked.
pub fn marked_group(spec: &Value) -> Option<Group> {
    let roles = spec["mpiReplicaSpecs"].as_object()?;
    let role = roles.get("Launcher").or_else(|| roles.values().next())?;
    let mark = &role["template"]["metadata"]["annotations"];
    let groups = [Group::Kubeflow, Group::MpiOperator];
    groups.into_iter().find(|group| mark[VERSION_ANNOTATION] == group.version())
}

/// Whether a CRD with this `spec` serves MPIJobs in both versions, and marks neither.
pub fn is_ambiguous(crd: &Value) -> bool {
    let lacks_mark = |group: Group| {
        items(&crd["versions"]).iter().any(|version| {
            let template = version["schema"]["openAPIV3Schema"].pointer(TEMPLATE);
            let metadata = template.map_or(&Value::Null, |it| &it["properties"]["metadata"]);
            version["name"] == group.version()
                && version["served"] == true
                && metadata["properties"]["annotations"]["properties"][VERSION_ANNOTATION].is_null()
        })
    };
    crd["names"]["kind"] == "MPIJob"
        && lacks_mark(Group::Kubeflow)
        && lacks_mark(Group::MpiOperator)
}

/// Makes one version's schema mark its jobs, and keep the fields that only `other` has.
pub(crate) fn share_schema(schema: &mut Value, other: &Value, group: Group) {
    let fields = other["properties"]["spec"]["properties"].as_object().into_iter().flatten();
    for (name, field) in fields {
        let own = &mut schema["properties"]["spec"]["properties"][name];
        if own.is_null() {
            *own = field.clone();
        }
    }
    let message =
        "an MPIJob keeps the version that it was created in; delete it and create it again";
    let mark = json!({
        "type": "string",
        "description": "The version in which the job was created, which decides how it runs.",
        "enum": [Group::Kubeflow.version(), Group::MpiOperator.version()],
        "default": group.version(),
        "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": message}],
    });
    let template = schema.pointer_mut(TEMPLATE).expect("an MPIJob has pod templates");
    let metadata = &mut template["properties"]["metadata"];
    metadata["default"] = json!({});
    metadata["properties"]["annotations"] = json!({
        "type": "object",
        "default": {},
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": {VERSION_ANNOTATION: mark},
    });
}
