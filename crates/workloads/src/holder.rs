//! The reconciler of Workloads, which holds work that Slipway does not run.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::core::ApiResource;
use parking_lot::Mutex;
use serde_json::{Value, json};
use slipway_messages::internal::Report;
use slipway_reconcile::claim::QueueWatches;
use slipway_reconcile::{
    ApiError, Controller, Driver, Key, Manager, Meta, ObserveOnly, Owner, Pass, Reconciler, State,
    View,
};
use slipway_resources::lifecycle::Attempt;
use slipway_resources::workload;
use slipway_runtime::{Context, Term};
use tokio::sync::watch;

use crate::members::{Index, Member, Members};
use crate::plan::{self, Action, Observation, Plan};
use crate::tracker::new_workload;
use crate::view::WorkloadView;
use crate::{PodView, Settings, Tracker};

const MAX_REQUESTS_IN_FLIGHT: usize = 32;
const CONCURRENT_ACTIONS: usize = 16;
/// The garbage collector deletes a Workload a little before it deletes its owner's pods.
const RECREATE_AFTER: Duration = Duration::from_secs(3);

pub struct Holder {
    pub(crate) driver: Arc<Driver>,
    pub(crate) tracker: Arc<Tracker>,
    pub(crate) settings: Settings,
    pub(crate) serves_webhook: bool,
    pub(crate) controller: Arc<Controller<WorkloadView>>,
    pub(crate) queues: QueueWatches,
    pub(crate) index: Mutex<Index>,
    /// Whether the index has every member that existed at the start of this term.
    pub(crate) is_listed: watch::Sender<bool>,
    deleted: Mutex<HashMap<Key, Instant>>,
}

#[derive(Default)]
pub(crate) struct NoState;

impl State for NoState {
    fn is_empty(&self) -> bool {
        true
    }
}

/// Keeps the reconciler's types out of the crate's API.
struct Workloads(Arc<Holder>);

impl Holder {
    pub async fn new(
        context: &Context,
        tracker: Arc<Tracker>,
        settings: Settings,
        serves_webhook: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let driver = Driver::new(context, "workloads", MAX_REQUESTS_IN_FLIGHT).await?;
        Ok(Arc::new(Self {
            controller: Controller::new(&driver, workload::api_resource(), "workloads"),
            driver,
            tracker,
            settings,
            serves_webhook,
            queues: QueueWatches::default(),
            index: Mutex::default(),
            is_listed: watch::Sender::new(false),
            deleted: Mutex::default(),
        }))
    }

    /// Runs until shutdown.
    pub async fn run(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut manager = Manager::new(&self.driver);
        manager.reconcile("slipway-workloads", &self.controller, Arc::new(Workloads(self.clone())));
        let is_active =
            |it: &WorkloadView| it.status.slipway.as_ref().is_none_or(|it| !it.phase.is_finished());
        self.queues.start(&mut manager, std::slice::from_ref(&self.controller), is_active);
        manager.run().await
    }

    async fn members(&self, key: &Key) -> Members {
        let _ = self.is_listed.subscribe().wait_for(|is_listed| *is_listed).await;
        self.index.lock().members(key)
    }

    /// Creates a Workload with its first request for quota in it, which spares a pod one write's wait.
    async fn create(&self, key: &Key) -> anyhow::Result<()> {
        let members = self.members(key).await;
        let Some(ancestry) = members.ancestry().filter(|_| members.has_work()).cloned() else {
            return Ok(());
        };
        let top = &ancestry.top;
        let is_leaving = |meta: &Meta| meta.deleting;
        let metas = members.pods.iter().map(|pod| &pod.meta);
        if metas.chain(members.jobs.iter().map(|job| &job.view.meta)).all(is_leaving) {
            return Ok(());
        }
        let deleted_at = self.deleted.lock().get(key).copied();
        if let Some(left) = deleted_at.and_then(|at| RECREATE_AFTER.checked_sub(at.elapsed())) {
            tokio::time::sleep(left).await;
            self.controller.enqueue(key.clone());
            return Ok(());
        }
        let is_own_top = members.pods.iter().any(|pod| pod.meta.uid == top.uid);
        if !is_own_top && !top.is_pod_group() {
            let owner = self.tracker.owners.latest(&key.namespace, top).await?;
            if owner.is_none_or(|owner| owner.is_deleting) {
                return self.retrack(key, members).await;
            }
        }

        let now = Timestamp::now();
        let owner = Some(Owner::default());
        let blank = WorkloadView {
            meta: Meta { version: members.version(), owner, ..Meta::default() },
            subject: top.clone(),
            labels: ancestry.labels.clone(),
            created_at: now,
            ..WorkloadView::default()
        };
        let queues = self.queues.snapshot(&self.driver, &key.namespace, "").await?;
        let mut object = new_workload(&ancestry);
        object["status"] =
            json!(plan::plan(&blank, &Observation::new(members, queues), now).status);
        match self.controller.api(key).create(&object).await {
            Err(error) if error.is_already_exists() => {}
            created => {
                self.controller.cache.insert(created?);
                self.controller.enqueue(key.clone());
            }
        }
        Ok(())
    }

