//! Yatai's BentoRequest, which asks for an image to be built.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use slipway_frameworks::Options;
use slipway_messages::rest::KindCategory;
use slipway_resources::bento::{self, BentoRequestStatus};
use slipway_resources::changes::REDACTED;
use slipway_resources::problem::Problems;
use slipway_resources::schema::OpenApiSchema;

use crate::descriptor::{Descriptor, Properties, ReplicaId, Service};
use crate::details::{JobDetails, parse_status};

pub(crate) struct BentoRequestKind;

impl Descriptor for BentoRequestKind {
    fn properties(&self) -> Properties {
        Properties {
            api_version: bento::API_VERSION,
            kind: "BentoRequest",
            schema_prefix: "",
            service: Service::Builder,
            category: KindCategory::Build,
            ends_once: false,
            runs_until_deleted: false,
            can_queue: true,
            finalizer: None,
            state_annotations: &[],
        }
    }

    fn crd(&self) -> CustomResourceDefinition {
        bento::request_crd()
    }

    fn spec_schema(&self) -> OpenApiSchema {
        OpenApiSchema::of::<bento::BentoRequestSpec>()
    }

    fn validate(&self, object: &Value, _: Option<&Value>, _: &Options) -> Problems {
        bento::check_request(object).1
    }

    fn read_status(&self, object: &DynamicObject, details: &mut JobDetails) {
        let status: BentoRequestStatus = parse_status(object);
        let Some(record) = status.slipway else { return };
        let generation = object.metadata.generation.unwrap_or_default();
        // After an edit, the record describes the previous run, whose outcome must not end a wait.
        if record.revision == bento::revision(generation, &json!(object.annotations())) {
            details.set_phase(record.phase, &record.reason, &record.message);
            let job = &mut details.job;
            job.started_at = record.started_at;
            job.finished_at = record.finished_at;
            job.retries = record.retries;
            job.queue = record.claim.as_ref().and_then(|claim| claim.queue()).map(str::to_owned);
            [job.pods.active, job.pods.succeeded, job.pods.failed] =
                bento::pod_counts(&status.image_builder_pod_status);
        }
        details.timeline = record.transitions;
        details.warnings = record.warnings;
    }

    fn suspend_patch(&self, _: bool) -> Option<Value> {
        None
    }

    fn redacted_field(&self, manifest: &Value) -> Option<String> {
        let is_redacted = |holder: &Value| {
            holder["downloadUrl"].as_str().is_some_and(|url| url.ends_with(&format!("?{REDACTED}")))
        };
        let spec = &manifest["spec"];
        match spec["models"].as_array().into_iter().flatten().position(is_redacted) {
            Some(index) => Some(format!("spec.models.{index}.downloadUrl")),
            None => is_redacted(spec).then(|| "spec.downloadUrl".to_owned()),
        }
    }

    fn pod_selector(&self, name: &str) -> String {
        format!("{}={}", bento::label::REQUEST, bento::label_value(name))
    }

    fn replica(&self, _: &Pod) -> Option<ReplicaId> {
        Some(ReplicaId { role: "builder".to_owned(), index: 0 })
    }
}
