//! The RayService reconciler.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_reconcile::after::Gate;
use slipway_reconcile::claim::{QueueSnapshot, QueueWatches};
use slipway_reconcile::{Change, Key, ObserveOnly, Pass, Reconciler};
use slipway_resources::ray::{self, RayServiceStatus};

use crate::apply::{self, Apply};
use crate::dashboard::Dashboards;
use crate::engine::Engine;
use crate::memory::Memory;
use crate::observe::{ClusterView, PodView, ServiceView};
use crate::plan::{Action, Children, Plan};
use crate::service::{self, OwnedCluster};
use crate::{queue, record, report};

pub struct ServiceReconciler {
    pub engine: Arc<Engine>,
    pub dashboards: Arc<Dashboards>,
    pub queues: Arc<QueueWatches>,
}

pub struct Observation {
    clusters: Vec<OwnedCluster>,
    leftovers: Vec<Arc<PodView>>,
    children: Children,
    gate: Option<Gate>,
    queues: QueueSnapshot,
}

impl Reconciler for ServiceReconciler {
    type Object = ServiceView;
    type Observation = Observation;
    type Action = Action;
    type State = Memory;

    async fn observe(&self, pass: &mut Pass<'_, Self>) -> anyhow::Result<Observation> {
        let namespace = &pass.key.namespace;
        let ServiceView { object: service, status, .. } = &*pass.object;
        let clusters = &self.engine.clusters;
        // A cluster that the status names may exist although the cache lacks it.
        for slot in [&status.active_service_status, &status.pending_service_status] {
            let key = Key::new(namespace, &slot.ray_cluster_name);
            if ray::is_object_name(&key.name) && clusters.get(&key).is_none() {
                let found = clusters.api(&key).get(&key.name).await?;
                let found = found.and_then(|found| clusters.cache.insert(found));
                found.iter().for_each(|cluster| self.engine.on_cluster(cluster));
            }
        }
        let mut queues =
            self.queues.snapshot(&clusters.driver, namespace, &service.meta.uid).await?;
        queues.kueue = queues.kueue.for_own_kind(&service.labels);
        let with_pods = |view: Arc<ClusterView>| OwnedCluster {
            pods: self.engine.pods_of(&view.object),
            observation: self.dashboards.observation(&view.object.key),
            view,
        };
        let owned = self.engine.clusters_of(service);
        // A cluster that has been orphaned holds a claim of its own.
        let is_left = |key: &Key| {
            owned.iter().all(|it| it.object.key != *key)
                && clusters.get(key).is_none_or(|it| it.object.meta.is_owned_by(&service.meta.uid))
        };
        let gone = granted_clusters(&pass.object).filter(is_left);
        let leftovers = gone.flat_map(|key| self.engine.pods.get(&key)).collect();
        let clusters = owned.into_iter().map(with_pods).collect();
        let question = service::question(&pass.object);
        let gate = self.engine.services.gate(pass.key, &pass.object, question).await?;
        Ok(Observation {
            clusters,
            leftovers,
            children: self.engine.children_of(service),
            gate,
            queues,
        })
    }

    fn unreadable(&self, pass: &Pass<Self>, observation: &Observation) -> Option<Box<str>> {
        service::unreadable(&pass.object, &observation.clusters, &observation.children)
    }

    fn plan(
        &self,
        pass: &mut Pass<Self>,
        Observation { clusters, leftovers, children, gate, queues }: &Observation,
        now: Timestamp,
    ) -> Plan<RayServiceStatus> {
        let refusal = pass.state.refusal.as_ref();
        let (view, gate) = (&pass.object, gate.as_ref());
        let observed =
            service::Observed { view, clusters, leftovers, children, gate, queues, refusal, now };
        service::plan(&observed, &mut pass.state.backoffs)
    }

    async fn unfinished_pods(&self, pass: &Pass<'_, Self>) -> anyhow::Result<usize> {
        let mut count = 0;
        for key in granted_clusters(&pass.object) {
            let cluster = self.engine.clusters.get(&key);
            let cluster = cluster.as_ref().map(|it| &it.object.meta);
            if cluster.is_none_or(|it| it.is_owned_by(&pass.object.object.meta.uid)) {
                let is_its = |pod: &PodView| cluster.is_none_or(|it| pod.meta.is_owned_by(&it.uid));
                let pods = self.engine.list_pods(&key).await?;
                let pods = pods.iter().filter(|pod| pod.cluster == key && is_its(pod));
                count += pods.filter(|pod| !pod.is_terminal).count();
            }
        }
        Ok(count)
    }

    fn on_confirmed(
        &self,
        pass: &mut Pass<Self>,
        before: &ServiceView,
        _: &Observation,
        plan: &mut Plan<RayServiceStatus>,
    ) {
        // The watch does not notify of our own writes.
        if pass.object.claim() != before.claim() {
            self.engine.enqueue_clusters_of(&pass.object.object);
            plan.requeue_at(Timestamp::MIN);
        }
        apply::clear_obsolete_refusal(plan, pass.state);
    }

    async fn act(
        &self,
        pass: &mut Pass<'_, Self>,
        _: &Observation,
        actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        Apply { engine: &self.engine, object: &pass.object.object }.act(actions, pass.state).await
    }

    fn report(&self, view: &ServiceView, _: Option<&Observation>) -> Option<Report> {
        report::of(view)
    }

    fn manifest(&self, _: &Key, view: &ServiceView) -> Value {
        report::redacted(view)
    }

    fn observe_only(
        &self,
        _: &Key,
        view: &ServiceView,
        _: &ObserveOnly,
        memory: &mut Memory,
    ) -> Option<ServiceView> {
        Some(record::observe(view, &mut memory.observed_record))
    }

    fn on_change(&self, change: &Change<ServiceView>) {
        if change.gone {
            self.queues.forget(&change.object.object.meta.uid);
        }
        self.engine.enqueue_clusters_of(&change.object.object);
    }
}

fn granted_clusters(service: &ServiceView) -> impl Iterator<Item = Key> {
    let Key { namespace, name } = &service.object.key;
    let names = queue::granted_clusters(name, service.claim()).into_iter();
    names.filter(|name| ray::is_object_name(name)).map(|name| Key::new(namespace, &name))
}
