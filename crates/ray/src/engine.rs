//! Wires the watches, the queues and the reporter together.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::core::ApiResource;
use slipway_reconcile::{
    Cache, Change, Key, Kube, KubeEvent, Meta, Metrics, Namespaces, Ownership, OwnershipChecks,
    Recorder, Reporter, WorkQueue,
};
use slipway_resources::ray;
use slipway_runtime::Context;

use crate::apply::Refusals;
use crate::dashboard::{Dashboards, Transport};
use crate::memory::{LastWarning, Memories};
use crate::observe::{
    CHILD_LABEL, ChildKind, ChildView, ClusterView, POD_SELECTOR, PodView, RayObject, ServiceView,
};
use crate::onlooker::Onlooker;
use crate::plan::Children;
use crate::settings::{DEFAULT_CLUSTER_DOMAIN, Settings};
use crate::{pass, report};

const MAX_REQUESTS_IN_FLIGHT: usize = 64;
const CONCURRENT_PASSES: usize = 32;
/// A visit only waits on a socket, so those that hang leave room for all others.
const CONCURRENT_POLLS: usize = 4096;
/// Few, so that they leave most requests to the passes.
const CONCURRENT_WARNING_LOOKUPS: usize = 4;
/// For one cluster. A standby never looks them up.
const MAX_UNWATCHED_PODS: usize = 1000;

pub struct Engine {
    pub context: Context,
    pub kube: Kube,
    pub domain: String,
    pub services: Cache<ServiceView>,
    pub clusters: Cache<ClusterView>,
    pub pods: Cache<PodView>,
    pub namespaces: Namespaces,
    pub dashboards: Dashboards,
    pub refusals: Refusals,
    pub memories: Memories,
    pub reporter: Arc<Reporter>,
    pub onlooker: Onlooker,
    ownership: Ownership,
    children: BTreeMap<ChildKind, Cache<ChildView>>,
    pub recorder: Recorder,
    service_queue: WorkQueue<Key>,
    cluster_queue: WorkQueue<Key>,
    poll_queue: WorkQueue<Key>,
    warning_queue: WorkQueue<Key>,
}

/// Runs until shutdown. It needs neither NATS nor Postgres to be up.
pub async fn run(
    context: Context,
    settings: Settings,
    cluster_domain: Option<String>,
) -> anyhow::Result<()> {
    context.ready_when("ray", || std::future::ready(Err("starting".to_owned())));
    let kube = Kube::for_service(&context, MAX_REQUESTS_IN_FLIGHT).await?;
    let ownership = OwnershipChecks::start(&context, &kube, "ray").of(ray::service_resource());
    let metrics = Metrics::register(&context, "ray");
    let (recorder, write_events) = Recorder::new(kube.clone(), "ray", &metrics);
    let engine = Arc::new(Engine {
        context: context.clone(),
        kube,
        domain: cluster_domain.filter(|it| !it.is_empty()).unwrap_or(DEFAULT_CLUSTER_DOMAIN.into()),
        services: Cache::new(ray::service_resource()),
        clusters: Cache::new(ray::cluster_resource()),
        pods: Cache::new(ApiResource::erase::<Pod>(&())),
        namespaces: Namespaces::default(),
        dashboards: Dashboards::new(Transport::new(settings.dashboard_route).await?),
        refusals: Refusals::default(),
        memories: Memories::default(),
        reporter: Arc::new(Reporter::new(context.bus().clone(), &metrics)),
        onlooker: Onlooker::default(),
        ownership,
        children: ChildKind::ALL.map(|kind| (kind, Cache::new(kind.resource()))).into(),
        recorder,
        service_queue: WorkQueue::new(metrics.queue("rayservices")),
        cluster_queue: WorkQueue::new(metrics.queue("rayclusters")),
        poll_queue: WorkQueue::new(metrics.queue("dashboards")),
        warning_queue: WorkQueue::new(metrics.queue("warnings")),
    });
    let watched = Arc::downgrade(&engine);
    context.ready_when("ray", move || {
        std::future::ready(watched.upgrade().map_or(Ok(()), |engine| engine.readiness()))
    });
    let reports = engine
        .reporter
        .run(|object| engine.service_queue.enqueue(Key::new(&object.namespace, &object.name)));
    // The leader returns on shutdown, once its Lease is released. The rest never return.
    tokio::select! {
        result = engine.lead() => result,
        result = reports => result,
        _ = join_all(engine.watches()) => Ok(()),
        () = write_events => Ok(()),
    }
}

