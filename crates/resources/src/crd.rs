//! The CustomResourceDefinitions, with upstream's columns and subresources.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceSubresourceScale,
};
use kube::core::ApiResource;
use serde_json::{Value, json};

use crate::kinds::{Framework, Group, JobKind};
use crate::status::JobStatus;
use crate::{schema, training};

/// A column of `kubectl get`: its name, type and path.
pub(crate) type Column = (&'static str, &'static str, &'static str);

const STATE: Column = ("State", "string", ".status.conditions[-1:].type");
pub(crate) const AGE: Column = ("Age", "date", ".metadata.creationTimestamp");
const MODEL: Column = ("Model-Version", "string", ".status.modelVersionName");
const CACHE: Column = ("Cache-Backend", "string", ".status.cacheBackendName");
const LIFETIME: Column = ("Max-Lifetime", "integer", ".spec.activeDeadlineSeconds");
const TTL: Column = ("TTL-AFTER-FINISHED", "integer", ".spec.ttlSecondsAfterFinished");

/// A namespaced CRD with one version and the status subresource.
pub(crate) fn define(
    resource: &ApiResource,
    schema: &Value,
    columns: &[Column],
) -> CustomResourceDefinition {
    let ApiResource { group, version, kind, plural, .. } = resource;
    let column =
        |(name, type_, path): &Column| json!({"name": name, "type": type_, "jsonPath": path});
    let definition = json!({
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "listKind": format!("{kind}List"),
                "plural": plural,
                "singular": kind.to_ascii_lowercase(),
            },
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "additionalPrinterColumns": Vec::from_iter(columns.iter().map(column)),
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    });
    serde_json::from_value(definition).expect("the definition has the form of a CRD")
}

pub fn job_crd(kind: &JobKind) -> CustomResourceDefinition {
    let mut crd = define(&kind.api_resource(), &stored_schema(kind), columns(kind));
    crd.spec.versions[0].subresources.get_or_insert_default().scale = scale(kind);
    crd
}

fn stored_schema(kind: &JobKind) -> Value {
    let mut schema = training::object_schema(kind);
    schema["properties"]["status"] = schema::structural::<JobStatus>();
    if kind.group == Group::Kubeflow {
        // Kubeflow's Python SDK cannot read a job that lacks `runPolicy`.
        let run_policy = &mut schema["properties"]["spec"]["properties"]["runPolicy"];
        run_policy["default"] = json!({});
        run_policy["properties"]["suspend"]["default"] = false.into();
    }
    schema
}

fn columns(kind: &JobKind) -> &'static [Column] {
    match (kind.group, kind.framework) {
        (Group::Kubeflow, Framework::Mpi) => &[AGE, STATE],
        (Group::Kubeflow, _) => &[STATE, AGE],
        (Group::KubeDl, Framework::TensorFlow | Framework::PyTorch) => {
            &[STATE, AGE, MODEL, CACHE, LIFETIME, TTL]
        }
        (Group::KubeDl, _) => &[STATE, AGE, TTL, LIFETIME],
    }
}

fn scale(kind: &JobKind) -> Option<CustomResourceSubresourceScale> {
    let scales = kind.group == Group::Kubeflow
        && matches!(kind.framework, Framework::PyTorch | Framework::Jax | Framework::Paddle);
    scales.then(|| CustomResourceSubresourceScale {
        spec_replicas_path: format!(".spec.{}.Worker.replicas", kind.replica_field()),
        status_replicas_path: ".status.replicaStatuses.Worker.active".to_owned(),
        label_selector_path: Some(".status.replicaStatuses.Worker.selector".to_owned()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::JOB_KINDS;

    #[test]
    fn only_the_replicas_are_required_and_only_kubeflow_stores_defaults() {
        for kind in &JOB_KINDS {
            let schema = stored_schema(kind);
            assert_eq!(schema["properties"]["spec"]["required"], json!([kind.replica_field()]));
            let defaults = schema.to_string().matches(r#""default":"#).count();
            assert_eq!(defaults, if kind.group == Group::Kubeflow { 2 } else { 0 }, "{kind}");
        }
    }
}
