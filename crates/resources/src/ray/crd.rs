//! The CustomResourceDefinitions, with upstream's columns and stored defaults.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::spec::MANAGERS;
use super::{
    RayClusterSpec, RayClusterStatus, RayJobSpec, RayJobStatus, RayServiceSpec, RayServiceStatus,
    SubmissionMode,
};
use crate::crd::{Column, define};
use crate::schema::{self, OpenApiSchema};

const AGE: Column = ("age", "date", ".metadata.creationTimestamp");
const SERVICE_COLUMNS: &[Column] = &[
    ("service status", "string", ".status.serviceStatus"),
    ("num serve endpoints", "string", ".status.numServeEndpoints"),
    ("phase", "string", ".status.slipway.phase"),
    AGE,
];
const CLUSTER_COLUMNS: &[Column] = &[
    ("desired workers", "integer", ".status.desiredWorkerReplicas"),
    ("available workers", "integer", ".status.availableWorkerReplicas"),
    ("cpus", "string", ".status.desiredCPU"),
    ("memory", "string", ".status.desiredMemory"),
    ("gpus", "string", ".status.desiredGPU"),
    ("status", "string", ".status.state"),
    ("phase", "string", ".status.slipway.phase"),
    AGE,
];
const JOB_COLUMNS: &[Column] = &[
    ("job status", "string", ".status.jobStatus"),
    ("deployment status", "string", ".status.jobDeploymentStatus"),
    ("ray cluster name", "string", ".status.rayClusterName"),
    ("start time", "string", ".status.startTime"),
    ("end time", "string", ".status.endTime"),
    ("phase", "string", ".status.slipway.phase"),
    AGE,
];

pub fn job_crd() -> CustomResourceDefinition {
    let mut job = stored_schema::<RayJobSpec, RayJobStatus>();
    let fields = &mut job["properties"]["spec"]["properties"];
    add_defaults(&mut fields["rayClusterSpec"]);
    fields["submissionMode"]["default"] = json!(SubmissionMode::default());
    in_category_all(define(&super::job_resource(), &job, JOB_COLUMNS))
}

pub fn service_crd() -> CustomResourceDefinition {
    let mut service = stored_schema::<RayServiceSpec, RayServiceStatus>();
    add_defaults(&mut service["properties"]["spec"]["properties"]["rayClusterConfig"]);
    in_category_all(define(&super::service_resource(), &service, SERVICE_COLUMNS))
}

pub fn cluster_crd() -> CustomResourceDefinition {
    let mut cluster = stored_schema::<RayClusterSpec, RayClusterStatus>();
    add_defaults(&mut cluster["properties"]["spec"]);
    // The autoscaler needs `rayStartParams` too, but only a cluster gets the default. KubeRay's
    // hash of a service's spec distinguishes an empty map from none, so after a move back KubeRay
    // would replace the service's cluster.
    let fields = &mut cluster["properties"]["spec"]["properties"];
    fields["headGroupSpec"]["properties"]["rayStartParams"]["default"] = json!({});
    fields["workerGroupSpecs"]["items"]["properties"]["rayStartParams"]["default"] = json!({});
    in_category_all(define(&super::cluster_resource(), &cluster, CLUSTER_COLUMNS))
}

/// Makes `kubectl get all` list the kind.
fn in_category_all(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    crd.spec.names.categories = Some(vec!["all".to_owned()]);
    crd
}

pub fn openapi_schema<Spec: JsonSchema>() -> OpenApiSchema {
    let mut schema = OpenApiSchema::of::<Spec>();
    schema.root["properties"]["managedBy"]["enum"] = json!(MANAGERS);
    schema
}

fn stored_schema<Spec: JsonSchema, Status: JsonSchema>() -> Value {
    let mut schema = schema::object_of::<Spec>();
    schema["properties"]["status"] = schema::structural::<Status>();
    let manager = &mut schema["properties"]["spec"]["properties"]["managedBy"];
    // `managedBy` is immutable, so the CRD itself must refuse a wrong value, even with no webhook.
    manager["enum"] = json!(MANAGERS);
    manager["x-kubernetes-validations"] =
        json!([{"rule": "self == oldSelf", "message": "managedBy cannot change"}]);
    schema
}

/// Ray's autoscaler reads and replaces these fields, and fails if one is absent.
fn add_defaults(cluster: &mut Value) {
    let fields = &mut cluster["properties"];
    fields["workerGroupSpecs"]["default"] = json!([]);
    let defaults = [
        ("replicas", json!(0)),
        ("minReplicas", json!(0)),
        ("maxReplicas", json!(i32::MAX)),
        ("numOfHosts", json!(1)),
        ("scaleStrategy", json!({})),
    ];
    for (name, default) in defaults {
        fields["workerGroupSpecs"]["items"]["properties"][name]["default"] = default;
    }
}

pub(super) fn open_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub(super) fn open_objects(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": open_object(generator)})
}
