//! The RayCluster reconciler. Its leader also polls the heads' dashboards and looks up warnings.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_reconcile::claim::{QueueSnapshot, QueueWatches};
use slipway_reconcile::{
    ApiError, Change, Key, ObserveOnly, Pass, RawObject, Reconciler, slow_start,
};
use slipway_resources::ray::RayClusterStatus;
use slipway_runtime::Term;

use crate::apply::{self, Apply};
use crate::dashboard::Dashboards;
use crate::engine::Engine;
use crate::memory::Memory;
use crate::observe::{ClusterView, PodView, RayObject};
use crate::plan::{Action, Children, Plan};
use crate::queue::{self, Share};
use crate::render::ParsedCluster;
use crate::{cluster, record, report, unwatched};

/// A poll only waits on a socket, so those that hang leave room for all others.
pub const CONCURRENT_POLLS: usize = 4096;
/// Few, so that they leave most requests to the passes.
const CONCURRENT_WARNING_LOOKUPS: usize = 4;
/// How soon to try again to write a record that an outdated CRD has dropped.
const PRUNED_RECORD_RETRY: SignedDuration = SignedDuration::from_mins(5);

pub struct ClusterReconciler {
    pub engine: Arc<Engine>,
    pub dashboards: Arc<Dashboards>,
    pub queues: Arc<QueueWatches>,
    pub domain: String,
}

pub struct Observation {
    pods: Vec<Arc<PodView>>,
    children: Children,
    shares_storage: bool,
    queues: QueueSnapshot,
    share: Share,
}

impl Reconciler for ClusterReconciler {
    type Object = ClusterView;
    type Observation = Observation;
    type Action = Action;
    type State = Memory;

    async fn observe(&self, pass: &mut Pass<'_, Self>) -> anyhow::Result<Observation> {
        let cluster = &pass.object.object;
        unwatched::recover(&self.engine, &pass.object).await?;
        pass.state.last_warning = self.engine.pod_facts.get(cluster).last_warning;
        let (driver, namespace) = (&self.engine.clusters.driver, &cluster.key.namespace);
        let mut queues = self.queues.snapshot(driver, namespace, &cluster.meta.uid).await?;
        queues.kueue = queues.kueue.for_own_kind(&cluster.labels);
        Ok(Observation {
            queues,
            share: self.share(&pass.object),
            pods: self.engine.pods_of(cluster),
            children: self.engine.children_of(cluster),
            shares_storage: cluster.meta.deleting && self.shares_storage(cluster),
        })
    }

    fn unreadable(&self, pass: &Pass<Self>, observation: &Observation) -> Option<Box<str>> {
        cluster::unreadable(&pass.object, &observation.pods, &observation.children)
    }

    fn plan(
        &self,
        pass: &mut Pass<Self>,
        observation: &Observation,
        now: Timestamp,
    ) -> Plan<RayClusterStatus> {
        let observed = cluster::Observed {
            view: &pass.object,
            pods: &observation.pods,
            children: &observation.children,
            shares_storage: observation.shares_storage,
            queues: &observation.queues,
            share: &observation.share,
            domain: &self.domain,
            now,
        };
        cluster::plan(&observed, pass.state)
    }

    async fn unfinished_pods(&self, pass: &Pass<'_, Self>) -> anyhow::Result<usize> {
        let pods = self.engine.list_pods(pass.key).await?;
        let own = pods.iter().filter(|pod| pod.meta.is_owned_by(&pass.object.object.meta.uid));
        Ok(own.filter(|pod| !pod.is_terminal).count())
    }

    /// Under no queue only history needs a cluster's record, so an outdated CRD must not keep it from
    /// its pods.
    fn on_record_pruned(
        &self,
        pass: &mut Pass<Self>,
        plan: &mut Plan<RayClusterStatus>,
    ) -> anyhow::Result<()> {
        tracing::warn!(cluster = %pass.key, "no history: the CRD drops status.slipway; apply `slipway crds`");
        let until = Timestamp::now() + PRUNED_RECORD_RETRY;
        pass.state.omit_record_until = Some(until);
        plan.requeue_at(until);
        Ok(())
    }

    fn on_confirmed(
        &self,
        pass: &mut Pass<Self>,
        before: &ClusterView,
        _: &Observation,
        plan: &mut Plan<RayClusterStatus>,
    ) {
        // The watch does not notify of our own writes.
        if pass.object.object.meta.version != before.object.meta.version {
            self.engine.enqueue_users_of(&pass.object);
        }
        if pass.object.claim() != before.claim() {
            plan.requeue_at(Timestamp::MIN);
        }
        apply::clear_obsolete_refusal(plan, pass.state);
    }

