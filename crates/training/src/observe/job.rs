//! A view of a training job of any kind.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use slipway_frameworks::{CRON_NAME_LABEL, Job, trainer};
use slipway_reconcile::{Key, Meta, RawObject, Suspension, View, Work};
use slipway_resources::changes::RERUN_OF;
use slipway_resources::claim::Grant;
use slipway_resources::kinds::{Group, JobKind};
use slipway_resources::status::{JobRecord, JobStatus, SET_ASIDE};

#[derive(Clone, Debug)]
pub struct JobView {
    pub meta: Meta,
    pub generation: i64,
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    suspension: Option<Box<Suspension>>,
    /// Metadata and spec as JSON text, which takes a tenth of the memory that a tree would.
    manifest: Arc<str>,
    pub status: Arc<JobStatus>,
    /// The last status that had our record in it, if another client has since erased that.
    pub remembered: Option<Arc<JobStatus>>,
}

impl JobView {
    pub fn manifest(&self, kind: &JobKind) -> Value {
        let mut manifest: Value = serde_json::from_str(&self.manifest).unwrap_or_default();
        manifest["apiVersion"] = kind.api_version().into();
        manifest["kind"] = kind.kind().into();
        if let Some(runtime) = self.record().and_then(|record| record.runtime.as_ref()) {
            trainer::attach_runtime(&mut manifest, runtime);
        }
        manifest
    }

    pub fn record(&self) -> Option<&JobRecord> {
        self.status.slipway.as_ref().or_else(|| self.remembered.as_ref()?.slipway.as_ref())
    }

    /// Its status could not be read, as when a later release has written it.
    pub fn has_unknown_status(&self) -> bool {
        self.meta.unreadable.is_some() && self.status.slipway.is_none()
    }

    pub fn grant(&self) -> Option<&Grant> {
        self.record()?.claim.as_ref()?.grant.as_ref()
    }

    /// Whether the job's schedule started it: through Slipway, or through KubeDL's Cron of that
    /// name, which may have been deleted since.
    pub fn is_run_of(&self, job: &Job) -> bool {
        let is_from_cron = self.meta.owner.as_ref().is_none_or(|owner| owner.kind == "Cron")
            && self.labels.get(CRON_NAME_LABEL) == Some(&job.name)
            // A user's rerun of a run has its labels.
            && !self.labels.contains_key(RERUN_OF);
        self.meta.is_owned_by(&job.uid) || is_from_cron
    }

    pub fn is_finished(&self) -> bool {
        self.record().is_some_and(|record| record.phase.is_finished())
    }
}

impl Work for JobView {
    fn generation(&self) -> i64 {
        self.generation
    }

    fn status(&self) -> &JobStatus {
        &self.status
    }

    fn has_record(status: &JobStatus) -> bool {
        status.slipway.is_some()
    }

    fn is_set_aside(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.type_ == SET_ASIDE)
    }

    fn suspension(&self) -> Option<(Suspension, bool)> {
        Some((*self.suspension.clone()?, self.record().is_some()))
    }
}

impl View for JobView {
    // Untyped, so that validation can report every error in it.
    type Spec = Value;
    type Status = JobStatus;

    fn read(mut raw: RawObject<Value, JobStatus>) -> Option<(Key, Self)> {
        // Each version of MPIJob is served the other's jobs too.
        let text = |field| raw.rest.get(field).and_then(Value::as_str).unwrap_or_default();
        let served_as = JobKind::find(text("apiVersion"), text("kind"));
        // One with no role has no mark either, and needs only one of them to refuse it.
        let has_no_role = raw.spec["mpiReplicaSpecs"].as_object().is_some_and(Map::is_empty);
        let is_the_others = |kind: &'static JobKind| {
            kind.as_created(&raw.spec) != kind || (has_no_role && kind.group == Group::MpiOperator)
        };
        if served_as.is_some_and(is_the_others) {
            return None;
        }
        let meta = raw.meta();
        if let Some(annotations) = &mut raw.metadata.annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
        let key = raw.key(&meta.name);
        let labels = raw.metadata.labels.clone().unwrap_or_default();
        let none = BTreeMap::new();
        let annotations = raw.metadata.annotations.as_ref().unwrap_or(&none);
        let view = Self {
            meta,
            generation: raw.metadata.generation.unwrap_or(1),
            created: raw.created(),
            suspension: Suspension::read(&labels, annotations, &raw.spec).map(Box::new),
            labels,
            manifest: json!({"metadata": raw.metadata, "spec": raw.spec}).to_string().into(),
            status: Arc::new(raw.status),
            remembered: None,
        };
        Some((key, view))
    }

    fn inherit(&mut self, previous: &Self) {
        if self.status.slipway.is_none() {
            let had_record = previous.status.slipway.is_some().then(|| previous.status.clone());
            self.remembered = had_record.or_else(|| previous.remembered.clone());
        }
    }

    slipway_reconcile::meta_field!();
}
