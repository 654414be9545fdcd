//! The caches and settings that the reconcilers of all training kinds share.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota, Service};
use kube::core::{ApiResource, GroupVersion};
use parking_lot::Mutex;
use slipway_frameworks::{ExtraKind, label};
use slipway_reconcile::claim::QueueWatches;
use slipway_reconcile::{Cache, Change, Controller, Driver, Key, View};
use slipway_resources::kinds::{Group, JobKind};
use slipway_resources::training::trainer::RuntimeKind;
use tokio::sync::Semaphore;

use crate::heads::Heads;
use crate::observe::{ExtraView, JobView, NodeView, PodView, QuotaView, ServiceView, WebhookView};
use crate::read_budget::ReadBudget;
use crate::runtimes::RuntimeView;
use crate::settings::{Rules, Settings};
use crate::share::Shares;
use crate::snapshots;

pub struct Engine {
    pub driver: Arc<Driver>,
    pub shares: Shares,
    pub rules: Rules,
    /// In the order of [`Settings::kinds`].
    pub controllers: Vec<Arc<Controller<JobView>>>,
    /// One watch serves a whole API group, since KubeDL's labels do not name the kind.
    pub replicas: BTreeMap<Group, Replicas>,
    pub quotas: Cache<QuotaView>,
    pub nodes: Cache<NodeView>,
    pub cluster_runtimes: Cache<RuntimeView<true>>,
    pub runtimes: Cache<RuntimeView<false>>,
    pub installs_runtimes: bool,
    pub webhook: Cache<WebhookView>,
    pub queueing: QueueWatches,
    pub heads: Heads,
    /// For the logs of workers that have succeeded.
    pub success_reads: ReadBudget,
    /// A permit for each code snapshot on its way to history.
    pub snapshots: Semaphore,
    /// Each watch starts when the first job needs it.
    extras: Mutex<BTreeMap<ExtraKind, Arc<Cache<ExtraView>>>>,
}

pub struct Replicas {
    pub pods: Cache<PodView>,
    pub services: Cache<ServiceView>,
}

impl Engine {
    pub fn new(driver: Arc<Driver>, settings: &Settings) -> Arc<Self> {
        let controller =
            |kind: &JobKind| Controller::new(&driver, kind.api_resource(), &kind.unique_name());
        let replicas = || Replicas {
            pods: Cache::new(ApiResource::erase::<Pod>(&())),
            services: Cache::new(ApiResource::erase::<Service>(&())),
        };
        Arc::new(Self {
            controllers: settings.kinds().map(controller).collect(),
            replicas: settings.kinds().map(|kind| (kind.group, replicas())).collect(),
            quotas: Cache::new(ApiResource::erase::<ResourceQuota>(&())),
            nodes: Cache::new(ApiResource::erase::<Node>(&())),
            cluster_runtimes: Cache::new(RuntimeKind::Cluster.resource()),
            runtimes: Cache::new(RuntimeKind::Namespaced.resource()),
            installs_runtimes: !settings.no_default_runtimes,
            webhook: Cache::new(ApiResource::erase::<ValidatingWebhookConfiguration>(&())),
            queueing: QueueWatches::default(),
            heads: Heads::default(),
            success_reads: ReadBudget::default(),
            snapshots: Semaphore::new(snapshots::MAX_IN_TRANSIT),
            shares: Shares::default(),
            rules: settings.rules.clone(),
            extras: Mutex::default(),
            driver,
        })
    }

    pub fn enqueue_owner<T: View>(&self, change: &Change<T>) {
        let owners = self.controllers.iter().filter(|it| it.owns(change.object.meta()));
        owners.for_each(|controller| controller.enqueue(change.key.clone()));
        // A job of another kind may be waiting for the name.
        if change.gone {
            self.enqueue_all_named(&change.key);
        }
    }

    /// Enqueues the jobs of this name, of every kind.
    pub fn enqueue_all_named(&self, key: &Key) {
        let named = self.controllers.iter().filter(|controller| controller.get(key).is_some());
        named.for_each(|controller| controller.enqueue(key.clone()));
    }

    /// The CAs that a TrainJob's pods need to report their progress. No job waits for them to exist.
    pub async fn progress_ca(&self) -> Option<Arc<str>> {
        self.rules.options.progress_ca_from.as_ref()?;
        self.webhook.first_attempt().await;
        self.webhook.get(&Key::default()).pop()?.ca_bundle.clone()
    }

    /// The cache of one kind of extra object, once its first list has succeeded or failed.
    pub async fn extras(self: &Arc<Self>, kind: ExtraKind) -> Arc<Cache<ExtraView>> {
        let start = || {
            let cache = Arc::new(Cache::new(resource_of(kind)));
            let watch = self.clone().watch_extras(cache.clone());
            tokio::spawn(self.driver.context.shutdown().clone().run_until_cancelled_owned(watch));
            cache
        };
        let cache = self.extras.lock().entry(kind).or_insert_with(start).clone();
        cache.first_attempt().await;
        cache
    }

    async fn watch_extras(self: Arc<Self>, cache: Arc<Cache<ExtraView>>) {
        // A kind that Slipway was never allowed to list affects only the jobs that need it.
        let require_once_listed = async {
            cache.synced().await;
            self.driver.require(&cache);
        };
        let watch = cache.watch(&self.driver.kube, label::JOB, |it| self.enqueue_owner(&it));
        tokio::join!(watch, require_once_listed);
    }
}

pub fn resource_of(kind: ExtraKind) -> ApiResource {
    let (group, version) = kind.api_version.rsplit_once('/').unwrap_or(("", kind.api_version));
    ApiResource::from_gvk_with_plural(
        &GroupVersion::gv(group, version).with_kind(kind.kind),
        kind.plural,
    )
}
