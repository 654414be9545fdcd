//! Wires the watches, the controllers and the reporter together.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, try_join_all};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota, Service};
use kube::core::{ApiResource, GroupVersion};
use parking_lot::Mutex;
use slipway_frameworks::{ExtraKind, label};
use slipway_messages::internal::Identity;
use slipway_reconcile::claim::{QueueChange, QueueWatches};
use slipway_reconcile::{
    Cache, Change, Key, Kube, Meta, Metrics, Namespaces, OwnershipChecks, Recorder, Reporter, View,
    WatchState,
};
use slipway_resources::kinds::{Group, JobKind};
use slipway_runtime::Context;

use crate::controller::Controller;
use crate::observe::{self, ExtraView, NodeView, PodView, QuotaView, ServiceView};
use crate::plan::Rules;
use crate::settings::Settings;
use crate::share::{MAX_IN_FLIGHT, Shares};

/// What the controllers of all kinds share.
pub struct Engine {
    pub context: Context,
    pub kube: Kube,
    pub shares: Shares,
    pub rules: Rules,
    pub controllers: Vec<Controller>,
    /// One watch serves a whole group, since KubeDL's labels do not say the kind.
    pub replicas: BTreeMap<Group, Replicas>,
    pub quotas: Cache<QuotaView>,
    pub nodes: Cache<NodeView>,
    pub namespaces: Namespaces,
    pub queueing: QueueWatches,
    pub reporter: Arc<Reporter>,
    pub recorder: Recorder,
    /// Each is started when the first job needs it.
    extras: Mutex<BTreeMap<ExtraKind, Arc<Cache<ExtraView>>>>,
}

pub struct Replicas {
    pub pods: Cache<PodView>,
    pub services: Cache<ServiceView>,
}

/// Runs the chosen kinds until shutdown. It needs neither NATS nor Postgres to be up.
pub async fn run(context: Context, settings: Settings) -> anyhow::Result<()> {
    let kube = Kube::for_service(&context, MAX_IN_FLIGHT).await?;
    let metrics = Metrics::register(&context, "training");
    let (recorder, write_events) = Recorder::new(kube.clone(), "training", &metrics);
    let replicas = |kind: &JobKind| {
        let pods = Cache::new(ApiResource::erase::<Pod>(&()));
        (kind.group, Replicas { pods, services: Cache::new(ApiResource::erase::<Service>(&())) })
    };
    let checks = OwnershipChecks::start(&context, &kube, "training");
    let controller =
        |kind: &'static JobKind| Controller::new(kind, checks.of(kind.api_resource()), &metrics);
    let engine = Arc::new(Engine {
        controllers: settings.kinds().map(controller).collect(),
        replicas: settings.kinds().map(replicas).collect(),
        quotas: Cache::new(ApiResource::erase::<ResourceQuota>(&())),
        nodes: Cache::new(ApiResource::erase::<Node>(&())),
        namespaces: Namespaces::default(),
        queueing: QueueWatches::default(),
        reporter: Arc::new(Reporter::new(context.bus().clone(), &metrics)),
        shares: Shares::default(),
        rules: settings.rules(),
        extras: Mutex::default(),
        context: context.clone(),
        recorder,
        kube,
    });
    let watched = Arc::downgrade(&engine);
    context.ready_when("training", move || {
        std::future::ready(watched.upgrade().map_or(Ok(()), |engine| engine.readiness()))
    });

    let leaders = (0..engine.controllers.len()).map(|position| Controller::lead(&engine, position));
    let reports = engine.reporter.run(|object| {
        let key = Key::new(&object.namespace, &object.name);
        engine
            .controller(&object.api_version, &object.kind)
            .iter()
            .for_each(|c| c.enqueue(key.clone()));
    });
    // The leaders return on shutdown, once their Leases are released. The rest never return.
    tokio::select! {
        result = try_join_all(leaders) => result.map(drop),
        result = reports => result,
        _ = futures::future::join_all(engine.watches()) => Ok(()),
        () = write_events => Ok(()),
    }
}

