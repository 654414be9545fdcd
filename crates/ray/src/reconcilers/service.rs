//! The RayService reconciler.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_reconcile::{Key, ObserveOnly, Pass, Reconciler};
use slipway_resources::ray::{self, RayServiceStatus};

use crate::apply::{self, Apply};
use crate::dashboard::Dashboards;
use crate::engine::Engine;
use crate::memory::Memory;
use crate::observe::{ClusterView, ServiceView};
use crate::plan::{Action, Children, Plan};
use crate::service::{self, OwnedCluster};
use crate::{record, report};

pub struct ServiceReconciler {
    pub engine: Arc<Engine>,
    pub dashboards: Arc<Dashboards>,
}

pub struct Observation {
    clusters: Vec<OwnedCluster>,
    children: Children,
}

impl Reconciler for ServiceReconciler {
    type Object = ServiceView;
    type Observation = Observation;
    type Action = Action;
    type State = Memory;

    async fn observe(&self, pass: &mut Pass<'_, Self>) -> anyhow::Result<Observation> {
        let Key { namespace, name } = pass.key;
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
        let mut owned = clusters.cache.starting_with(&Key::new(namespace, &format!("{name}-")));
        owned.retain(|cluster| cluster.object.meta.is_owned_by(&service.meta.uid));
        let with_pods = |view: Arc<ClusterView>| OwnedCluster {
            pods: self.engine.pods_of(&view.object),
            observation: self.dashboards.observation(&view.object.key),
            view,
        };
        let clusters = owned.into_iter().map(with_pods).collect();
        Ok(Observation { clusters, children: self.engine.children_of(service) })
    }

    fn unreadable(&self, pass: &Pass<Self>, observation: &Observation) -> Option<Box<str>> {
        service::unreadable(&pass.object, &observation.clusters, &observation.children)
    }

    fn plan(
        &self,
        pass: &mut Pass<Self>,
        Observation { clusters, children }: &Observation,
        now: Timestamp,
    ) -> Plan<RayServiceStatus> {
        let refusal = pass.state.refusal.as_ref();
        let observed = service::Observed { view: &pass.object, clusters, children, refusal, now };
        service::plan(&observed, &mut pass.state.backoffs)
    }

    fn on_confirmed(
        &self,
        pass: &mut Pass<Self>,
        _: &ServiceView,
        _: &Observation,
        plan: &mut Plan<RayServiceStatus>,
    ) {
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
}
