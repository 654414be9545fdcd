//! Slipway's Workload, which stands for work that Slipway queues but does not run.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;
use slipway_frameworks::Options;
use slipway_messages::rest::{KindCategory, PodCounts};
use slipway_resources::problem::Problems;
use slipway_resources::schema::OpenApiSchema;
use slipway_resources::workload::{self, PodTally, WorkloadSpec, WorkloadStatus};

use crate::descriptor::{Descriptor, Properties, ReplicaId, Service};
use crate::details::{JobDetails, parse_status};

pub(crate) struct WorkloadKind;

impl Descriptor for WorkloadKind {
    fn properties(&self) -> Properties {
        Properties {
            api_version: workload::API_VERSION,
            kind: workload::KIND,
            schema_prefix: "",
            service: Service::Admission,
            category: KindCategory::Job,
            ends_once: false,
            runs_until_deleted: false,
            can_queue: true,
            finalizer: None,
            state_annotations: &[],
        }
    }

    fn crd(&self) -> CustomResourceDefinition {
        workload::crd()
    }

    fn spec_schema(&self) -> OpenApiSchema {
        OpenApiSchema::of::<WorkloadSpec>()
    }

    /// Only Slipway writes Workloads.
    fn validate(&self, _: &Value, _: Option<&Value>, _: &Options) -> Problems {
        Problems::default()
    }

    /// It also replaces the Workload's identity with its top owner's.
    fn read_status(&self, object: &DynamicObject, details: &mut JobDetails) {
        let job = &mut details.job;
        let spec = WorkloadSpec::deserialize(&object.data["spec"]).unwrap_or_default();
        let owner = spec.subject(&job.uid);
        (job.api_version, job.kind) = (owner.api_version, owner.kind);
        (job.name, job.uid) = (owner.name, owner.uid);
        job.labels.remove(workload::OWNER_UID_LABEL);

        let Some(record) = parse_status::<WorkloadStatus>(object).slipway else { return };
        let PodTally { desired, active, succeeded, failed } = record.pods;
        job.pods = PodCounts { desired, active, succeeded, failed };
        job.resources =
            record.resources.iter().map(|(name, it)| (name.clone(), it.to_string())).collect();
        job.queue = record.claim.as_ref().and_then(|claim| claim.queue()).map(str::to_owned);
        job.started_at = record.started_at;
        job.finished_at = record.finished_at;
        details.set_phase(record.phase, &record.reason, &record.message);
        details.timeline = record.transitions;
        details.warnings = record.warnings;
    }

    fn suspend_patch(&self, _: bool) -> Option<Value> {
        None
    }

    fn redacted_field(&self, _: &Value) -> Option<String> {
        None
    }

    /// No label is on all of its pods. [`crate::external::pod_names`] finds them without a list.
    fn pod_selector(&self, _: &str) -> String {
        String::new()
    }

    fn replica(&self, _: &Pod) -> Option<ReplicaId> {
        None
    }

    /// By the top owner's UID. It misses the pods that have another owner in between.
    fn owns_pod(&self, _: &str, uid: &str, pod: &Pod) -> bool {
        pod.metadata.uid.as_deref() == Some(uid)
            || pod.owner_references().iter().any(|owner| owner.uid == uid)
    }
}
