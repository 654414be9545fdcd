//! The views of a RayJob and of its submitter pods.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use serde_json::Value;
use slipway_reconcile::{Key, Meta, RawObject, Suspension, View, Work};
use slipway_resources::claim::Claim;
use slipway_resources::ray::{RayJobRecord, RayJobStatus, Run};
use slipway_resources::status::SET_ASIDE;

use super::pod::PodSpec;
use super::{PodView, RayObject};

#[derive(Clone, Debug)]
pub struct JobView {
    pub object: RayObject,
    pub status: RayJobStatus,
    pub deleted_at: Option<Timestamp>,
    /// `status.slipway` as it was before another client erased it.
    erased_record: Option<RayJobRecord>,
}

/// Cached under its job's key.
#[derive(Clone, Debug)]
pub struct SubmitterView(pub PodView);

impl JobView {
    pub fn record(&self) -> Option<&RayJobRecord> {
        self.status.slipway.as_ref().or(self.erased_record.as_ref())
    }

    pub fn claim(&self) -> Option<&Claim> {
        self.record()?.claim.as_ref()
    }

    /// The attempt whose outcome is still open.
    pub fn live_run(&self) -> Option<&Run> {
        self.record()?.run.as_ref().filter(|run| !run.has_ended)
    }
}

impl View for JobView {
    type Spec = Value;
    type Status = RayJobStatus;

    fn read(raw: RawObject<Value, RayJobStatus>) -> Option<(Key, Self)> {
        let deleted_at = raw.metadata.deletion_timestamp.as_ref().map(|time| time.0);
        let (object, status) = RayObject::read(RayJobStatus::KIND, raw);
        Some((object.key.clone(), Self { object, status, deleted_at, erased_record: None }))
    }

    fn meta(&self) -> &Meta {
        &self.object.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.object.meta
    }

    fn inherit(&mut self, previous: &Self) {
        // If the other fields changed too, another operator has run the job meanwhile.
        let is_only_erased = self.status.job_id == previous.status.job_id
            && self.status.job_deployment_status == previous.status.job_deployment_status;
        if self.status.slipway.is_none() && (is_only_erased || self.status == Default::default()) {
            self.erased_record = previous.record().cloned();
        }
    }
}

impl Work for JobView {
    fn generation(&self) -> i64 {
        self.object.generation
    }

    fn status(&self) -> &RayJobStatus {
        &self.status
    }

    fn has_record(status: &RayJobStatus) -> bool {
        status.slipway.is_some()
    }

    fn is_set_aside(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.type_ == SET_ASIDE)
    }

    fn suspension(&self) -> Option<(Suspension, bool)> {
        let RayObject { labels, annotations, spec, .. } = &self.object;
        Some((Suspension::read(labels, annotations, spec)?, self.record().is_some()))
    }
}

impl View for SubmitterView {
    type Spec = PodSpec;
    type Status = PodStatus;

    fn read(raw: RawObject<PodSpec, PodStatus>) -> Option<(Key, Self)> {
        let (_, job) = super::owner_of(&raw).filter(|(kind, _)| *kind == RayJobStatus::KIND)?;
        Some((job, Self(PodView::new(&raw, Key::default()))))
    }

    fn meta(&self) -> &Meta {
        &self.0.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.0.meta
    }
}
