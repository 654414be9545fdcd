//! What the engine follows for the sake of queues: the Queues, what adds to a pod's demand or gives
//! it a priority, and admission's decisions.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{LimitRange, LimitRangeSpec};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::core::ApiResource;
use kube::runtime::reflector::{self, Store, store::Writer};
use kube::runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use slipway_messages::internal::Decision;
use slipway_reconcile::{
    ApiError, Cache, Change, Coverage, Key, Kube, Meta, QueueView, View, Wire,
};
use slipway_resources::demand::Resources;

use crate::observe::JobView;
use crate::service::Engine;

/// What a plan needs to know of all that.
#[derive(Clone, Debug, Default)]
pub struct Queueing {
    pub coverage: Coverage,
    /// What the namespace's LimitRanges give a container that asks for nothing.
    pub default_requests: Resources,
    pub priority_classes: Vec<Arc<PriorityClass>>,
    pub runtime_classes: Vec<Arc<RuntimeClass>>,
    /// The last one heard for the job. It may be out of date.
    pub decision: Option<Decision>,
}

pub struct QueueWatches {
    pub queues: Cache<QueueView>,
    pub limit_ranges: Cache<LimitRangeView>,
    priority_classes: Classes<PriorityClass>,
    runtime_classes: Classes<RuntimeClass>,
    /// By the job's UID.
    decisions: Mutex<HashMap<String, Decision>>,
}

impl Default for QueueWatches {
    fn default() -> Self {
        Self {
            queues: QueueView::cache(),
            limit_ranges: Cache::new(ApiResource::erase::<LimitRange>(&())),
            priority_classes: Classes::new(),
            runtime_classes: Classes::new(),
            decisions: Mutex::default(),
        }
    }
}

impl QueueWatches {
    pub async fn synced(&self) {
        let _ = tokio::join!(
            self.queues.known(),
            self.limit_ranges.synced(),
            self.priority_classes.store.wait_until_ready(),
            self.runtime_classes.store.wait_until_ready(),
        );
    }

    pub fn readiness(&self) -> Result<(), String> {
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
            priority_classes: self.priority_classes.store.state(),
            runtime_classes: self.runtime_classes.store.state(),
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
            () = self.queues.follow(&engine.kube, "", on_queue) => {}
            () = self.limit_ranges.follow(&engine.kube, "", on_limit_range) => {}
            () = self.priority_classes.follow(&engine.kube) => {}
            () = self.runtime_classes.follow(&engine.kube) => {}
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
                controller.wake(key);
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
            self.wake(key);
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

    fn read(wire: Wire<LimitRangeSpec, IgnoredAny>) -> Option<(Key, Self)> {
        // The API server has already filled these in from `default` and `max`.
        let limits = wire.spec.limits.iter().filter(|limit| limit.type_ == "Container");
        let defaults = limits.flat_map(|limit| limit.default_request.iter().flatten());
        let defaults = defaults.filter_map(|(name, it)| Some((name.clone(), it.0.parse().ok()?)));
        Some((wire.key(""), Self { meta: wire.meta(), default_requests: defaults.collect() }))
    }

    crate::observe::meta_field!();
}

/// A small cluster-wide kind whose fields stand beside its metadata, where a [`Cache`] has none.
struct Classes<K: kube::Resource<DynamicType = ()> + Clone + 'static> {
    store: Store<K>,
    writer: Mutex<Option<Writer<K>>>,
    trouble: Mutex<Option<String>>,
}

impl<K> Classes<K>
where
    K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    fn new() -> Self {
        let (store, writer) = reflector::store();
        let trouble = Mutex::new(Some("not listed yet".to_owned()));
        Self { store, writer: Mutex::new(Some(writer)), trouble }
    }

    fn readiness(&self) -> Result<(), String> {
        self.trouble.lock().as_ref().map_or(Ok(()), |why| Err(format!("{}: {why}", K::plural(&()))))
    }

    async fn follow(&self, kube: &Kube) {
        let Some(writer) = self.writer.lock().take() else { return };
        let events = watcher(kube::Api::<K>::all(kube.client()), watcher::Config::default());
        let note = |event| {
            match (event, &mut *self.trouble.lock()) {
                (Ok(watcher::Event::InitDone), trouble) => *trouble = None,
                (Err::<_, watcher::Error>(error), Some(why)) if *why != error.to_string() => {
                    tracing::warn!(kind = %K::plural(&()), %error, "cannot list");
                    *why = error.to_string();
                }
                _ => {}
            }
            std::future::ready(())
        };
        events.default_backoff().reflect(writer).for_each(note).await;
    }
}
