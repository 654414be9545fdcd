//! The parts of BentoRequests and Bentos that the caches keep.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_reconcile::{Key, Meta, RawObject, View, Work, journal};
use slipway_resources::bento::{self, BentoRequestStatus, BuildReason, BuildRecord};
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::status::SET_ASIDE;

pub const AVAILABLE: &str = "BentoAvailable";
/// An annotation on a generated Bento, with a digest of the spec that the builder wrote. The
/// builder compares this digest instead of the spec, so that it does not fight a webhook that
/// rewrites the image's name.
pub const SPEC_DIGEST: &str = "slipway.dev/spec-digest";

#[derive(Clone, Debug, Default)]
pub struct RequestView {
    pub meta: Meta,
    pub generation: i64,
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    pub annotations: Value,
    pub spec: Value,
    pub status: BentoRequestStatus,
    /// The previous status, if another client has erased `status.slipway`.
    pub status_before_erasure: Option<BentoRequestStatus>,
}

#[derive(Clone, Debug, Default)]
pub struct BentoView {
    pub meta: Meta,
    pub spec: Value,
    /// The value of [`SPEC_DIGEST`]. Empty if Slipway did not write the Bento.
    pub spec_digest: String,
    pub is_ready: bool,
}

impl RequestView {
    pub fn revision(&self) -> String {
        bento::revision(self.generation, &self.annotations)
    }

    pub fn record(&self) -> Option<&BuildRecord> {
        record_in(self.last_status())
    }

    /// The current status, or the previous one if `status.slipway` has been erased.
    pub fn last_status(&self) -> &BentoRequestStatus {
        let is_erased = record_in(&self.status).is_none();
        self.status_before_erasure.as_ref().filter(|_| is_erased).unwrap_or(&self.status)
    }

    /// For observe-only mode: the request with a record derived from another builder's conditions.
    /// The same conditions always give the same record.
    pub fn with_observed_record(&self, message: &str) -> Self {
        let mut record = BuildRecord::default();
        record.reason = BuildReason::Observed.to_string();
        record.message = message.to_owned();
        record.transitions = vec![journal::created(self.created)];
        if let Some(available) = self.status.conditions.iter().find(|it| it.type_ == AVAILABLE) {
            let outcome = match &*available.status {
                "True" => Some((EventName::Succeeded, Phase::Succeeded)),
                "False" => Some((EventName::Failed, Phase::Failed)),
                _ => None,
            };
            let ended = available.last_transition_time.0;
            let running = Transition {
                event: EventName::Running,
                phase: Phase::Running,
                reason: record.reason.clone(),
                ..journal::created(self.created)
            };
            journal::append(&mut record.transitions, running.clone());
            record.phase = Phase::Running;
            record.started_at = Some(self.created);
            if let Some((event, phase)) = outcome {
                let message = available.message.clone();
                let end = Transition { event, phase, message, time: ended, ..running };
                journal::append(&mut record.transitions, end);
                record.phase = phase;
                record.finished_at = Some(ended);
            }
        }
        let mut observed = self.clone();
        observed.status.slipway = Some(record);
        observed
    }

    /// The transitions in `next` that this request's record lacks, other than its creation.
    pub fn new_transitions<'a>(
        &self,
        next: &'a BuildRecord,
    ) -> impl Iterator<Item = &'a Transition> + use<'a> {
        let last = self.record().and_then(|it| it.transitions.last()).map_or(1, |it| it.number);
        next.transitions.iter().filter(move |step| step.number > last)
    }

    pub fn manifest(&self) -> Value {
        json!({
            "apiVersion": bento::API_VERSION,
            "kind": "BentoRequest",
            "metadata": {"name": self.meta.name, "labels": self.labels, "annotations": self.annotations},
            "spec": self.spec,
        })
    }
}

/// Ignores the empty block that a client without our fields may leave.
fn record_in(status: &BentoRequestStatus) -> Option<&BuildRecord> {
    status.slipway.as_ref().filter(|record| !record.transitions.is_empty())
}

impl Work for RequestView {
    fn generation(&self) -> i64 {
        self.generation
    }

    fn status(&self) -> &BentoRequestStatus {
        &self.status
    }

    fn has_record(status: &BentoRequestStatus) -> bool {
        record_in(status).is_some()
    }

    fn is_set_aside(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.type_ == SET_ASIDE)
    }
}

impl View for RequestView {
    type Spec = Value;
    type Status = BentoRequestStatus;

    fn read(raw: RawObject<Value, BentoRequestStatus>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        let key = raw.key(&meta.name);
        let created = raw.created();
        let mut annotations = raw.metadata.annotations.unwrap_or_default();
        // This annotation repeats the whole manifest, including signed URLs.
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        let view = Self {
            meta,
            generation: raw.metadata.generation.unwrap_or_default(),
            created,
            labels: raw.metadata.labels.unwrap_or_default(),
            annotations: json!(annotations),
            spec: raw.spec,
            status: raw.status,
            status_before_erasure: None,
        };
        Some((key, view))
    }

    fn inherit(&mut self, previous: &Self) {
        if record_in(&self.status).is_none() && previous.record().is_some() {
            self.status_before_erasure = Some(previous.last_status().clone());
        }
    }

    slipway_reconcile::meta_field!();
}

impl View for BentoView {
    type Spec = Value;
    type Status = Value;

    fn read(raw: RawObject<Value, Value>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        let key = raw.key(&meta.name);
        let spec_digest = raw.annotation(SPEC_DIGEST).unwrap_or_default().to_owned();
        let is_ready = raw.status["ready"] == true;
        Some((key, Self { meta, spec: raw.spec, spec_digest, is_ready }))
    }

    slipway_reconcile::meta_field!();
}