impl Engine {
    /// They run on a standby too, so that it can take over at once.
    fn watches(&self) -> Vec<BoxFuture<'_, ()>> {
        let kube = &self.kube;
        let wake_waiting = |change: Change<QuotaView>| {
            self.controllers.iter().for_each(|controller| controller.wake_unlaunched(&change.key));
        };
        let mut watches = vec![
            self.namespaces.watch_with(kube, |name| self.enqueue_namespace(name)).boxed(),
            self.watch_queues().boxed(),
            self.quotas.watch(kube, "", wake_waiting).boxed(),
            self.nodes.watch(kube, "", |change| self.on_node(&change.object)).boxed(),
        ];
        watches.extend(self.controllers.iter().map(|controller| controller.follow(self).boxed()));
        for (&group, Replicas { pods, services }) in &self.replicas {
            let watch = async move {
                let selector = observe::selector(group);
                let pods = pods.watch(kube, &selector, |change| self.on_pod(group, change));
                let services = services.watch(kube, &selector, |change| self.wake_owner(&change));
                tokio::join!(pods, services);
            };
            watches.push(watch.boxed());
        }
        watches
    }

    async fn watch_queues(&self) {
        let find = |job: &Identity| {
            let controller = self.controller(&job.api_version, &job.kind)?;
            let key = Key::new(&job.namespace, &job.name);
            (controller.job(&key)?.meta.uid == job.uid).then_some((controller, key))
        };
        let enqueue = |change: QueueChange| match change {
            QueueChange::All => {
                for controller in &self.controllers {
                    controller
                        .jobs
                        .keys()
                        .into_iter()
                        .for_each(|it| controller.enqueue_if_active(it));
                }
            }
            QueueChange::Namespace(namespace) => self.enqueue_namespace(namespace),
            QueueChange::Workload(job) => {
                find(job).into_iter().for_each(|(it, key)| it.enqueue(key))
            }
        };
        self.queueing.watch(&self.kube, self.context.bus(), |it| find(it).is_some(), enqueue).await;
    }

    fn enqueue_namespace(&self, namespace: &str) {
        for controller in &self.controllers {
            for job in controller.jobs.starting_with(&Key::new(namespace, "")) {
                controller.enqueue_if_active(Key::new(namespace, &job.meta.name));
            }
        }
    }

    fn on_pod(&self, group: Group, change: Change<PodView>) {
        let pod = &change.object;
        // An orphan has no kind, so whichever controller leads lets it go.
        let in_charge = |controller: &&Controller| match &pod.meta.owner {
            Some(_) => controller.owns_kind(&pod.meta),
            None => controller.kind.group == group,
        };
        for controller in self.controllers.iter().filter(in_charge) {
            // Gone but not deleted: someone took our labels off it.
            let is_removed = pod.deletion.is_some_and(|deletion| deletion.grace.is_zero());
            if change.gone && !is_removed && (pod.has_finalizer || !pod.is_terminal()) {
                controller.unlabeled.note(&change.key, &pod.meta);
            }
            controller.enqueue(change.key.clone());
        }
        if change.gone {
            self.wake_namesakes(&change.key);
        }
    }

    /// Wakes the jobs that have a pod on a node which is out, or has just come back.
    fn on_node(&self, node: &NodeView) {
        if node.outage.is_none() && !node.was_out {
            return;
        }
        for Replicas { pods, .. } in self.replicas.values() {
            for key in pods.keys() {
                if pods.get(&key).iter().any(|pod| pod.node.as_ref() == Some(&node.meta.name)) {
                    self.wake_namesakes(&key);
                }
            }
        }
    }

    fn wake_owner<T: View>(&self, change: &Change<T>) {
        let owners = self.controllers.iter().filter(|c| c.owns_kind(change.object.meta()));
        owners.for_each(|controller| controller.enqueue(change.key.clone()));
        if change.gone {
            self.wake_namesakes(&change.key);
        }
    }

    /// Of every kind: one may be waiting for the name of what has gone.
    fn wake_namesakes(&self, key: &Key) {
        let namesakes = self.controllers.iter().filter(|controller| controller.job(key).is_some());
        namesakes.for_each(|controller| controller.enqueue(key.clone()));
    }

    pub fn controller(&self, api_version: &str, kind: &str) -> Option<&Controller> {
        self.controllers
            .iter()
            .find(|c| c.kind.api_version() == api_version && c.kind.kind() == kind)
    }

    /// The cache of one kind of extra object, once it has tried to list them.
    pub async fn extras(self: &Arc<Self>, kind: ExtraKind) -> Arc<Cache<ExtraView>> {
        let start = || {
            let cache = Arc::new(Cache::new(resource_of(kind)));
            let (engine, watched) = (self.clone(), cache.clone());
            tokio::spawn(self.context.shutdown().clone().run_until_cancelled_owned(async move {
                watched.watch(&engine.kube, label::JOB, |change| engine.wake_owner(&change)).await;
            }));
            cache
        };
        let cache = self.extras.lock().entry(kind).or_insert_with(start).clone();
        cache.first_attempt().await;
        cache
    }

    /// A kind whose CRD is not installed does not keep the others from being ready.
    fn readiness(&self) -> Result<(), String> {
        self.controllers.iter().try_for_each(|controller| controller.jobs.readiness())?;
        for Replicas { pods, services } in self.replicas.values() {
            pods.readiness().and(services.readiness())?;
        }
        // A kind that we were never allowed to list troubles only the jobs that need it.
        let extras = self.extras.lock();
        let mut listed = extras.values().filter(|cache| cache.state() == WatchState::Synced);
        listed.try_for_each(|cache| cache.readiness())?;
        self.quotas.readiness().and(self.nodes.readiness())?;
        self.namespaces.readiness().and(self.queueing.readiness())
    }
}

pub fn resource_of(kind: ExtraKind) -> ApiResource {
    let (group, version) = kind.api_version.rsplit_once('/').unwrap_or(("", kind.api_version));
    ApiResource::from_gvk_with_plural(
        &GroupVersion::gv(group, version).with_kind(kind.kind),
        kind.plural,
    )
}

impl Controller {
    pub fn owns_kind(&self, child: &Meta) -> bool {
        let kind = self.kind;
        child
            .owner
            .as_ref()
            .is_some_and(|o| o.kind == kind.kind() && o.api_version == kind.api_version())
    }
}
