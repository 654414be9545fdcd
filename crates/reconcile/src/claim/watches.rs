//! The watches that claims depend on: Queues, the objects that add to a pod's requests or give it a
//! priority, and admission's decisions.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{LimitRange, LimitRangeSpec};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::core::ApiResource;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_messages::internal::{Decision, Identity};
use slipway_resources::demand::Resources;
use slipway_runtime::Bus;

use crate::{
    ApiError, Cache, Change, Coverage, Key, Kube, Meta, Namespaces, QueueView, RawObject, View,
};

/// What the watches hold for one workload.
#[derive(Clone, Debug, Default)]
pub struct QueueSnapshot {
    pub coverage: Coverage,
    /// What the namespace's LimitRanges give a container that requests nothing.
    pub default_requests: Resources,
    pub priority_classes: Vec<Arc<ClassView>>,
    pub runtime_classes: Vec<Arc<ClassView>>,
    /// The last one received for the workload. It may be out of date.
    pub decision: Option<Decision>,
}

impl QueueSnapshot {
    pub(super) fn is_covered(&self) -> bool {
        self.coverage.default_queue().is_some()
    }

    pub(super) fn priority(&self, class: &str) -> Option<i32> {
        self.priority_classes.iter().find(|it| it.meta.name == class).map(|it| it.priority)
    }
}

/// Which workloads must be planned again.
#[derive(Clone, Copy)]
pub enum QueueChange<'a> {
    /// All of them, since a Queue has changed.
    All,
    /// Those in this namespace, since one of its LimitRanges has changed.
    Namespace(&'a str),
    /// This one, since it has a new decision.
    Workload(&'a Identity),
}

pub struct QueueWatches {
    queues: Cache<QueueView>,
    limit_ranges: Cache<LimitRangeView>,
    priority_classes: Cache<ClassView>,
    runtime_classes: Cache<ClassView>,
    /// By the workload's UID.
    decisions: Mutex<HashMap<String, Decision>>,
}

impl Default for QueueWatches {
    fn default() -> Self {
        Self {
            queues: QueueView::cache(),
            limit_ranges: Cache::new(ApiResource::erase::<LimitRange>(&())),
            priority_classes: Cache::new(ApiResource::erase::<PriorityClass>(&())),
            runtime_classes: Cache::new(ApiResource::erase::<RuntimeClass>(&())),
            decisions: Mutex::default(),
        }
    }
}

impl QueueWatches {
    pub async fn synced(&self) {
        tokio::join!(
            self.queues.synced_or_absent(),
            self.limit_ranges.synced(),
            self.priority_classes.synced(),
            self.runtime_classes.synced(),
        );
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.queues.readiness().and(self.limit_ranges.readiness())?;
        self.priority_classes.readiness().and(self.runtime_classes.readiness())
    }

    /// Drops the decision of a workload that is gone.
    pub fn forget(&self, uid: &str) {
        self.decisions.lock().remove(uid);
    }

    pub async fn snapshot(
        &self,
        kube: &Kube,
        namespaces: &Namespaces,
        namespace: &str,
        uid: &str,
    ) -> Result<QueueSnapshot, ApiError> {
        let labels = namespaces.labels(kube, namespace).await?;
        let ranges = self.limit_ranges.get(&Key::new(namespace, ""));
        let default_requests = ranges.iter().rev().flat_map(|it| it.default_requests.clone());
        Ok(QueueSnapshot {
            coverage: Coverage::new(&self.queues.get(&Key::default()), namespace, &labels),
            default_requests: default_requests.collect(),
            priority_classes: self.priority_classes.get(&Key::default()),
            runtime_classes: self.runtime_classes.get(&Key::default()),
            decision: self.decisions.lock().get(uid).cloned(),
        })
    }

    /// Runs the watches for ever. A decision is kept only for a workload that `is_known`.
    pub async fn watch(
        &self,
        kube: &Kube,
        bus: &Bus,
        is_known: impl Fn(&Identity) -> bool,
        enqueue: impl Fn(QueueChange),
    ) {
        let previous = Mutex::new(Vec::new());
        let on_queue = |_| {
            let queues = self.queues.get(&Key::default());
            let before = std::mem::replace(&mut *previous.lock(), queues.clone());
            if !QueueView::are_alike(&before, &queues) {
                enqueue(QueueChange::All);
            }
        };
        let on_limit_range = |it: Change<_>| enqueue(QueueChange::Namespace(&it.key.namespace));
        let receive_decisions = async {
            let Ok(mut decisions) = bus.subscribe::<Decision>().await else { return };
            while let Some(decision) = decisions.next().await {
                if is_known(&decision.object) {
                    self.decisions.lock().insert(decision.object.uid.clone(), decision.clone());
                    enqueue(QueueChange::Workload(&decision.object));
                }
            }
        };
        tokio::select! {
            () = self.queues.watch(kube, "", on_queue) => {}
            () = self.limit_ranges.watch(kube, "", on_limit_range) => {}
            () = self.priority_classes.watch(kube, "", drop) => {}
            () = self.runtime_classes.watch(kube, "", drop) => {}
            () = receive_decisions => {}
        }
    }
}

/// Cached under its namespace, with an empty name.
#[derive(Clone, Debug)]
struct LimitRangeView {
    meta: Meta,
    default_requests: Resources,
}

impl View for LimitRangeView {
    type Spec = LimitRangeSpec;
    type Status = IgnoredAny;

    fn read(object: RawObject<LimitRangeSpec, IgnoredAny>) -> Option<(Key, Self)> {
        // The API server has already filled these in from `default` and `max`.
        let limits = object.spec.limits.iter().filter(|limit| limit.type_ == "Container");
        let defaults = limits.flat_map(|limit| limit.default_request.iter().flatten());
        let defaults = defaults.filter_map(|(name, it)| Some((name.clone(), it.0.parse().ok()?)));
        Some((object.key(""), Self { meta: object.meta(), default_requests: defaults.collect() }))
    }

    crate::meta_field!();
}

/// A PriorityClass or a RuntimeClass, which has top-level fields and no spec. All of one kind are
/// cached under the default key.
#[derive(Clone, Debug)]
pub struct ClassView {
    pub meta: Meta,
    pub priority: i32,
    pub is_default: bool,
    /// What it adds to each pod's requests.
    pub overhead: Value,
}

impl View for ClassView {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;
    const CLUSTER_WIDE: bool = true;

    fn read(object: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let (meta, mut fields) = (object.meta(), Value::Object(object.rest));
        let view = Self {
            meta,
            priority: i32::deserialize(&fields["value"]).unwrap_or_default(),
            is_default: fields["globalDefault"] == true,
            overhead: fields["overhead"]["podFixed"].take(),
        };
        Some((Key::default(), view))
    }

    crate::meta_field!();
}
