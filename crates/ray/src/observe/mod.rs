//! The views that the caches keep.

mod child;
pub mod own_annotation;
mod pod;
mod serve;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_reconcile::{Key, Meta, RawObject, View};
use slipway_resources::ray::{API_VERSION, RayClusterStatus, RayServiceStatus, ServiceRecord};

pub use child::{APPLIED, CHILD_LABEL, Child, ChildKind, ChildView};
pub use pod::{POD_SELECTOR, PodView, current_head};
pub use serve::{ServeObservation, ServeState, config_id};

/// What services and clusters have in common.
#[derive(Clone, Debug)]
pub struct RayObject {
    pub kind: &'static str,
    pub key: Key,
    pub meta: Meta,
    pub generation: i64,
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub spec: Value,
}

#[derive(Clone, Debug)]
pub struct ServiceView {
    pub object: RayObject,
    pub status: RayServiceStatus,
    /// Our block of the status, as it was before another client erased it.
    erased_record: Option<ServiceRecord>,
}

#[derive(Clone, Debug)]
pub struct ClusterView {
    pub object: RayObject,
    pub status: RayClusterStatus,
    /// The RayService that owns it.
    pub service: Option<Key>,
    /// Our block of the status, as it was before another client erased it.
    erased_record: Option<ServiceRecord>,
}

impl RayObject {
    fn read<Status>(kind: &'static str, raw: RawObject<Value, Status>) -> (Self, Status) {
        let meta = raw.meta();
        let key = raw.key(&meta.name);
        let created = raw.created();
        let RawObject { metadata, spec, status, .. } = raw;
        let mut annotations = metadata.annotations.unwrap_or_default();
        // It repeats the whole manifest, credentials and all.
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        let object = Self {
            kind,
            key,
            meta,
            generation: metadata.generation.unwrap_or_default(),
            created,
            labels: metadata.labels.unwrap_or_default(),
            annotations,
            finalizers: metadata.finalizers.unwrap_or_default(),
            spec,
        };
        (object, status)
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|present| present == name)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn manifest(&self) -> Value {
        let Self { kind, key, labels, annotations, spec, .. } = self;
        json!({
            "apiVersion": API_VERSION,
            "kind": kind,
            "metadata": {
                "name": key.name,
                "namespace": key.namespace,
                "labels": labels,
                "annotations": annotations,
            },
            "spec": spec,
        })
    }

    /// The `ownerReferences` of what it makes.
    pub fn as_owner(&self) -> Value {
        json!([{
            "apiVersion": API_VERSION,
            "kind": self.kind,
            "name": self.key.name,
            "uid": self.meta.uid,
            "controller": true,
            "blockOwnerDeletion": true,
        }])
    }
}

impl ServiceView {
    pub fn record(&self) -> Option<&ServiceRecord> {
        self.status.slipway.as_ref().or(self.erased_record.as_ref())
    }

    /// Moves `record` to the phase that the conditions show.
    pub fn follow_conditions(&self, record: &mut ServiceRecord) {
        let Self { object, status, .. } = self;
        let phase = status.phase_by_conditions();
        crate::record::follow_conditions(record, object.created, &status.conditions, phase);
    }

    /// The record that a plan starts from. Without a stored one, it is made from the conditions.
    pub fn record_or_first(&self) -> ServiceRecord {
        self.record().cloned().unwrap_or_else(|| {
            let mut record = ServiceRecord::default();
            self.follow_conditions(&mut record);
            record
        })
    }
}

impl ClusterView {
    /// Whether no RayService owns it. Only a bare cluster has a record, and is reported.
    pub fn is_bare(&self) -> bool {
        self.service.is_none()
    }

    pub fn record(&self) -> Option<&ServiceRecord> {
        self.status.slipway.as_ref().or(self.erased_record.as_ref()).filter(|_| self.is_bare())
    }

    /// Moves `record` to the phase that the conditions show.
    pub fn follow_conditions(&self, record: &mut ServiceRecord) {
        let Self { object, status, .. } = self;
        let phase = status.phase_by_conditions();
        crate::record::follow_conditions(record, object.created, &status.conditions, phase);
    }

    /// The record that a plan starts from. Without a stored one, it is made from the conditions.
    pub fn record_or_first(&self) -> ServiceRecord {
        self.record().cloned().unwrap_or_else(|| {
            let mut record = ServiceRecord::default();
            self.follow_conditions(&mut record);
            record
        })
    }
}

impl View for ServiceView {
    type Spec = Value;
    type Status = RayServiceStatus;

    fn read(raw: RawObject<Value, RayServiceStatus>) -> Option<(Key, Self)> {
        let (object, status) = RayObject::read("RayService", raw);
        Some((object.key.clone(), Self { object, status, erased_record: None }))
    }

    fn meta(&self) -> &Meta {
        &self.object.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.object.meta
    }

    fn inherit(&mut self, previous: &Self) {
        if self.status.slipway.is_none() {
            self.erased_record = previous.record().cloned();
        }
    }
}

impl View for ClusterView {
    type Spec = Value;
    type Status = RayClusterStatus;

    fn read(raw: RawObject<Value, RayClusterStatus>) -> Option<(Key, Self)> {
        let service = owner_of(&raw).filter(|(kind, _)| *kind == "RayService").map(|(_, key)| key);
        let (mut object, status) = RayObject::read("RayCluster", raw);
        let annotations = own_annotation::unreadable(|key| object.annotation(key));
        object.meta.unreadable = object.meta.unreadable.take().or(annotations);
        Some((object.key.clone(), Self { object, status, service, erased_record: None }))
    }

    fn meta(&self) -> &Meta {
        &self.object.meta
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.object.meta
    }

    fn inherit(&mut self, previous: &Self) {
        if self.status.slipway.is_none() {
            self.erased_record = previous.record().cloned();
        }
    }
}

/// Why no plan can be made from an object and what it owns. What is going no longer counts.
pub fn first_unreadable<'a>(
    object: &RayObject,
    owned: impl IntoIterator<Item = &'a Meta>,
) -> Option<Box<str>> {
    let of_owned =
        |meta: &Meta| Some(format!("{}: {}", meta.name, meta.unreadable.as_ref()?).into());
    let mut owned = owned.into_iter().filter(|meta| !meta.deleting);
    object.meta.unreadable.clone().or_else(|| owned.find_map(of_owned))
}

/// The kind and key of the controlling owner.
fn owner_of<Spec, Status>(raw: &RawObject<Spec, Status>) -> Option<(&str, Key)> {
    let mut owners = raw.metadata.owner_references.iter().flatten();
    let owner = owners.find(|owner| owner.controller == Some(true))?;
    Some((&owner.kind, raw.key(&owner.name)))
}
