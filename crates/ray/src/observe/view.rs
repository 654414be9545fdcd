//! The view of a RayService or a RayCluster, which differ only in their status.

use serde_json::Value;
use slipway_reconcile::{Key, Meta, RawObject, Suspension, View, Work};
use slipway_resources::claim::Claim;
use slipway_resources::ray::{
    self, RayClusterStatus, RayJobStatus, RayRecord, RayServiceStatus, RayStatus,
};
use slipway_resources::status::SET_ASIDE;

use super::{RayObject, own_annotation};

pub type ServiceView = RayView<RayServiceStatus>;
pub type ClusterView = RayView<RayClusterStatus>;

#[derive(Clone, Debug)]
pub struct RayView<Status> {
    pub object: RayObject,
    pub status: Status,
    /// The RayService that owns this cluster.
    pub service: Option<Key>,
    /// The RayJob that owns it.
    pub job: Option<Key>,
    /// `status.slipway` as it was before another client erased it.
    erased_record: Option<RayRecord>,
}

impl<S: RayStatus> RayView<S> {
    /// False only for a cluster that a RayService or a RayJob owns, which has no record.
    pub fn is_bare(&self) -> bool {
        self.service.is_none() && self.job.is_none()
    }

    pub fn record(&self) -> Option<&RayRecord> {
        self.status.record().or(self.erased_record.as_ref()).filter(|_| self.is_bare())
    }

    pub fn claim(&self) -> Option<&Claim> {
        self.record()?.claim.as_ref()
    }
}

impl<S: RayStatus> View for RayView<S> {
    type Spec = Value;
    type Status = S;

    fn read(raw: RawObject<Value, S>) -> Option<(Key, Self)> {
        let is_cluster = S::KIND == RayClusterStatus::KIND;
        let owners = raw.metadata.owner_references.as_deref().unwrap_or_default();
        // An owner reference that is added later must not take a cluster's claim away.
        let has_claim = raw.status.record().is_some_and(|record| record.claim.is_some());
        let owner = ray::controlling_work(owners).filter(|_| is_cluster && !has_claim);
        let [service, job] = [RayServiceStatus::KIND, RayJobStatus::KIND]
            .map(|kind| owner.filter(|it| it.kind == kind).map(|it| raw.key(&it.name)));
        let (mut object, status) = RayObject::read(S::KIND, raw);
        if is_cluster && object.meta.unreadable.is_none() {
            object.meta.unreadable = own_annotation::unreadable(|key| object.annotation(key));
        }
        Some((object.key.clone(), Self { object, status, service, job, erased_record: None }))
    }

    fn meta(&self) -> &Meta {
        &self.object.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.object.meta
    }

    fn inherit(&mut self, previous: &Self) {
        if self.status.record().is_none() {
            self.erased_record = previous.record().cloned();
        }
    }
}

impl<S: RayStatus> Work for RayView<S> {
    fn generation(&self) -> i64 {
        self.object.generation
    }

    fn status(&self) -> &S {
        &self.status
    }

    fn has_record(status: &S) -> bool {
        status.record().is_some()
    }

    fn is_set_aside(&self) -> bool {
        self.status.conditions().iter().any(|condition| condition.type_ == SET_ASIDE)
    }

    fn suspension(&self) -> Option<(Suspension, bool)> {
        let RayObject { labels, annotations, spec, .. } = &self.object;
        let suspension = Suspension::read(labels, annotations, spec).filter(|_| self.is_bare())?;
        // An earlier release gave a cluster a status but no record.
        let is_known_cluster = S::KIND == RayClusterStatus::KIND && self.status != S::default();
        Some((suspension, is_known_cluster || self.record().is_some()))
    }
}
