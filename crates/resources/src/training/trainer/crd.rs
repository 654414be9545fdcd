//! The runtimes' CRDs, and the defaults and rules that the API server applies to all three kinds.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::{MANAGERS, RuntimeKind, TrainingRuntimeSpec};
use crate::crd::{AGE, Column, define};
use crate::kinds::Group;
use crate::schema;

const FRAMEWORK: Column =
    ("Framework", "string", r".metadata.labels.trainer\.kubeflow\.org/framework");

pub fn runtime_crd(kind: RuntimeKind) -> CustomResourceDefinition {
    let mut schema = schema::object_of::<TrainingRuntimeSpec>();
    schema["properties"].as_object_mut().map(|fields| fields.remove("status"));
    let policy = &mut schema["properties"]["spec"]["properties"]["mlPolicy"]["properties"];
    // The API server drops an empty list of properties, and the CRD would then never look current.
    for name in ["jax", "xgboost"] {
        policy[name].as_object_mut().map(|fields| fields.remove("properties"));
    }
    // Kubeflow's SDK reads these without checking that they are set.
    let mpi = &mut policy["mpi"]["properties"];
    mpi["numProcPerNode"]["default"] = 1.into();
    mpi["mpiImplementation"]["default"] = "OpenMPI".into();
    mpi["sshAuthMountPath"]["default"] = "/root/.ssh".into();
    mpi["runLauncherAsNode"]["default"] = false.into();
    let mut crd = define(&kind.resource(), &schema, &[FRAMEWORK, AGE]);
    crd.spec.versions[0].subresources = None;
    if kind == RuntimeKind::Cluster {
        "Cluster".clone_into(&mut crd.spec.scope);
    }
    crd
}

pub(crate) fn add_job_rules(schema: &mut Value) {
    let spec = &mut schema["properties"]["spec"]["properties"];
    spec["suspend"]["default"] = false.into();
    spec["managedBy"]["default"] = MANAGERS[0].into();
    spec["managedBy"]["enum"] = json!(MANAGERS);
    let reference = &mut spec["runtimeRef"]["properties"];
    reference["apiGroup"]["default"] = Group::Trainer.name().into();
    reference["kind"]["default"] = RuntimeKind::Cluster.name().into();
    // Each manager applies its own patch, and must not replace the others'.
    spec["runtimePatches"]["x-kubernetes-list-type"] = "map".into();
    spec["runtimePatches"]["x-kubernetes-list-map-keys"] = json!(["manager"]);
    // These hold even with no webhook: the job has a copy of its runtime, and one controller.
    for field in ["runtimeRef", "managedBy"] {
        let rule =
            json!({"rule": "self == oldSelf", "message": "cannot be changed once the job exists"});
        spec[field]["x-kubernetes-validations"] = json!([rule]);
    }
}
