//! All that the commands know about particular kinds. A new kind is a variant here, and the
//! compiler then lists what it must answer.

use std::fmt;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use slipway_client::{JobStatus, Phase};
use slipway_frameworks::Options;
use slipway_resources::bento::{self, BentoRequestStatus};
use slipway_resources::changes;
use slipway_resources::kinds::{JOB_KINDS, JobKind};
use slipway_resources::problem::{Problems, suggestion};
use slipway_resources::ray::{self, RayServiceStatus};
use slipway_resources::status::SET_ASIDE;

use crate::view::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Training(&'static JobKind),
    Build,
    RayService,
}

impl Kind {
    pub fn all() -> impl Iterator<Item = Self> {
        JOB_KINDS.iter().map(Self::Training).chain([Self::Build, Self::RayService])
    }

    pub fn find(api_version: &str, kind: &str) -> Option<Self> {
        Self::all().find(|known| {
            let resource = known.resource();
            resource.api_version == api_version && resource.kind == kind
        })
    }

    pub fn resource(self) -> ApiResource {
        match self {
            Self::Training(kind) => kind.api_resource(),
            Self::Build => bento::request_resource(),
            Self::RayService => ray::service_resource(),
        }
    }

    pub fn check(self, object: &Value) -> Problems {
        match self {
            Self::Training(kind) => slipway_frameworks::check(kind, object).problems,
            Self::Build => bento::check_request(object).1,
            Self::RayService => ray::check_service(object),
        }
    }

    /// The objects that a valid manifest gets.
    pub fn render(self, object: &Value) -> Vec<Value> {
        match self {
            Self::Training(kind) => {
                let job = slipway_frameworks::check(kind, object).job;
                job.map(|job| job.render(&Options::default())).unwrap_or_default()
            }
            // Whether a build needs a pod depends on its archive.
            Self::Build => Vec::new(),
            Self::RayService => slipway_ray::objects_of_service(object),
        }
    }

    pub fn view(self, object: &DynamicObject) -> View {
        let mut view = match self {
            Self::Training(_) => training_view(View::new(self, object), status_of(object)),
            Self::Build => build_view(View::new(self, object), object),
            Self::RayService => service_view(View::new(self, object), object),
        };
        let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
        if let Some(condition) = conditions.find(|it| it["type"] == SET_ASIDE) {
            view.job.reason = SET_ASIDE.to_owned();
            view.job.message = condition["message"].as_str().unwrap_or_default().to_owned();
        }
        view.job.run_seconds = view.run_seconds(Timestamp::now());
        view
    }

    /// A service runs until it is deleted, and an edit changes it.
    pub fn is_service(self) -> bool {
        self == Self::RayService
    }

    /// A merge patch that suspends or resumes, for a kind that can be.
    pub fn suspension(self, suspend: bool) -> Option<Value> {
        let ApiResource { api_version, kind, .. } = self.resource();
        changes::suspension(&api_version, &kind, suspend)
    }

    /// Selects the pods of the job with this name, and maybe those of a namesake.
    pub fn pod_selector(self, name: &str) -> String {
        let kind = match self {
            Self::Training(kind) => kind,
            Self::Build => {
                return format!("{}={}", bento::label::REQUEST, bento::label_value(name));
            }
            Self::RayService => return format!("{},{}", ray::label::CLUSTER, ray::label::SERVE),
        };
        let labels = kind.labels();
        format!("{}={},{}={name}", labels.operator, kind.operator_name(), labels.job_name)
    }

    /// The role, in lower case, and the index of a pod that is a replica.
    pub fn replica(self, pod: &impl ResourceExt) -> Option<(String, u32)> {
        let kind = match self {
            Self::Training(kind) => kind,
            Self::Build => return Some(("builder".to_owned(), 0)),
            Self::RayService => return ray_node(pod),
        };
        let index = pod.labels().get(kind.labels().replica_index);
        let role = pod.labels().get(kind.labels().replica_type)?;
        Some((role.clone(), index.and_then(|index| index.parse().ok()).unwrap_or(0)))
    }

    /// How to ask the server for all kinds, or for those that [`Kind::matching`] gave.
    pub fn query(kinds: &[Self]) -> Option<String> {
        match kinds {
            [only] => Some(only.to_string()),
            [first, ..] if kinds.len() < Self::all().count() => Some(first.resource().kind),
            _ => None,
        }
    }

    /// The kinds that a user may mean by `pytorchjob`, `PyTorchJobs.kubeflow.org` or
    /// `pytorchjob.kubedl`.
    pub fn matching(typed: &str) -> Result<Vec<Self>, String> {
        let typed = typed.to_ascii_lowercase();
        let (name, group) = typed.split_once('.').unwrap_or((&typed, ""));
        let kinds = Self::all().filter(|kind| {
            let resource = kind.resource();
            let qualified = format!(".{}.{}.", resource.version, resource.group);
            (resource.kind.eq_ignore_ascii_case(name) || resource.plural == name)
                && (group.is_empty() || qualified.contains(&format!(".{group}.")))
        });
        let kinds: Vec<_> = kinds.collect();
        if !kinds.is_empty() {
            return Ok(kinds);
        }
        let names = |kind: Self| [kind.resource().kind.to_ascii_lowercase(), kind.to_string()];
        let known: Vec<_> = Self::all().flat_map(names).collect();
        let hint = suggestion(&typed, known.iter().map(String::as_str));
        Err(format!("{typed:?} is not a kind of job{hint}"))
    }
}

