//! The CustomResourceDefinitions, with upstream's columns and subresources.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::kinds::{Framework, Group, JOB_KINDS, JobKind};
use crate::status::JobStatus;
use crate::{schema, training};

/// A column of `kubectl get`: its name, type and path.
type Column = (&'static str, &'static str, &'static str);

const STATE: Column = ("State", "string", ".status.conditions[-1:].type");
const AGE: Column = ("Age", "date", ".metadata.creationTimestamp");
const MODEL: Column = ("Model-Version", "string", ".status.modelVersionName");
const CACHE: Column = ("Cache-Backend", "string", ".status.cacheBackendName");
const LIFETIME: Column = ("Max-Lifetime", "integer", ".spec.activeDeadlineSeconds");
const TTL: Column = ("TTL-AFTER-FINISHED", "integer", ".spec.ttlSecondsAfterFinished");

/// Every CRD that Slipway installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    JOB_KINDS
        .iter()
        .map(job_crd)
        .chain(crate::bento::crds())
        .chain(crate::ray::crds())
        .chain([crate::queue::crd(), crate::notification::crd()])
        .collect()
}

fn job_crd(kind: &JobKind) -> CustomResourceDefinition {
    let columns: Vec<_> = columns(kind)
        .iter()
        .map(|(name, type_, path)| json!({"name": name, "type": type_, "jsonPath": path}))
        .collect();
    let definition = json!({
        "metadata": {"name": kind.to_string()},
        "spec": {
            "group": kind.group.name(),
            "scope": "Namespaced",
            "names": {
                "kind": kind.kind(),
                "listKind": format!("{}List", kind.kind()),
                "plural": kind.plural(),
                "singular": kind.singular(),
            },
            "versions": [{
                "name": kind.group.version(),
                "served": true,
                "storage": true,
                "additionalPrinterColumns": columns,
                "subresources": {"status": {}, "scale": scale(kind)},
                "schema": {"openAPIV3Schema": stored_schema(kind)},
            }],
        },
    });
    serde_json::from_value(definition).expect("the definition has the form of a CRD")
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

fn scale(kind: &JobKind) -> Option<Value> {
    let scales = kind.group == Group::Kubeflow
        && matches!(kind.framework, Framework::PyTorch | Framework::Jax | Framework::Paddle);
    scales.then(|| {
        json!({
            "specReplicasPath": format!(".spec.{}.Worker.replicas", kind.replica_field()),
            "statusReplicasPath": ".status.replicaStatuses.Worker.active",
            "labelSelectorPath": ".status.replicaStatuses.Worker.selector",
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_crd_is_far_from_the_annotation_limit() {
        // Client-side apply copies the object into an annotation.
        const ANNOTATION_LIMIT: usize = 262_144;
        for crd in crds() {
            let size = serde_json::to_vec(&crd).unwrap().len();
            assert!(size < ANNOTATION_LIMIT / 8, "{:?} has {size} bytes", crd.metadata.name);
        }
    }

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
