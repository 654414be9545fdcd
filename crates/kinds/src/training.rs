//! The training kinds, which share one descriptor.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use slipway_frameworks::{Options, trainer};
use slipway_messages::rest::KindCategory;
use slipway_resources::changes::REDACTED;
use slipway_resources::kinds::{Group, JobKind, annotation};
use slipway_resources::lifecycle::Phase;
use slipway_resources::problem::Problems;
use slipway_resources::schema::OpenApiSchema;
use slipway_resources::status::JobStatus;

use crate::descriptor::{Descriptor, Properties, ReplicaId, Service};
use crate::details::{JobDetails, parse_status};

pub(crate) const GIT_SYNC: &str = "kubedl.io/git-sync-config";

impl Descriptor for &'static JobKind {
    fn properties(&self) -> Properties {
        Properties {
            api_version: self.api_version(),
            kind: self.kind(),
            schema_prefix: match self.group {
                Group::Kubeflow => "Kubeflow",
                Group::KubeDl => "KubeDL",
                Group::MpiOperator => "V2beta1",
                Group::Trainer => "",
            },
            service: Service::Training,
            category: KindCategory::Job,
            ends_once: true,
            runs_until_deleted: false,
            can_queue: true,
            finalizer: None,
            state_annotations: &[],
        }
    }

    fn crd(&self) -> CustomResourceDefinition {
        slipway_resources::job_crd(self)
    }

    fn spec_schema(&self) -> OpenApiSchema {
        slipway_resources::training::openapi_schema(self)
    }

    fn validate(&self, object: &Value, old: Option<&Value>, options: &Options) -> Problems {
        let mut problems = slipway_frameworks::check_with(self, object, options).problems;
        if let Some(old) = old {
            problems.merge(slipway_frameworks::check_update(self, old, object));
        }
        problems
    }

    fn read_status(&self, object: &DynamicObject, details: &mut JobDetails) {
        let status: JobStatus = parse_status(object);
        let job = &mut details.job;
        job.started_at = status.start_time.map(|time| time.0);
        job.finished_at = status.completion_time.map(|time| time.0);
        for role in status.replica_statuses.values() {
            job.pods.active = job.pods.active.saturating_add_signed(role.active);
            job.pods.succeeded = job.pods.succeeded.saturating_add_signed(role.succeeded);
            job.pods.failed = job.pods.failed.saturating_add_signed(role.failed);
        }
        if let Some(record) = status.slipway {
            job.retries = record.retries;
            job.queue = record.claim.as_ref().and_then(|claim| claim.queue()).map(str::to_owned);
            details.set_phase(record.phase, &record.reason, &record.message);
            details.timeline = record.transitions;
            details.attempts = record.attempts;
            details.warnings = record.warnings;
        } else if let Some(last) = status.conditions.iter().rfind(|it| it.status == "True") {
            // Another operator runs the job, or ran it before Slipway was installed.
            let phase =
                if last.type_ == "Complete" { Ok(Phase::Succeeded) } else { last.type_.parse() };
            let phase = phase.unwrap_or(Phase::Pending);
            details.set_phase(phase, &last.reason, &last.message);
        } else if status.jobs_status.iter().any(|job| job.ready > 0) {
            // No condition says that a TrainJob runs.
            job.phase = Phase::Running;
        }
    }

    fn suspend_patch(&self, suspend: bool) -> Option<Value> {
        let metadata = |value: Option<&str>| json!({"annotations": {annotation::SUSPEND: value}});
        Some(match self.group {
            Group::KubeDl => json!({"metadata": metadata(suspend.then_some("true"))}),
            // The annotation suspends a job of any group, so a resume must remove it too.
            Group::Trainer => json!({"metadata": metadata(None), "spec": {"suspend": suspend}}),
            Group::Kubeflow | Group::MpiOperator => {
                json!({"metadata": metadata(None), "spec": {"runPolicy": {"suspend": suspend}}})
            }
        })
    }

    fn redacted_field(&self, manifest: &Value) -> Option<String> {
        if self.group == Group::Trainer {
            return trainer::redacted_field(manifest);
        }
        let config = manifest["metadata"]["annotations"][GIT_SYNC].as_str()?;
        is_git_password_redacted(config).then(|| GIT_SYNC.to_owned())
    }

    fn pod_selector(&self, name: &str) -> String {
        let labels = self.labels();
        if self.group == Group::Trainer {
            // JobSet's pods have only this one.
            return format!("{}={name}", labels.job_name);
        }
        format!("{}={},{}={name}", labels.operator, self.operator_name(), labels.job_name)
    }

    fn replica(&self, pod: &Pod) -> Option<ReplicaId> {
        let role = pod.labels().get(self.labels().replica_type)?;
        // The MPI Operator's pods have only the Training Operator's label.
        let keys = [self.labels().replica_index, Group::Kubeflow.labels().replica_index];
        let index = keys.into_iter().find(|key| pod.labels().contains_key(*key));
        Some(ReplicaId::new(role.clone(), pod, index.unwrap_or_default()))
    }

    /// Upstream runs some of these kinds' pods through batch Jobs, which are named after the job.
    fn owns_pod(&self, name: &str, uid: &str, pod: &Pod) -> bool {
        let has_jobs = matches!(self.group, Group::MpiOperator | Group::Trainer);
        pod.owner_references().iter().any(|owner| {
            owner.uid == uid || (has_jobs && owner.kind == "Job" && owner.name.starts_with(name))
        })
    }

    fn quota_pod_selector(&self, name: &str) -> String {
        self.replica_selector(name)
    }

    fn is_standalone(&self, object: &DynamicObject) -> bool {
        self.as_created(&object.data["spec"]) == *self
    }

    fn role_in_manifest(&self, manifest: &Value, role: &str) -> Option<String> {
        let roles = manifest["spec"][self.replica_field()]
            .as_object()
            .filter(|_| self.group != Group::Trainer)?;
        roles.keys().find(|name| name.eq_ignore_ascii_case(role)).cloned()
    }
}

fn is_git_password_redacted(annotation: &str) -> bool {
    let Ok(Value::Object(config)) = serde_json::from_str(annotation) else {
        return annotation == REDACTED;
    };
    let is_password = |variable: &Value| {
        variable["name"].as_str().is_some_and(|name| name.ends_with("PASSWORD"))
            && variable["value"] == REDACTED
    };
    config.iter().any(|(key, value)| match (key.to_ascii_lowercase().as_str(), value) {
        ("password", value) => value == REDACTED,
        ("source", Value::String(url)) => url.contains(&format!("://{REDACTED}@")),
        ("envs", Value::Array(variables)) => variables.iter().any(is_password),
        _ => false,
    })
}