impl Engine {
    /// They run on a standby too, so that it can take over at once.
    fn watches(&self) -> Vec<BoxFuture<'_, ()>> {
        let kube = &self.kube;
        let on_service = |Change { key, object: view, gone }: Change<ServiceView>| {
            if gone {
                self.refusals.set(&view.object, None);
                self.memories.forget(&view.object);
                report::deleted(self, &view);
            }
            self.service_queue.enqueue(key);
        };
        let mut watches = vec![
            self.namespaces.watch(kube).boxed(),
            self.services.watch(kube, "", on_service).boxed(),
        ];
        if self.context.only_observes() {
            return watches;
        }
        let on_cluster = |Change { object: view, gone, .. }: Change<ClusterView>| {
            if gone {
                self.refusals.set(&view.object, None);
                self.memories.forget(&view.object);
            }
            self.on_cluster(&view);
        };
        let on_pod = |Change { object: pod, gone, .. }: Change<PodView>| {
            if gone && !pod.meta.deleting {
                self.add_unwatched_pod(&pod);
            }
            self.on_pod(&pod);
        };
        let on_child = |change: Change<ChildView>| {
            self.service_queue.enqueue(change.key.clone());
            self.cluster_queue.enqueue(change.key);
        };
        watches.push(self.clusters.watch(kube, "", on_cluster).boxed());
        watches.push(self.pods.watch(kube, POD_SELECTOR, on_pod).boxed());
        watches.extend(
            self.children.values().map(|cache| cache.watch(kube, CHILD_LABEL, on_child).boxed()),
        );
        watches
    }

    async fn lead(self: &Arc<Self>) -> anyhow::Result<()> {
        let synced = async {
            self.ownership.decided().await;
            self.services.synced().await;
            if !self.context.only_observes() {
                self.clusters.synced().await;
                self.pods.synced().await;
                join_all(self.children.values().map(Cache::synced)).await;
            }
        };
        if self.context.shutdown().run_until_cancelled(synced).await.is_none() {
            return Ok(());
        }
        let poll = |key| {
            let engine = self.clone();
            async move { Ok(engine.dashboards.poll(&engine, &key).await) }
        };
        let work = async |_| {
            self.dashboards.forget_all();
            let wake_all =
                || self.services.keys().into_iter().for_each(|key| self.service_queue.enqueue(key));
            let on_ownership = || {
                wake_all();
                self.clusters
                    .keys()
                    .iter()
                    .flat_map(|key| self.clusters.get(key))
                    .for_each(|it| self.on_cluster(&it));
            };
            tokio::join!(
                self.ownership.follow(on_ownership),
                self.service_queue.run(
                    CONCURRENT_PASSES,
                    || self.services.keys(),
                    |key| pass::service(self.clone(), key)
                ),
                self.cluster_queue.run(
                    CONCURRENT_PASSES,
                    || self.clusters.keys(),
                    |key| pass::cluster(self.clone(), key)
                ),
                self.poll_queue.run(CONCURRENT_POLLS, || self.clusters.keys(), poll),
                self.warning_queue.run(CONCURRENT_WARNING_LOOKUPS, Vec::new, |key| {
                    pass::look_up_warning(self.clone(), key)
                }),
                self.reporter.keep_roll(
                    &self.context,
                    &self.kube,
                    self.services.resource(),
                    wake_all
                ),
            );
            Ok(())
        };
        self.context.lead("slipway-ray", work).await
    }

    fn readiness(&self) -> Result<(), String> {
        self.services.readiness().and(self.namespaces.readiness())?;
        if self.context.only_observes() {
            return Ok(());
        }
        self.clusters.readiness().and(self.pods.readiness())?;
        self.children.values().try_for_each(Cache::readiness)
    }

    /// Whether the services and clusters are another operator's to run.
    pub fn only_observes(&self) -> bool {
        self.ownership.observe_only().is_some()
    }

    pub fn on_cluster(&self, view: &ClusterView) {
        self.cluster_queue.enqueue(view.object.key.clone());
        self.poll_queue.enqueue(view.object.key.clone());
        self.wake_service_of(view);
    }

    pub fn on_pod(&self, pod: &PodView) {
        self.cluster_queue.enqueue(pod.cluster.clone());
        if pod.is_head {
            self.poll_queue.enqueue(pod.cluster.clone());
        }
        self.wake_service_of_pod(pod);
    }

    fn add_unwatched_pod(&self, pod: &Arc<PodView>) {
        let Some(cluster) = self.clusters.get(&pod.cluster).pop() else { return };
        self.memories.edit(&cluster.object, |memory| {
            if memory.unwatched_pods.len() < MAX_UNWATCHED_PODS
                && pod.meta.is_owned_by(&cluster.object.meta.uid)
            {
                memory.unwatched_pods.push(pod.clone());
            }
        });
    }

    /// Has the kubelet's warnings about the pod looked up. What it last said stands meanwhile.
    pub fn request_warning_lookup(&self, cluster: &RayObject, pod: Meta) {
        self.memories.edit(cluster, |memory| {
            let last =
                memory.last_warning.take().filter(|last_warning| last_warning.pod.uid == pod.uid);
            let (looked_up_at, warning) = (jiff::Timestamp::now(), last.and_then(|it| it.warning));
            memory.last_warning = Some(LastWarning { pod, looked_up_at, warning });
        });
        self.warning_queue.enqueue(cluster.key.clone());
    }

    pub fn wake_cluster(&self, key: Key) {
        self.cluster_queue.enqueue(key);
    }

    pub fn wake_service_of_pod(&self, pod: &PodView) {
        self.clusters.get(&pod.cluster).iter().for_each(|view| self.wake_service_of(view));
    }

    pub fn wake_service_of(&self, view: &ClusterView) {
        view.service.iter().for_each(|key| self.service_queue.enqueue(key.clone()));
    }

    pub fn children(&self, kind: ChildKind) -> &Cache<ChildView> {
        &self.children[&kind]
    }

    pub fn children_of(&self, owner: &RayObject) -> Children {
        let all = self
            .children
            .iter()
            .flat_map(|(kind, cache)| cache.get(&owner.key).into_iter().map(|view| (*kind, view)));
        all.filter(|(_, view)| view.meta.is_owned_by(&owner.meta.uid)).collect()
    }

    pub fn pods_of(&self, cluster: &RayObject) -> Vec<Arc<PodView>> {
        let mut pods = self.pods.get(&cluster.key);
        pods.retain(|pod| pod.meta.is_owned_by(&cluster.meta.uid));
        pods
    }

    pub fn record(&self, about: &RayObject, event: KubeEvent) {
        self.recorder.record(self.resource_of(about), &about.key, &about.meta, event);
    }

    pub fn resource_of(&self, object: &RayObject) -> &ApiResource {
        if object.kind == "RayService" {
            self.services.resource()
        } else {
            self.clusters.resource()
        }
    }
}