    async fn act(
        &self,
        pass: &mut Pass<'_, Self>,
        observation: &Observation,
        mut actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        let creates = |action: &Action| matches!(action, Action::CreatePods(_));
        if actions.iter().any(creates) && self.is_share_stale(&pass.object, observation).await? {
            actions.retain(|action| !creates(action));
        }
        Apply { engine: &self.engine, object: &pass.object.object }.act(actions, pass.state).await
    }

    fn report(&self, view: &ClusterView, _: Option<&Observation>) -> Option<Report> {
        report::of(view)
    }

    fn manifest(&self, _: &Key, view: &ClusterView) -> Value {
        report::redacted(view)
    }

    fn observe_only(
        &self,
        _: &Key,
        view: &ClusterView,
        _: &ObserveOnly,
        memory: &mut Memory,
    ) -> Option<ClusterView> {
        view.is_bare().then(|| record::observe(view, &mut memory.observed_record))
    }

    fn on_change(&self, change: &Change<ClusterView>) {
        if change.gone {
            self.engine.pod_facts.forget(&change.object.object);
            self.queues.forget(&change.object.object.meta.uid);
        }
        self.engine.on_cluster(&change.object);
    }

    async fn lead(&self, _: &Term) {
        let Engine { clusters, poll_queue, warning_queue, .. } = &*self.engine;
        self.dashboards.forget_all();
        let poll = |key| {
            let engine = self.engine.clone();
            let dashboards = self.dashboards.clone();
            async move { Ok(dashboards.poll(&engine, &key).await) }
        };
        let look_up = |key| {
            let engine = self.engine.clone();
            async move {
                look_up_warning(&engine, key).await;
                Ok(None)
            }
        };
        let poll_all = || clusters.cache.keys().into_iter().for_each(|key| poll_queue.enqueue(key));
        tokio::join!(
            poll_queue.run(CONCURRENT_POLLS, || clusters.cache.keys(), poll),
            warning_queue.run(CONCURRENT_WARNING_LOOKUPS, Vec::new, look_up),
            clusters.on_ownership_change(poll_all),
        );
    }
}

impl ClusterReconciler {
    fn share(&self, ClusterView { object, service, job, .. }: &ClusterView) -> Share {
        let Engine { services, jobs, .. } = &*self.engine;
        match (service, job) {
            (Some(key), _) => Share::of_service(object, services.get(key).as_deref()),
            (_, Some(key)) => match Share::of_job(object, jobs.get(key).as_deref()) {
                Share::Of { .. } if jobs.observe_only().is_some() => Share::Unlimited,
                share => share,
            },
            (None, None) => Share::Own,
        }
    }

    /// Confirming a plan proves only the cluster current, so its owner's grant is read afresh.
    async fn is_share_stale(
        &self,
        cluster: &ClusterView,
        Observation { queues, share, .. }: &Observation,
    ) -> Result<bool, ApiError> {
        let Share::Of { grant: Some(grant), .. } = share else { return Ok(false) };
        let (api, name) = match (&cluster.service, &cluster.job) {
            _ if !queue::is_covered(queues) => return Ok(false),
            (Some(key), _) => (self.engine.services.api(key), &key.name),
            (_, Some(key)) => (self.engine.jobs.api(key), &key.name),
            (None, None) => return Ok(false),
        };
        let Some(owner) = api.get::<RawObject<IgnoredAny, Value>>(name).await? else {
            return Ok(true);
        };
        let latest = &owner.status["slipway"]["claim"]["grant"];
        let is_closed = !latest["closedAt"].is_null();
        Ok(latest["number"] != grant.number || is_closed != grant.closed_at.is_some())
    }

    /// Whether an orphaned head, or another cluster of the namespace, has the same keys in Redis.
    fn shares_storage(&self, cluster: &RayObject) -> bool {
        let storage = |of: &RayObject| ParsedCluster::read(of)?.storage();
        let Some(own) = storage(cluster) else { return false };
        let has_head = |of: &RayObject| self.engine.pods.get(&of.key).iter().any(|pod| pod.is_head);
        let all = self.engine.clusters.cache.starting_with(&Key::new(&cluster.key.namespace, ""));
        let mut users =
            all.iter().map(|it| &it.object).filter(|it| !it.meta.deleting || has_head(it));
        users.any(|user| storage(user).as_ref() == Some(&own))
    }
}

/// Looks up the kubelet's warnings about the pod that the cluster waits for.
async fn look_up_warning(engine: &Engine, key: Key) -> Option<()> {
    let pod = engine.pod_facts.get(&engine.clusters.get(&key)?.object).last_warning?.pod;
    let warning = slow_start::last_warning(&engine.kube, &key.namespace, &pod).await;
    engine.pod_facts.edit(&engine.clusters.get(&key)?.object, |facts| {
        if let Some(last) = facts.last_warning.as_mut().filter(|last| last.pod.uid == pod.uid) {
            last.warning = warning.as_ref().map(ToString::to_string);
        }
    });
    engine.clusters.enqueue(key);
    Some(())
}