/// As kubectl names it: `pytorchjob.kubeflow.org`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resource = self.resource();
        write!(f, "{}.{}", resource.kind.to_ascii_lowercase(), resource.group)
    }
}

/// If our record cannot be read, the conditions still say where the job stands.
fn status_of<S: DeserializeOwned + Default>(object: &DynamicObject) -> S {
    let status = &object.data["status"];
    let conditions = |_| S::deserialize(json!({"conditions": status["conditions"]}));
    S::deserialize(status).or_else(conditions).unwrap_or_default()
}

fn training_view(mut view: View, status: JobStatus) -> View {
    let job = &mut view.job;
    job.started_at = status.start_time.map(|time| time.0);
    job.finished_at = status.completion_time.map(|time| time.0);
    for role in status.replica_statuses.values() {
        let add = |total: u32, count: i32| total.saturating_add_signed(count);
        job.pods.active = add(job.pods.active, role.active);
        job.pods.succeeded = add(job.pods.succeeded, role.succeeded);
        job.pods.failed = add(job.pods.failed, role.failed);
    }
    if let Some(record) = status.slipway {
        (job.phase, job.reason, job.message) = (record.phase, record.reason, record.message);
        job.retries = record.retries;
        job.queue = record.claim.as_ref().and_then(|claim| claim.queue()).map(str::to_owned);
        (view.timeline, view.attempts) = (record.transitions, record.attempts);
        view.warnings = record.warnings;
    } else if let Some(last) = status.conditions.into_iter().rfind(|it| it.status == "True") {
        // Another controller runs the job, or ran it before Slipway was installed.
        job.phase = last.type_.parse().unwrap_or(Phase::Pending);
        (job.reason, job.message) = (last.reason, last.message);
    }
    view
}

fn build_view(mut view: View, object: &DynamicObject) -> View {
    let status: BentoRequestStatus = status_of(object);
    let Some(record) = status.slipway else { return view };
    let generation = object.metadata.generation.unwrap_or_default();
    // After an edit, the last outcome is not the one to wait for.
    if record.revision == bento::revision(generation, &json!(object.annotations())) {
        let job = &mut view.job;
        (job.phase, job.reason, job.message) = (record.phase, record.reason, record.message);
        (job.started_at, job.finished_at) = (record.started_at, record.finished_at);
        job.retries = record.retries;
        [job.pods.active, job.pods.succeeded, job.pods.failed] =
            bento::pod_counts(&status.image_builder_pod_status);
    }
    (view.timeline, view.warnings) = (record.transitions, record.warnings);
    view
}

fn service_view(mut view: View, object: &DynamicObject) -> View {
    let status: RayServiceStatus = status_of(object);
    let job = &mut view.job;
    (job.pods.desired, job.pods.active) = status.pod_counts();
    if let Some(record) = status.slipway.clone() {
        (job.phase, job.reason, job.message) = (record.phase, record.reason, record.message);
        job.started_at = record.started_at;
        (view.timeline, view.warnings) = (record.transitions, record.warnings);
        // After an edit, how the service stood before is not what to wait for.
        if Some(status.observed_generation) < object.metadata.generation {
            (job.phase, job.reason) = (Phase::Pending, "Edited".into());
            job.message = "The Ray service has yet to see the latest edit.".into();
        }
    } else {
        let (phase, condition) = status.phase_by_conditions();
        job.phase = phase;
        (job.reason, job.message) =
            condition.map(|it| (it.reason.clone(), it.message.clone())).unwrap_or_default();
    }
    view
}

/// A worker's role is its group.
fn ray_node(pod: &impl ResourceExt) -> Option<(String, u32)> {
    let group = pod.labels().get(ray::label::GROUP)?;
    let role = if group == ray::label::HEAD_GROUP { "head".into() } else { group.to_lowercase() };
    let index = pod.labels().get(ray::label::REPLICA_INDEX).and_then(|index| index.parse().ok());
    Some((role, index.unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matching(typed: &str) -> Vec<String> {
        Kind::matching(typed).unwrap().iter().map(Kind::to_string).collect()
    }

    #[test]
    fn a_kind_may_be_named_with_or_without_its_group() {
        assert_eq!(matching("TFJobs"), ["tfjob.kubeflow.org", "tfjob.training.kubedl.io"]);
        assert_eq!(matching("tfjobs.v1.kubeflow.org"), ["tfjob.kubeflow.org"]);
        assert_eq!(matching("tfjob.kubedl"), ["tfjob.training.kubedl.io"]);
        assert!(Kind::matching("jaxjob.kubedl").is_err());
        assert!(Kind::matching("pytorchjb").unwrap_err().ends_with(r#"mean "pytorchjob"?"#));
    }

    #[test]
    fn conditions_give_the_phase_of_a_job_that_another_controller_ran() {
        let conditions = json!([
            {"type": "Failed", "status": "True", "message": "out of retries"},
            {"type": "Running", "status": "False"},
        ]);
        let object = json!({"metadata": {"name": "a"}, "status": {"conditions": conditions}});
        let kind = Kind::Training(&JOB_KINDS[0]);
        let job = kind.view(&serde_json::from_value(object).unwrap()).job;
        assert_eq!((job.phase, &*job.message), (Phase::Failed, "out of retries"));
    }
}
