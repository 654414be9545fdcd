//! The trimmed views of objects that the watch caches hold.

mod child;
mod ending;
mod job;
mod job_poll;
pub mod own_annotation;
mod pod;
mod serve;
mod view;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_reconcile::{Key, Meta, RawObject};
use slipway_resources::ray::API_VERSION;

pub use child::{APPLIED, APPLIED_HASH, CHILD_LABEL, Child, ChildKind, ChildView};
pub use ending::Exit;
pub use job::{JobView, SubmitterView};
pub use job_poll::{
    Answer, JobPoll, NodeLiveness, RayJobDetails, is_to_be_submitted, may_be_submitted,
};
pub use pod::{POD_SELECTOR, PodView, current_head};
pub use serve::{ServeObservation, ServeState, config_id};
pub use view::{ClusterView, RayView, ServiceView};

/// The metadata and spec of a RayService, a RayCluster or a RayJob.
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

impl RayObject {
    fn read<Status>(kind: &'static str, raw: RawObject<Value, Status>) -> (Self, Status) {
        let meta = raw.meta();
        let key = raw.key(&meta.name);
        let created = raw.created();
        let RawObject { metadata, spec, status, .. } = raw;
        let mut annotations = metadata.annotations.unwrap_or_default();
        // This annotation repeats the whole manifest, including any credentials.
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

    /// The `ownerReferences` for the objects that it creates.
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

/// The kind and key of the controlling owner.
fn owner_of<Spec, Status>(raw: &RawObject<Spec, Status>) -> Option<(&str, Key)> {
    let mut owners = raw.metadata.owner_references.iter().flatten();
    let owner = owners.find(|owner| owner.controller == Some(true))?;
    Some((&owner.kind, raw.key(&owner.name)))
}
