//! What the caches keep of requests and Bentos.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_reconcile::{Key, Meta, View, Wire, journal};
use slipway_resources::bento::{self, BentoRequestStatus, BuildRecord};
use slipway_resources::lifecycle::{EventName, Phase, Transition};

pub const AVAILABLE: &str = "BentoAvailable";
/// On a generated Bento: a digest of the spec that it was given. Going by this and not by the spec
/// itself, the builder does not fight a webhook that rewrites the image's name.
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
    /// The status as it was before another client erased our block of it.
    pub status_before_erasure: Option<BentoRequestStatus>,
}

#[derive(Clone, Debug, Default)]
pub struct BentoView {
    pub meta: Meta,
    pub spec: Value,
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

    /// The status as we last wrote it, if we have.
    pub fn last_status(&self) -> &BentoRequestStatus {
        self.status_before_erasure
            .as_ref()
            .filter(|_| record_in(&self.status).is_none())
            .unwrap_or(&self.status)
    }

    /// The request with a record made of another builder's conditions, the same whenever it is made.
    pub fn with_observed_record(&self, why: &str) -> Self {
        let mut record = BuildRecord::default();
        (record.reason, record.message) = ("Observed".to_owned(), why.to_owned());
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
            (record.phase, record.started_at) = (Phase::Running, Some(self.created));
            if let Some((event, phase)) = outcome {
                let message = available.message.clone();
                journal::append(
                    &mut record.transitions,
                    Transition { event, phase, message, time: ended, ..running },
                );
                (record.phase, record.finished_at) = (phase, Some(ended));
            }
        }
        Self {
            status: BentoRequestStatus { slipway: Some(record), ..self.status.clone() },
            ..self.clone()
        }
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

/// A client whose types lack our fields may leave an empty block.
fn record_in(status: &BentoRequestStatus) -> Option<&BuildRecord> {
    status.slipway.as_ref().filter(|record| !record.transitions.is_empty())
}

impl View for RequestView {
    type Spec = Value;
    type Status = BentoRequestStatus;

    fn read(wire: Wire<Value, BentoRequestStatus>) -> Option<(Key, Self)> {
        let meta = wire.meta();
        let key = wire.key(&meta.name);
        let created = wire.created();
        let mut annotations = wire.metadata.annotations.unwrap_or_default();
        // It repeats the whole manifest, signed URLs and all.
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        let view = Self {
            meta,
            generation: wire.metadata.generation.unwrap_or_default(),
            created,
            labels: wire.metadata.labels.unwrap_or_default(),
            annotations: json!(annotations),
            spec: wire.spec,
            status: wire.status,
            status_before_erasure: None,
        };
        Some((key, view))
    }

    fn inherit(&mut self, previous: &Self) {
        if record_in(&self.status).is_none() && previous.record().is_some() {
            self.status_before_erasure = Some(previous.last_status().clone());
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.meta
    }
}

impl View for BentoView {
    type Spec = Value;
    type Status = Value;

    fn read(wire: Wire<Value, Value>) -> Option<(Key, Self)> {
        let (meta, spec_digest) =
            (wire.meta(), wire.annotation(SPEC_DIGEST).unwrap_or_default().to_owned());
        let (key, is_ready) = (wire.key(&meta.name), wire.status["ready"] == true);
        Some((key, Self { meta, spec: wire.spec, spec_digest, is_ready }))
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.meta
    }
}
