//! What the engine follows for the sake of queues: the Queues, what adds to a pod's demand or gives
//! it a priority, and admission's decisions.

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
use slipway_messages::internal::Decision;
use slipway_reconcile::{ApiError, Cache, Change, Coverage, Key, Meta, QueueView, RawObject, View};
use slipway_resources::demand::Resources;

use crate::observe::JobView;
use crate::service::Engine;

/// What a plan needs to know of all that.
#[derive(Clone, Debug, Default)]
pub struct Queueing {
    pub coverage: Coverage,
    /// What the namespace's LimitRanges give a container that asks for nothing.
    pub default_requests: Resources,
    pub priority_classes: Vec<Arc<ClassView>>,
    pub runtime_classes: Vec<Arc<ClassView>>,
    /// The last one heard for the job. It may be out of date.
    pub decision: Option<Decision>,
}

pub struct QueueWatches {
    pub queues: Cache<QueueView>,
    pub limit_ranges: Cache<LimitRangeView>,
    priority_classes: Cache<ClassView>,
    runtime_classes: Cache<ClassView>,
    /// By the job's UID.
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

    pub fn forget(&self, job: &JobView) {
        self.decisions.lock().remove(&job.meta.uid);
    }

    pub async fn observe(
        &self,
        engine: &Engine,
        key: &Key,
        job: &JobView,
    ) -> Result<Queueing, ApiError> {
        let (queues, namespace) = (self.queues.get(&Key::default()), &key.namespace);
        let labels = engine.namespaces.labels(&engine.kube, namespace).await?;
        let ranges = self.limit_ranges.get(&Key::new(namespace, ""));
        Ok(Queueing {
            coverage: Coverage::new(&queues, namespace, &labels),
            default_requests: ranges
                .iter()
                .rev()
                .flat_map(|it| it.default_requests.clone())
                .collect(),
            priority_classes: self.priority_classes.get(&Key::default()),
            runtime_classes: self.runtime_classes.get(&Key::default()),
            decision: self.decisions.lock().get(&job.meta.uid).cloned(),
        })
    }

    /// Follows it all, for ever.
    pub async fn follow(&self, engine: &Engine) {
        let known = Mutex::new(Vec::new());
        let on_queue = |_| {
            let queues = self.queues.get(&Key::default());
            let before = std::mem::replace(&mut *known.lock(), queues.clone());
            if !QueueView::are_alike(&before, &queues) {
                for controller in &engine.controllers {
                    controller
                        .jobs
                        .keys()
                        .into_iter()
                        .for_each(|key| controller.wake_if_active(key));
                }
            }
        };
        let on_limit_range = |change: Change<_>| engine.wake_namespace(&change.key.namespace);
        tokio::select! {
            () = self.queues.watch(&engine.kube, "", on_queue) => {}
            () = self.limit_ranges.watch(&engine.kube, "", on_limit_range) => {}
            () = self.priority_classes.watch(&engine.kube, "", drop) => {}
            () = self.runtime_classes.watch(&engine.kube, "", drop) => {}
            () = self.hear(engine) => {}
        }
    }

    async fn hear(&self, engine: &Engine) {
        let Ok(mut decisions) = engine.context.bus().subscribe::<Decision>().await else { return };
        while let Some(decision) = decisions.next().await {
            let object = &decision.object;
            let key = Key::new(&object.namespace, &object.name);
            let Some(controller) = engine.controller(&object.api_version, &object.kind) else {
                continue;
            };
            if controller.job(&key).is_some_and(|job| job.meta.uid == object.uid) {
                self.decisions.lock().insert(object.uid.clone(), decision);
                controller.enqueue(key);
            }
        }
    }
}

impl Engine {
    pub fn wake_namespace(&self, namespace: &str) {
        for controller in &self.controllers {
            for job in controller.jobs.starting_with(&Key::new(namespace, "")) {
                controller.wake_if_active(Key::new(namespace, &job.meta.name));
            }
        }
    }
}

impl crate::controller::Controller {
    /// Wakes a job that has yet to end, or still holds a grant.
    fn wake_if_active(&self, key: Key) {
        let holds = |job: &JobView| job.grant().is_some();
        if self.job(&key).is_some_and(|job| !job.is_finished() || holds(&job)) {
            self.enqueue(key);
        }
    }
}

/// Filed under its namespace, with an empty name.
#[derive(Clone, Debug)]
pub struct LimitRangeView {
    meta: Meta,
    default_requests: Resources,
}

impl View for LimitRangeView {
    type Spec = LimitRangeSpec;
    type Status = IgnoredAny;

    fn read(raw: RawObject<LimitRangeSpec, IgnoredAny>) -> Option<(Key, Self)> {
        // The API server has already filled these in from `default` and `max`.
        let limits = raw.spec.limits.iter().filter(|limit| limit.type_ == "Container");
        let defaults = limits.flat_map(|limit| limit.default_request.iter().flatten());
        let defaults = defaults.filter_map(|(name, it)| Some((name.clone(), it.0.parse().ok()?)));
        Some((raw.key(""), Self { meta: raw.meta(), default_requests: defaults.collect() }))
    }

    crate::observe::meta_field!();
}

/// A PriorityClass or a RuntimeClass, whose fields stand beside its metadata. All of one kind are
/// filed under the default key.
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

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let (meta, mut fields) = (raw.meta(), Value::Object(raw.rest));
        let view = Self {
            meta,
            priority: i32::deserialize(&fields["value"]).unwrap_or_default(),
            is_default: fields["globalDefault"] == true,
            overhead: fields["overhead"]["podFixed"].take(),
        };
        Some((Key::default(), view))
    }

    crate::observe::meta_field!();
}