    /// Reads again whose the pods are, since an owner further up has left them orphans.
    async fn retrack(&self, key: &Key, members: Members) -> anyhow::Result<()> {
        self.tracker.owners.forget_all();
        let resource = ApiResource::erase::<Pod>(&());
        let pods = self.driver.kube.objects(&resource, &key.namespace);
        for known in members.pods.iter().filter(|pod| !pod.meta.deleting) {
            let Some((_, pod)) = pods.get(&known.meta.name).await?.and_then(PodView::read) else {
                continue;
            };
            let moved = self.tracker.track(pod, Some(&known.ancestry), true).await?;
            if let Some(pod) = moved.filter(|pod| pod.ancestry.top != known.ancestry.top) {
                self.change(|index| index.update(Member::Pod(pod.into())));
            }
        }
        // Until its members have gone or moved, the driver tries again.
        anyhow::ensure!(!self.members(key).await.has_work(), "the owner of its pods is going");
        Ok(())
    }
}

impl Reconciler for Workloads {
    type Object = WorkloadView;
    type Observation = Observation;
    type Action = Action;
    type State = NoState;

    async fn observe(&self, pass: &mut Pass<'_, Self>) -> anyhow::Result<Observation> {
        let Holder { driver, queues, .. } = &*self.0;
        let members = self.0.members(pass.key).await;
        let queues = queues.snapshot(driver, &pass.key.namespace, &pass.object.subject.uid).await?;
        Ok(Observation::new(members, queues))
    }

    fn plan(&self, pass: &mut Pass<Self>, observation: &Observation, now: Timestamp) -> Plan {
        match pass.object.meta.deleting {
            true => Plan::new(pass.object.status.clone()),
            false => plan::plan(&pass.object, observation, now),
        }
    }

    async fn act(
        &self,
        pass: &mut Pass<'_, Self>,
        _: &Observation,
        actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        let requests =
            Vec::from_iter(actions.into_iter().map(|it| self.0.take(pass.key, &pass.object, it)));
        let outcomes: Vec<Result<(), ApiError>> =
            stream::iter(requests).buffer_unordered(CONCURRENT_ACTIONS).collect().await;
        // The watch brings the newer version of an object that has changed.
        let failure = outcomes.into_iter().filter_map(Result::err).find(|error| !error.is_stale());
        let Some(error) = failure else { return Ok(()) };
        let message = format!("A pod or Job waits, as it cannot be changed: {error}");
        let event = slipway_reconcile::KubeEvent::warning("UpdateRefused", message);
        self.0.controller.record_on(pass.key, &pass.object, event);
        Err(error.into())
    }

    fn report(&self, workload: &WorkloadView, _: Option<&Observation>) -> Option<Report> {
        workload.report()
    }

    /// Slipway keeps no spec of work that it does not run.
    fn manifest(&self, key: &Key, workload: &WorkloadView) -> Value {
        let subject = &workload.subject;
        let metadata =
            json!({"namespace": key.namespace, "name": subject.name, "labels": workload.labels});
        json!({"apiVersion": subject.api_version, "kind": subject.kind, "metadata": metadata})
    }

    fn observe_only(
        &self,
        _: &Key,
        _: &WorkloadView,
        _: &ObserveOnly,
        _: &mut NoState,
    ) -> Option<WorkloadView> {
        None
    }

    async fn clean_up(
        &self,
        key: &Key,
        workload: Option<&WorkloadView>,
        _: &mut NoState,
    ) -> anyhow::Result<()> {
        if workload.is_none() { self.0.create(key).await } else { Ok(()) }
    }

    fn on_deleted(&self, key: &Key, workload: &WorkloadView) -> Vec<Attempt> {
        self.0.queues.forget(&workload.subject.uid);
        let mut deleted = self.0.deleted.lock();
        deleted.retain(|_, at| at.elapsed() < RECREATE_AFTER);
        deleted.insert(key.clone(), Instant::now());
        Vec::new()
    }

    async fn lead(&self, _: &Term) {
        tokio::join!(self.0.watch_members(), self.0.register_webhooks());
    }
}
