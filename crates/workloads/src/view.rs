//! A Workload as its reconciler reads it.

use jiff::Timestamp;
use kube::core::ApiResource;
use slipway_messages::internal::{Identity, Report};
use slipway_messages::rest::PodCounts;
use slipway_reconcile::{Key, Meta, RawObject, View, Work};
use slipway_resources::workload::{
    OWNER_UID_LABEL, PodTally, Subject, WorkloadSpec, WorkloadStatus,
};

use crate::Labels;

#[derive(Clone, Debug, Default)]
pub(crate) struct WorkloadView {
    pub meta: Meta,
    pub subject: Subject,
    /// The subject's.
    pub labels: Labels,
    pub created_at: Timestamp,
    pub status: WorkloadStatus,
}

impl View for WorkloadView {
    type Spec = WorkloadSpec;
    type Status = WorkloadStatus;

    fn read(raw: RawObject<WorkloadSpec, WorkloadStatus>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        let (key, created_at) = (raw.key(&meta.name), raw.created());
        let mut labels = raw.metadata.labels.unwrap_or_default();
        labels.remove(OWNER_UID_LABEL);
        let subject = raw.spec.subject(&meta.uid);
        Some((key, Self { meta, subject, labels, created_at, status: raw.status }))
    }

    slipway_reconcile::meta_field!();
}

impl Work for WorkloadView {
    const HAS_STATUS_SUBRESOURCE: bool = false;

    fn subject(&self) -> Option<&Subject> {
        Some(&self.subject)
    }

    fn name_in(about: &Identity, _: &ApiResource) -> Option<String> {
        let Identity { api_version, kind, name, uid, .. } = about.clone();
        Some(Subject { api_version, kind, name, uid }.workload_name())
    }

    /// Its spec never changes, though its generation rises with each status.
    fn generation(&self) -> i64 {
        1
    }

    fn status(&self) -> &WorkloadStatus {
        &self.status
    }

    fn has_record(status: &WorkloadStatus) -> bool {
        status.slipway.is_some()
    }

    fn is_set_aside(&self) -> bool {
        false
    }
}

impl WorkloadView {
    pub fn report(&self) -> Option<Report> {
        let record = self.status.slipway.as_ref()?;
        let PodTally { desired, active, succeeded, failed } = record.pods;
        let amounts = record.resources.iter().map(|(name, it)| (name.clone(), it.to_string()));
        Some(Report {
            phase: record.phase,
            reason: record.reason.clone(),
            message: record.message.clone(),
            labels: self.labels.clone(),
            queue: record.claim.as_ref().and_then(|claim| claim.queue()).map(str::to_owned),
            claim: record.claim.clone(),
            deleting: self.meta.deleting,
            resources: amounts.collect(),
            pods: PodCounts { desired, active, succeeded, failed },
            created_at: record.transitions.first().map_or(self.created_at, |first| first.time),
            started_at: record.started_at,
            finished_at: record.finished_at,
            transitions: record.transitions.clone(),
            ..Report::default()
        })
    }
}
