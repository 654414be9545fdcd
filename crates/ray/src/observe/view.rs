//! The view of a RayService or a RayCluster, which differ only in their status.

use std::fmt::Debug;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use slipway_reconcile::{Key, Meta, RawObject, View, Work};
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{RayClusterStatus, RayRecord, RayServiceStatus};
use slipway_resources::status::SET_ASIDE;

use super::{RayObject, own_annotation, owner_of};

pub type ServiceView = RayView<RayServiceStatus>;
pub type ClusterView = RayView<RayClusterStatus>;

#[derive(Clone, Debug)]
pub struct RayView<Status> {
    pub object: RayObject,
    pub status: Status,
    /// The RayService that owns this cluster.
    pub service: Option<Key>,
    /// `status.slipway` as it was before another client erased it.
    erased_record: Option<RayRecord>,
}

pub trait RayStatus:
    Clone + Debug + Default + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
    const KIND: &str;
    /// The JSON pointer of the cluster's spec in a manifest.
    const CLUSTER_SPEC: &str;

    fn record(&self) -> Option<&RayRecord>;
    fn conditions(&self) -> &[Condition];
    fn phase_by_conditions(&self) -> (Phase, Option<&Condition>);
    fn pod_counts(&self) -> (u32, u32);
    fn set_record(&mut self, record: RayRecord);
}

macro_rules! ray_status {
    ($status:ty, $kind:literal, $cluster_spec:literal) => {
        impl RayStatus for $status {
            const KIND: &str = $kind;
            const CLUSTER_SPEC: &str = $cluster_spec;

            fn record(&self) -> Option<&RayRecord> {
                self.slipway.as_ref()
            }

            fn conditions(&self) -> &[Condition] {
                &self.conditions
            }

            fn phase_by_conditions(&self) -> (Phase, Option<&Condition>) {
                <$status>::phase_by_conditions(self)
            }

            fn pod_counts(&self) -> (u32, u32) {
                <$status>::pod_counts(self)
            }

            fn set_record(&mut self, record: RayRecord) {
                self.slipway = Some(record);
            }
        }
    };
}
ray_status!(RayServiceStatus, "RayService", "/spec/rayClusterConfig");
ray_status!(RayClusterStatus, "RayCluster", "/spec");

impl<S: RayStatus> RayView<S> {
    /// False only for a cluster that a RayService owns, which has no record and is not reported.
    pub fn is_bare(&self) -> bool {
        self.service.is_none()
    }

    pub fn record(&self) -> Option<&RayRecord> {
        self.status.record().or(self.erased_record.as_ref()).filter(|_| self.is_bare())
    }
}

impl<S: RayStatus> View for RayView<S> {
    type Spec = Value;
    type Status = S;

    fn read(raw: RawObject<Value, S>) -> Option<(Key, Self)> {
        let is_cluster = S::KIND == RayClusterStatus::KIND;
        let owner = owner_of(&raw).filter(|_| is_cluster);
        let service = owner.filter(|(kind, _)| *kind == RayServiceStatus::KIND).map(|(_, key)| key);
        let (mut object, status) = RayObject::read(S::KIND, raw);
        if is_cluster && object.meta.unreadable.is_none() {
            object.meta.unreadable = own_annotation::unreadable(|key| object.annotation(key));
        }
        Some((object.key.clone(), Self { object, status, service, erased_record: None }))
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
}
