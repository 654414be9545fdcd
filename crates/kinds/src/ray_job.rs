//! KubeRay's RayJob.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use slipway_frameworks::Options;
use slipway_messages::rest::KindCategory;
use slipway_resources::problem::Problems;
use slipway_resources::ray::{self, RayJobStatus, label};
use slipway_resources::schema::OpenApiSchema;

use crate::descriptor::{Descriptor, Properties, ReplicaId, Service};
use crate::details::{JobDetails, parse_status};
use crate::ray::{ray_node, redacted_password};

pub(crate) struct RayJobKind;

impl Descriptor for RayJobKind {
    fn properties(&self) -> Properties {
        Properties {
            api_version: ray::API_VERSION,
            kind: RayJobStatus::KIND,
            schema_prefix: "",
            service: Service::Ray,
            category: KindCategory::Job,
            ends_once: true,
            runs_until_deleted: false,
            can_queue: true,
            finalizer: Some(ray::JOB_FINALIZER),
            state_annotations: &[ray::FORMAT_ANNOTATION],
        }
    }

    fn crd(&self) -> CustomResourceDefinition {
        ray::job_crd()
    }

    fn spec_schema(&self) -> OpenApiSchema {
        ray::openapi_schema::<ray::RayJobSpec>()
    }

    fn validate(&self, object: &Value, _: Option<&Value>, _: &Options) -> Problems {
        ray::check_job(object)
    }

    fn read_status(&self, object: &DynamicObject, details: &mut JobDetails) {
        let status: RayJobStatus = parse_status(object);
        let job = &mut details.job;
        (job.pods.desired, job.pods.active) = status.pod_counts();
        job.started_at = status.start_time.as_ref().map(|time| time.0);
        job.finished_at = status.end_time.as_ref().map(|time| time.0);
        // A job that KubeRay runs has no record.
        let Some(record) = status.slipway else {
            let message = status.message_without_output();
            return details.set_phase(status.phase_by_fields(), &status.reason, message);
        };
        job.retries = record.retries;
        job.queue = record.claim.as_ref().and_then(|claim| claim.queue()).map(str::to_owned);
        details.set_phase(record.phase, &record.reason, &record.message);
        details.timeline = record.transitions;
        details.attempts = record.attempts;
        details.warnings = record.warnings;
    }

    fn suspend_patch(&self, suspend: bool) -> Option<Value> {
        Some(json!({"spec": {"suspend": suspend}}))
    }

    fn redacted_field(&self, manifest: &Value) -> Option<String> {
        redacted_password(manifest, RayJobStatus::CLUSTER_SPEC)
    }

    fn pod_selector(&self, name: &str) -> String {
        format!("{}={},{}={name}", label::ORIGIN_KIND, RayJobStatus::KIND, label::ORIGIN_NAME)
    }

    fn replica(&self, pod: &Pod) -> Option<ReplicaId> {
        match pod.labels().get(label::NODE_TYPE) {
            None => Some(ReplicaId { role: ray::SUBMITTER_ROLE.to_owned(), index: 0 }),
            Some(node_type) => ray_node(pod).filter(|_| node_type != label::CLEANUP),
        }
    }

    /// The job's cluster owns most of its pods.
    fn uid_label(&self) -> Option<&'static str> {
        Some(label::JOB_UID)
    }

    /// Ray takes an id only once.
    fn fields_of_one_run(&self) -> &'static [&'static str] {
        &["jobId"]
    }
}
