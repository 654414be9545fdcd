//! The registry of the kinds of work that Slipway runs or queues. Nothing here does I/O.
//!
//! The server, the webhook, admission, the status service and the CLI know a kind only through its
//! [`Descriptor`], and the dashboard asks the server. To add a kind, add a variant to [`Kind`] and
//! implement `Descriptor` for it. The compiler reports what is missing in
//! Rust, and `tests/tests/install/kinds.rs` reports what is missing in the Helm chart.

mod bento;
mod descriptor;
mod details;
pub mod external;
mod ray;
mod ray_job;
mod rerun;
pub mod run;
mod supporting;
mod training;
mod workload;

use std::collections::HashSet;
use std::fmt;
use std::ops::Deref;

use jiff::Timestamp;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::Value;
use slipway_frameworks::Options;
use slipway_messages::rest::Job;
use slipway_resources::kinds::{JOB_KINDS, JobKind};
use slipway_resources::problem::{Path, Problems};
use slipway_resources::training::mpi;
use strum::IntoEnumIterator;

pub use self::descriptor::{Descriptor, Properties, ReplicaId, Service};
pub use self::details::JobDetails;
use self::supporting::SUPPORTING_KINDS;

/// A kind of work. It dereferences to its [`Descriptor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumIter)]
pub enum Kind {
    /// [`Kind::all`] takes these from `JOB_KINDS`.
    #[strum(disabled)]
    Training(&'static JobKind),
    BentoRequest,
    RayService,
    RayCluster,
    RayJob,
    /// Stands for all [`external`] work.
    Workload,
}

impl Deref for Kind {
    type Target = dyn Descriptor;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Training(kind) => kind,
            Self::BentoRequest => &bento::BentoRequestKind,
            Self::RayService => &ray::RayServiceKind,
            Self::RayCluster => &ray::RayClusterKind,
            Self::RayJob => &ray_job::RayJobKind,
            Self::Workload => &workload::WorkloadKind,
        }
    }
}

impl Kind {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        JOB_KINDS.iter().map(Self::Training).chain(Self::iter())
    }

    pub fn find(api_version: &str, kind: &str) -> Option<Self> {
        Self::all().find(|known| known.api_version() == api_version && known.name() == kind)
    }

    /// The kind that an object with this `spec` runs as, where versions share a CRD.
    #[must_use]
    pub fn as_created(self, spec: &Value) -> Self {
        match self {
            Self::Training(kind) => Self::Training(kind.as_created(spec)),
            _ => self,
        }
    }

    /// The kind whose objects hold the state of work that is reported with this identity.
    pub fn of_work(api_version: &str, kind: &str) -> Self {
        Self::find(api_version, kind).unwrap_or(Self::Workload)
    }

    pub fn of(job: &Job) -> Self {
        Self::of_work(&job.api_version, &job.kind)
    }

    /// The kinds that Slipway runs, and that users submit.
    pub fn own() -> impl Iterator<Item = Self> + Clone {
        Self::all().filter(|kind| *kind != Self::Workload)
    }

    /// The `kind` field of a manifest, such as `PyTorchJob`.
    pub fn name(self) -> &'static str {
        self.properties().kind
    }

    pub fn api_version(self) -> &'static str {
        self.properties().api_version
    }

    pub fn group(self) -> &'static str {
        group_of(self.api_version())
    }

    pub fn resource(self) -> ApiResource {
        let version = self.api_version().rsplit('/').next().unwrap_or_default();
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group(), version, self.name()))
    }

    /// Such as `pytorchjobs.kubeflow.org`.
    pub fn crd_name(self) -> String {
        format!("{}.{}", self.resource().plural, self.group())
    }

    pub fn can_suspend(self) -> bool {
        self.suspend_patch(true).is_some()
    }

    /// What an object's metadata and status say about it.
    pub fn details(self, object: &DynamicObject, now: Timestamp) -> JobDetails {
        let mut details = JobDetails::from_metadata(self.properties(), object);
        self.read_status(object, &mut details);
        details.show_set_aside_condition(object);
        details.job.run_seconds = details.run_seconds(now);
        details
    }

    /// The manifest of a new object that runs `past`, a manifest from history, again. It has no
    /// name and no owner, and is not suspended. It fails if history has redacted a credential in
    /// `past`.
    pub fn rerun_manifest(self, past: &Value, uid: &str) -> Result<Value, String> {
        rerun::manifest(&*self, past, uid)
    }
}

