//! Runs a service: its watches on every replica, and its reconcilers on the holders of the Leases.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, join_all, try_join_all};
use slipway_messages::internal::Identity;
use slipway_runtime::Term;

use super::Driver;
use super::controller::Controller;
use super::reconciler::Reconciler;
use super::runner::Runner;
use crate::{Cache, Change, View};

type Callback<'a, T> = Box<dyn Fn(&T) + Send + Sync + 'a>;

pub struct Manager<'a> {
    pub(crate) driver: &'a Driver,
    /// They run on a standby too, so that it can take over at once.
    tasks: Vec<BoxFuture<'a, ()>>,
    /// No Lease is contended for until these have completed.
    caches_synced: Vec<BoxFuture<'a, ()>>,
    leases: BTreeMap<String, Vec<Leader<'a>>>,
    on_namespace: Callback<'a, str>,
    on_stored: Vec<Callback<'a, Identity>>,
}

/// One reconciler's part under a Lease.
struct Leader<'a> {
    synced: BoxFuture<'a, ()>,
    lead: Box<dyn Fn(Term) -> BoxFuture<'a, ()> + Send + Sync>,
}

impl<'a> Manager<'a> {
    pub fn new(driver: &'a Driver) -> Self {
        Self {
            driver,
            tasks: Vec::new(),
            caches_synced: Vec::new(),
            leases: BTreeMap::new(),
            on_namespace: Box::new(|_| ()),
            on_stored: Vec::new(),
        }
    }

    /// Watches the controller's kind, and runs the reconciler while this process holds `lease`.
    /// A kind whose CRD is not installed holds up only the kinds that share its Lease.
    pub fn reconcile<R: Reconciler + 'static>(
        &mut self,
        lease: &str,
        controller: &'a Arc<Controller<R::Object>>,
        reconciler: Arc<R>,
    ) {
        let runner = Runner::new(controller.clone(), reconciler);
        let watcher = runner.clone();
        self.driver.require(&controller.cache);
        self.spawn(controller.cache.watch(&self.driver.kube, "", move |it| watcher.on_change(it)));
        self.on_stored.push(Box::new(|object| {
            controller.key_of(object).into_iter().for_each(|key| controller.enqueue(key));
        }));
        let synced = async {
            controller.ownership.decided().await;
            controller.cache.synced().await;
        };
        self.leases.entry(lease.to_owned()).or_default().push(Leader {
            synced: synced.boxed(),
            lead: Box::new(move |term| runner.clone().lead(term).boxed()),
        });
    }

    /// Keeps a cache of the objects that match `labels`. `notify` must not block.
    pub fn watch<T: View>(
        &mut self,
        cache: &'a Cache<T>,
        labels: impl Into<String>,
        notify: impl Fn(Change<T>) + Send + 'a,
    ) {
        let kube = &self.driver.kube;
        let labels = labels.into();
        self.wait_for(cache);
        self.spawn(async move { cache.watch(kube, &labels, notify).await });
    }

    /// Makes readiness and the first pass wait for a cache whose watch the caller spawns.
    pub fn wait_for<T: View>(&mut self, cache: &'a Cache<T>) {
        self.driver.require(cache);
        self.caches_synced.push(cache.synced_or_absent().boxed());
    }

    /// Makes the first pass wait for anything else that plans depend on.
    pub fn wait_until(&mut self, synced: impl Future<Output = ()> + Send + 'a) {
        self.caches_synced.push(synced.boxed());
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'a) {
        self.tasks.push(task.boxed());
    }

    /// Calls `notify` with the name of each namespace that changes.
    pub fn on_namespace_change(&mut self, notify: impl Fn(&str) + Send + Sync + 'a) {
        self.on_namespace = Box::new(notify);
    }

    /// Runs until shutdown, and releases the Leases. It needs neither NATS nor Postgres to be up.
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { driver, tasks, caches_synced, leases, on_namespace, on_stored } = self;
        let Driver { context, kube, namespaces, reporter, predecessors, .. } = driver;
        driver.require(namespaces.cache());
        let required = driver.required.clone();
        context.ready_when(driver.service, move || {
            std::future::ready(required.lock().iter().try_for_each(|watch| watch.readiness()))
        });

        let caches_synced = join_all(caches_synced).shared();
        let contend = async |(lease, leaders): (String, Vec<Leader<'a>>)| {
            let (synced, leads): (Vec<_>, Vec<_>) =
                leaders.into_iter().map(|leader| (leader.synced, leader.lead)).unzip();
            let synced = futures::future::join(caches_synced.clone(), join_all(synced));
            if context.shutdown().run_until_cancelled(synced).await.is_none() {
                return Ok(());
            }
            let work = |term: Term| join_all(leads.iter().map(|lead| lead(term.clone())));
            context.lead(&lease, |term| work(term).map(|_| Ok(()))).await
        };
        let contenders: Vec<_> = leases.into_iter().map(|lease| contend(lease).boxed()).collect();
        let reports = reporter.run(|object| on_stored.iter().for_each(|notify| notify(object)));
        // Only the contenders return without an error, and only on shutdown.
        tokio::select! {
            result = try_join_all(contenders) => result.map(drop),
            result = reports => result,
            _ = join_all(tasks) => Ok(()),
            () = predecessors.run(kube, context.bus()) => Ok(()),
            () = namespaces.watch(kube, on_namespace) => Ok(()),
        }
    }
}
