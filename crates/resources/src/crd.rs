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
const PHASE: Column = ("Phase", "string", ".status.slipway.phase");
const MPI_VERSION: Column = (
    "Version",
    "string",
    r".spec.mpiReplicaSpecs.Launcher.template.metadata.annotations.slipway\.dev/mpi-version",
);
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
    if kind.shares_crd() {
        return mpi_crd();
    }
    let mut crd = define(&kind.api_resource(), &stored_schema(kind), columns(kind));
    crd.spec.versions[0].subresources.get_or_insert_default().scale = scale(kind);
    crd
}

/// Both versions of Kubeflow's MPIJob. Jobs are stored as v1, as earlier releases stored them.
fn mpi_crd() -> CustomResourceDefinition {
    let kind = |group| JobKind { group, framework: Framework::Mpi };
    let version = |own: JobKind, other: JobKind| {
        let mut schema = stored_schema(&own);
        training::mpi::share_schema(&mut schema, &stored_schema(&other), own.group);
        define(&own.api_resource(), &schema, columns(&own))
    };
    let (v1, v2beta1) = (kind(Group::Kubeflow), kind(Group::MpiOperator));
    let mut crd = version(v1, v2beta1);
    crd.spec.versions.extend(version(v2beta1, v1).spec.versions);
    crd.spec.versions[1].storage = false;
    crd
}

fn stored_schema(kind: &JobKind) -> Value {
    let mut schema = training::object_schema(kind);
    schema["properties"]["status"] = schema::structural::<JobStatus>();
    if kind.group == Group::Trainer {
        training::trainer::add_job_rules(&mut schema);
    } else if let Some(fields) = schema["properties"]["status"]["properties"].as_object_mut() {
        fields.retain(|name, _| !["jobsStatus", "trainerStatus"].contains(&name.as_str()));
    }
    if matches!(kind.group, Group::Kubeflow | Group::MpiOperator) {
        // Kubeflow's Python SDK cannot read a job that lacks `runPolicy`.
        let run_policy = &mut schema["properties"]["spec"]["properties"]["runPolicy"];
        run_policy["default"] = json!({});
        run_policy["properties"]["suspend"]["default"] = false.into();
    }
    schema
}

fn columns(kind: &JobKind) -> &'static [Column] {
    match (kind.group, kind.framework) {
        (Group::Kubeflow | Group::MpiOperator, Framework::Mpi) => &[AGE, STATE, MPI_VERSION],
        (Group::Trainer, _) => &[STATE, AGE, PHASE],
        (Group::Kubeflow | Group::MpiOperator, _) => &[STATE, AGE],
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
            let expected = match kind.group {
                Group::KubeDl => 0,
                Group::Kubeflow | Group::MpiOperator => 2,
                Group::Trainer => 4,
            };
            assert_eq!(defaults, expected, "{kind}");
        }
    }

    #[test]
    fn both_versions_of_mpijob_keep_the_same_fields_and_mark_their_own_jobs() {
        let mut spec = json!(mpi_crd().spec);
        let schema = |nth: usize| &spec["versions"][nth]["schema"]["openAPIV3Schema"];
        let fields = |nth| {
            let fields = schema(nth)["properties"]["spec"]["properties"].as_object().unwrap();
            std::collections::BTreeSet::from_iter(fields.keys())
        };
        assert_eq!(fields(0), fields(1));
        assert!(schema(0).to_string().contains(r#""default":"v1""#));
        assert!(schema(1).to_string().contains(r#""default":"v2beta1""#));
        assert!(!training::mpi::is_ambiguous(&spec));
        for nth in 0..2 {
            spec["versions"][nth]["schema"].take();
            assert_eq!(training::mpi::is_ambiguous(&spec), nth == 1);
        }
    }
}