/// As kubectl prints it: `pytorchjob.kubeflow.org`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.name().to_ascii_lowercase(), self.group())
    }
}

/// Empty for the core group.
fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// Such as `PyTorchJob.kubeflow.org` or `Pod`, which the commands take as a kind.
pub fn qualified_kind(job: &Job) -> String {
    match group_of(&job.api_version) {
        "" => job.kind.clone(),
        group => format!("{}.{group}", job.kind),
    }
}

/// Every CRD that Slipway installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let supporting = SUPPORTING_KINDS.iter().map(|kind| (kind.crd)());
    let mut names = HashSet::new();
    let work = Kind::all().filter(|kind| names.insert(kind.crd_name()));
    work.map(|kind| kind.crd()).chain(supporting).collect()
}

/// Validates an object that is created, or updated from `old`. `None` means that its kind is not
/// one of [`crds`].
pub fn validate(object: &Value, old: Option<&Value>, options: &Options) -> Option<Problems> {
    let api_version = object["apiVersion"].as_str()?;
    let name = object["kind"].as_str()?;
    if let Some(written) = Kind::find(api_version, name) {
        let kind = written.as_created(&object["spec"]);
        let mut problems = kind.validate(object, old, options);
        if kind != written && old.is_none() {
            let message = format!(
                "the job runs as {}, since its launcher's template has the annotation {}",
                kind.api_version(),
                mpi::VERSION_ANNOTATION
            );
            problems.warn(Path::of(["apiVersion"]), message);
        }
        return Some(problems);
    }
    let kind =
        SUPPORTING_KINDS.iter().find(|it| it.api_version == api_version && it.kind == name)?;
    Some((kind.validate)(object))
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use serde_json::json;
    use slipway_resources::lifecycle::Phase;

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
    fn each_kind_has_the_names_of_its_crd() {
        for kind in Kind::all() {
            let crd = kind.crd();
            assert_eq!(crd.name_any(), kind.crd_name());
            let served =
                crd.spec.versions.iter().map(|it| format!("{}/{}", crd.spec.group, it.name));
            let mut kinds =
                served.map(|api_version| Kind::find(&api_version, &crd.spec.names.kind));
            assert!(kinds.any(|found| found == Some(kind)), "{kind}");
        }
    }

    #[test]
    fn conditions_give_the_phase_of_a_job_that_another_controller_ran() {
        let conditions = json!([
            {"type": "Failed", "status": "True", "message": "out of retries"},
            {"type": "Running", "status": "False"},
        ]);
        let object = json!({"metadata": {"name": "a"}, "status": {"conditions": conditions}});
        let kind = Kind::Training(&JOB_KINDS[0]);
        let job = kind.details(&serde_json::from_value(object).unwrap(), Timestamp::now()).job;
        assert_eq!((job.phase, &*job.message), (Phase::Failed, "out of retries"));
    }

    #[test]
    fn an_edited_ray_object_is_pending_until_its_reconciler_has_seen_the_edit() {
        let now = Timestamp::now();
        let step = json!({"number": 1, "event": "running", "phase": "Running", "time": now});
        let record = json!({"phase": "Running", "transitions": [step]});
        let status = json!({"observedGeneration": 1, "slipway": record});
        for (kind, noun) in [("RayService", "Ray service"), ("RayCluster", "Ray cluster")] {
            let job_at = |generation: i64| {
                let object = json!({"metadata": {"generation": generation}, "status": status});
                let kind = Kind::find("ray.io/v1", kind).unwrap();
                kind.details(&serde_json::from_value(object).unwrap(), now).job
            };
            assert_eq!(job_at(1).phase, Phase::Running);
            assert_eq!(job_at(2).phase, Phase::Pending);
            assert!(job_at(2).message.contains(noun), "{}", job_at(2).message);
        }
    }
}
