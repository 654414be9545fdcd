//! KubeRay's RayService and RayCluster.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use slipway_frameworks::Options;
use slipway_messages::rest::KindCategory;
use slipway_resources::changes::REDACTED;
use slipway_resources::lifecycle::Phase;
use slipway_resources::problem::Problems;
use slipway_resources::ray::{self, RayClusterStatus, RayServiceStatus, RayStatus, label};
use slipway_resources::schema::OpenApiSchema;

use crate::descriptor::{Descriptor, Properties, ReplicaId, Service};
use crate::details::{JobDetails, parse_status};

pub(crate) struct RayServiceKind;

impl Descriptor for RayServiceKind {
    fn properties(&self) -> Properties {
        Properties {
            api_version: ray::API_VERSION,
            kind: RayServiceStatus::KIND,
            schema_prefix: "",
            service: Service::Ray,
            category: KindCategory::Service,
            ends_once: false,
            runs_until_deleted: true,
            can_queue: true,
            finalizer: None,
            state_annotations: &[],
        }
    }

    fn crd(&self) -> CustomResourceDefinition {
        ray::service_crd()
    }

    fn spec_schema(&self) -> OpenApiSchema {
        ray::openapi_schema::<ray::RayServiceSpec>()
    }

    fn validate(&self, object: &Value, _: Option<&Value>, _: &Options) -> Problems {
        ray::check_service(object)
    }

    fn read_status(&self, object: &DynamicObject, details: &mut JobDetails) {
        read_status::<RayServiceStatus>("Ray service", object, details);
    }

    fn suspend_patch(&self, suspend: bool) -> Option<Value> {
        Some(json!({"spec": {"suspend": suspend}}))
    }

    fn redacted_field(&self, manifest: &Value) -> Option<String> {
        redacted_password(manifest, RayServiceStatus::CLUSTER_SPEC)
    }

    fn pod_selector(&self, _: &str) -> String {
        format!("{},{}", label::CLUSTER, label::SERVE)
    }

    fn replica(&self, pod: &Pod) -> Option<ReplicaId> {
        ray_node(pod)
    }

    /// The service's clusters own the pods.
    fn owns_pod(&self, name: &str, _: &str, pod: &Pod) -> bool {
        let mut owners = pod.owner_references().iter();
        owners.any(|owner| owner.kind == "RayCluster" && ray::is_cluster_of(name, &owner.name))
    }
}

pub(crate) struct RayClusterKind;

impl Descriptor for RayClusterKind {
    fn properties(&self) -> Properties {
        Properties {
            api_version: ray::API_VERSION,
            kind: RayClusterStatus::KIND,
            schema_prefix: "",
            service: Service::Ray,
            category: KindCategory::Cluster,
            ends_once: false,
            runs_until_deleted: true,
            can_queue: true,
            finalizer: Some(ray::REDIS_FINALIZER),
            state_annotations: &[
                ray::FORMAT_ANNOTATION,
                ray::AUTH_ANNOTATION,
                ray::HEAD_ANNOTATION,
            ],
        }
    }

    fn crd(&self) -> CustomResourceDefinition {
        ray::cluster_crd()
    }

    fn spec_schema(&self) -> OpenApiSchema {
        ray::openapi_schema::<ray::RayClusterSpec>()
    }

    fn validate(&self, object: &Value, _: Option<&Value>, _: &Options) -> Problems {
        ray::check_cluster(object)
    }

    fn read_status(&self, object: &DynamicObject, details: &mut JobDetails) {
        read_status::<RayClusterStatus>("Ray cluster", object, details);
    }

    fn suspend_patch(&self, suspend: bool) -> Option<Value> {
        Some(json!({"spec": {"suspend": suspend}}))
    }

    fn redacted_field(&self, manifest: &Value) -> Option<String> {
        redacted_password(manifest, RayClusterStatus::CLUSTER_SPEC)
    }

    fn pod_selector(&self, name: &str) -> String {
        format!("{}={name}", label::CLUSTER)
    }

    fn replica(&self, pod: &Pod) -> Option<ReplicaId> {
        ray_node(pod)
    }

    /// A cluster that a RayService or a RayJob controls is a part of that work, unless it had a
    /// claim of its own before.
    fn is_standalone(&self, object: &DynamicObject) -> bool {
        ray::controlling_work(object.owner_references()).is_none()
            || object.data["status"]["slipway"]["claim"].is_object()
    }
}

fn read_status<S: RayStatus>(noun: &str, object: &DynamicObject, details: &mut JobDetails) {
    let status: S = parse_status(object);
    (details.job.pods.desired, details.job.pods.active) = status.pod_counts();
    // An object that KubeRay runs has no record.
    let Some(record) = status.record().cloned() else {
        return match status.phase_by_conditions() {
            (phase, Some(cause)) => details.set_phase(phase, &cause.reason, &cause.message),
            (phase, None) => details.job.phase = phase,
        };
    };
    // After an edit, the record describes the previous spec, whose phase must not end a wait.
    if Some(status.observed_generation()) < object.metadata.generation {
        let message = format!("The {noun} has yet to see the latest edit.");
        details.set_phase(Phase::Pending, "Edited", &message);
    } else {
        details.set_phase(record.phase, &record.reason, &record.message);
    }
    details.job.started_at = record.started_at;
    details.job.queue = record.claim.as_ref().and_then(|claim| claim.queue()).map(str::to_owned);
    details.timeline = record.transitions;
    details.warnings = record.warnings;
}

/// `cluster_spec` is the JSON pointer of the cluster's spec within the manifest.
pub(crate) fn redacted_password(manifest: &Value, cluster_spec: &str) -> Option<String> {
    let spec = manifest.pointer(cluster_spec)?;
    let mut fields = ray::password_pointers(spec);
    let field = fields.find(|field| spec.pointer(field).is_some_and(|value| value == REDACTED))?;
    Some(format!("{cluster_spec}{field}")[1..].replace('/', "."))
}

/// A worker's role is the name of its group.
pub(crate) fn ray_node(pod: &Pod) -> Option<ReplicaId> {
    let group = pod.labels().get(label::GROUP)?;
    let role = if group == label::HEAD_GROUP { "head".into() } else { group.to_lowercase() };
    Some(ReplicaId::new(role, pod, label::REPLICA_INDEX))
}
