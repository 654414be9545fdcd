//! Runs the real driver and the real plan against a simulated API server.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use slipway_messages::internal::Report;
use slipway_reconcile::{
    ApiError, Backend, Key, KubeEvent, ObserveOnly, Pass, Reconciler, reconcile,
};
use slipway_resources::lifecycle::Attempt;
use slipway_resources::reason::Reason;
use slipway_resources::status::JobStatus;

use super::world::World;
use crate::memory::Memory;
use crate::observe::{JobView, PodView};
use crate::plan::{Action, Plan};

type Pods = BTreeMap<String, PodView>;

/// Removes the actions that a killed process does not get to take.
type Interrupt<'a> = &'a mut (dyn FnMut(&mut Vec<Action>) + Send);

struct Simulation<'a> {
    world: Mutex<&'a mut World>,
    cached_pods: &'a Pods,
    interrupt: Mutex<Interrupt<'a>>,
}

impl World {
    /// One pass from caches that are up to date.
    pub fn reconcile(&mut self) {
        self.reconcile_from(self.view.clone(), &self.pods.clone(), |_| ());
    }

    /// One pass from caches that may be stale.
    pub fn reconcile_from(
        &mut self,
        cached_job: JobView,
        cached_pods: &Pods,
        mut interrupt: impl FnMut(&mut Vec<Action>) + Send,
    ) {
        let simulation = Simulation {
            world: Mutex::new(self),
            cached_pods,
            interrupt: Mutex::new(&mut interrupt),
        };
        let mut pass = Pass {
            key: &Key::default(),
            namespace_uid: "",
            object: Arc::new(cached_job),
            // Plans use the world's own, which tests inspect.
            state: &mut Memory::default(),
        };
        let outcome = reconcile(&simulation, &simulation, &mut pass).now_or_never();
        outcome.expect("nothing in a simulation waits").unwrap();
    }
}

impl Reconciler for Simulation<'_> {
    type Object = JobView;
    type Observation = ();
    type Action = Action;
    type State = Memory;

    async fn observe(&self, _: &mut Pass<'_, Self>) -> anyhow::Result<()> {
        Ok(())
    }

    fn plan(&self, pass: &mut Pass<Self>, (): &(), _: Timestamp) -> Plan {
        let world = self.world.lock();
        let plan = world.plan_from(&pass.object, self.cached_pods);
        for action in &plan.actions {
            if let Action::CreatePod { slot, .. } = action {
                let name = world.job().pod_name(slot.replica(world.job()));
                assert!(!self.cached_pods.contains_key(&name), "a second pod for {name}");
            }
        }
        plan
    }

    fn is_safe_when_stale(action: &Action) -> bool {
        action.is_harmless()
    }

    async fn unfinished_pods(&self, _: &Pass<'_, Self>) -> anyhow::Result<usize> {
        Ok(self.world.lock().pods.values().filter(|pod| !pod.is_terminal()).count())
    }

    async fn act(
        &self,
        _: &mut Pass<'_, Self>,
        (): &(),
        mut actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        self.interrupt.lock()(&mut actions);
        actions.into_iter().for_each(|action| self.world.lock().act(action));
        Ok(())
    }

    fn report(&self, _: &JobView, _: Option<&()>) -> Option<Report> {
        unreachable!("only the real backend publishes reports")
    }

    fn manifest(&self, _: &Key, _: &JobView) -> Value {
        unreachable!("only the real backend publishes manifests")
    }

    fn observe_only(
        &self,
        _: &Key,
        _: &JobView,
        _: &ObserveOnly,
        _: &mut Memory,
    ) -> Option<JobView> {
        unreachable!("a simulation has no rival operator")
    }
}

impl Backend<Self> for Simulation<'_> {
    fn now(&self) -> Timestamp {
        self.world.lock().now
    }

    async fn latest_version(&self, _: &Pass<'_, Self>) -> Result<Option<u64>, ApiError> {
        Ok(Some(self.world.lock().view.meta.version))
    }

    async fn write_status(
        &self,
        pass: &Pass<'_, Self>,
        status: &JobStatus,
    ) -> Result<Option<Arc<JobView>>, ApiError> {
        let mut world = self.world.lock();
        if pass.object.meta.version != world.view.meta.version {
            return Ok(None);
        }
        world.write_status(status.clone());
        Ok(Some(Arc::new(world.view.clone())))
    }

    async fn set_aside(&self, _: &Pass<'_, Self>, why: Option<&str>) -> Result<(), ApiError> {
        panic!("the job cannot be read: {why:?}")
    }

    fn record(&self, _: &Pass<Self>, _: KubeEvent) {}

    fn report(&self, _: &Pass<Self>, (): &(), ended: &[Attempt]) {
        let mut world = self.world.lock();
        for it in ended.iter().filter(|it| it.reason == Reason::PodDeleted) {
            let is_ours = world.stopped.contains(&self.cached_pods[&it.pod].meta.uid);
            assert!(
                !is_ours,
                "our own deletion counts as a disruption: {it:?}\n{:?}",
                world.record()
            );
        }
        world.attempts.extend_from_slice(ended);
    }
}
