//! What a kind of work supplies to the driver.

use std::future::{Future, ready};
use std::sync::Arc;

use jiff::Timestamp;
use kube::core::ApiResource;
use serde::Serialize;
use serde_json::Value;
use slipway_messages::internal::{Identity, Report};
use slipway_resources::lifecycle::Attempt;
use slipway_resources::workload::Subject;
use slipway_runtime::Term;

use super::plan::Plan;
use super::suspension::Suspension;
use crate::{Change, Key, ObserveOnly, View};

/// The view of a kind whose status a reconciler writes.
pub trait Work: View<Status: Serialize + PartialEq + Sync> {
    /// False if the status is written with the rest of the object.
    const HAS_STATUS_SUBRESOURCE: bool = true;

    /// What reports, decisions and history name in place of the object, if it stands for another.
    fn subject(&self) -> Option<&Subject> {
        None
    }

    /// The UID by which reports, decisions and history know the object.
    fn reported_uid(&self) -> &str {
        self.subject().map_or(&self.meta().uid, |subject| &subject.uid)
    }

    /// The name of the object that a message is about, if that may be one of `resource`.
    fn name_in(about: &Identity, resource: &ApiResource) -> Option<String> {
        let is_ours = about.api_version == resource.api_version && about.kind == resource.kind;
        is_ours.then(|| about.name.clone())
    }

    fn generation(&self) -> i64;

    fn status(&self) -> &Self::Status;

    /// Whether the status has Slipway's record, `status.slipway`.
    fn has_record(status: &Self::Status) -> bool;

    /// Whether the object has the `SetAside` condition.
    fn is_set_aside(&self) -> bool;

    /// Given by a kind whose `suspend` the driver lifts for a queue, along with whether the object
    /// has a record or is known to have had one.
    fn suspension(&self) -> Option<(Suspension, bool)> {
        None
    }
}

/// What one pass over an object leaves in memory for the next. It is dropped with the object and
/// with the Lease, so no outcome may depend on it.
pub trait State: Default + Send + Sync {
    /// An empty state is not kept, so that an idle object costs no memory.
    fn is_empty(&self) -> bool;
}

/// One pass over one object.
pub struct Pass<'a, R: Reconciler> {
    pub key: &'a Key,
    /// Empty if the namespace is gone.
    pub namespace_uid: &'a str,
    /// From the cache until the plan is confirmed, and then with the plan's status.
    pub object: Arc<R::Object>,
    pub state: &'a mut R::State,
}

type PlanOf<R> = Plan<<<R as Reconciler>::Object as View>::Status, <R as Reconciler>::Action>;

/// The driver calls [`observe`](Self::observe), [`plan`](Self::plan) and [`act`](Self::act) in
/// turn, never for one key twice at once, and only while it holds the Lease. A pass that fails
/// is retried with back-off.
pub trait Reconciler: Sized + Send + Sync {
    type Object: Work;
    /// All that a plan depends on, besides the object, the state and the time.
    type Observation: Send + Sync;
    type Action: Send + Sync;
    type State: State;

    const CONCURRENT_PASSES: usize = 32;

    /// Gathers the object's children, from caches wherever it can.
    fn observe(
        &self,
        pass: &mut Pass<Self>,
    ) -> impl Future<Output = anyhow::Result<Self::Observation>> + Send;

    /// Does no I/O and reads no clock.
    fn plan(
        &self,
        pass: &mut Pass<Self>,
        observation: &Self::Observation,
        now: Timestamp,
    ) -> PlanOf<Self>;

    /// Takes the actions of a confirmed plan, of which there is at least one. Another pass follows
    /// at once.
    fn act(
        &self,
        pass: &mut Pass<Self>,
        observation: &Self::Observation,
        actions: Vec<Self::Action>,
    ) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// The object's state for history, or `None` if it has no record. The driver fills in which
    /// object and version it is about. There is an observation only within a pass.
    fn report(
        &self,
        object: &Self::Object,
        observation: Option<&Self::Observation>,
    ) -> Option<Report>;

    /// What was submitted, without credentials.
    fn manifest(&self, key: &Key, object: &Self::Object) -> Value;

    /// Called in place of a pass while Slipway only observes the kind. Returns the object to
    /// report: a copy with a record made from its conditions. Nothing may be written.
    fn observe_only(
        &self,
        key: &Key,
        object: &Self::Object,
        why: &ObserveOnly,
        state: &mut Self::State,
    ) -> Option<Self::Object>;

    /// Why a child that the plan needs cannot be read. The object is then set aside, as it is
    /// without being observed if it cannot be read itself.
    fn unreadable(&self, _: &Pass<Self>, _: &Self::Observation) -> Option<Box<str>> {
        None
    }

    /// Whether the action is right however stale the object is, and so needs no confirming.
    fn is_safe_when_stale(_: &Self::Action) -> bool {
        false
    }

    /// Counts with an uncached list, unless the cache is known to lack none of the pods. A
    /// reconciler that sets [`Plan::max_unfinished_pods`] needs it.
    fn unfinished_pods(
        &self,
        _: &Pass<Self>,
    ) -> impl Future<Output = anyhow::Result<usize>> + Send {
        ready(Err(anyhow::anyhow!("this reconciler cannot count its pods")))
    }

    /// Called when an outdated CRD has dropped `status.slipway` from the written status. An error
    /// ends the pass, which is right wherever actions rely on the record.
    fn on_record_pruned(&self, _: &mut Pass<Self>, _: &mut PlanOf<Self>) -> anyhow::Result<()> {
        anyhow::bail!("the CRD drops status.slipway: run `slipway crds | kubectl apply -f -`")
    }

    /// Called once the plan is confirmed, before the report and the actions. `before` is the
    /// object that the plan was made from.
    fn on_confirmed(
        &self,
        _: &mut Pass<Self>,
        _before: &Self::Object,
        _: &Self::Observation,
        _: &mut PlanOf<Self>,
    ) {
    }

    /// Looks after children that may outlive the object. It runs before each pass, and also for a
    /// key whose object is gone, but never under `--observe`. Its failure does not stop the pass.
    fn clean_up(
        &self,
        _: &Key,
        _: Option<&Self::Object>,
        _: &mut Self::State,
    ) -> impl Future<Output = anyhow::Result<()>> + Send {
        ready(Ok(()))
    }

    /// The keys of all children that [`clean_up`](Self::clean_up) may have to look after.
    fn child_keys(&self) -> Vec<Key> {
        Vec::new()
    }

    /// Called from the object's watch, on a standby too, and must not block.
    fn on_change(&self, _: &Change<Self::Object>) {}

    /// Like [`on_change`](Self::on_change), for an object that is gone. Returns the attempts that
    /// the deletion cut short, which go with the last report.
    fn on_deleted(&self, _: &Key, _: &Self::Object) -> Vec<Attempt> {
        Vec::new()
    }

    /// Starts before the first pass of a term as leader, and is dropped when the term ends.
    fn lead(&self, _: &Term) -> impl Future<Output = ()> + Send {
        ready(())
    }
}
