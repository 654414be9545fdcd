//! A RayService's plan: a pure function of the service, its clusters, the last poll of each
//! cluster's dashboard, and the time.

mod after;
mod clusters;
mod health;
mod queue;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use slipway_reconcile::Meta;
use slipway_reconcile::after::Gate;
use slipway_reconcile::claim::QueueSnapshot;
use slipway_resources::claim::Cause;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{self, RayRecord, RayServiceSpec, RayServiceStatus, annotation};

pub use self::after::question;
use crate::backoff::{Backoffs, Instance};
use crate::observe::{
    ClusterView, PodView, RayObject, ServeObservation, ServiceView, config_id, current_head,
    own_annotation,
};
use crate::plan::{Action, Children, Patch, Plan, Refusal};
use crate::record::{self, Reason, State};

/// KubeRay adds this finalizer. Slipway only removes it, from services that it has taken over.
const KUBERAY_FINALIZER: &str = "ray.io/rayservice-finalizer";

pub struct Observed<'a> {
    pub view: &'a ServiceView,
    pub clusters: &'a [OwnedCluster],
    /// The pods of clusters that have gone, and that its grant has roles for.
    pub leftovers: &'a [Arc<PodView>],
    pub children: &'a Children,
    /// `None` unless the service waits for a predecessor.
    pub gate: Option<&'a Gate>,
    pub queues: &'a QueueSnapshot,
    /// Why the API server refused the last plan.
    pub refusal: Option<&'a Refusal>,
    pub now: Timestamp,
}

/// Why no plan can be made from the service and what it owns.
pub fn unreadable(
    view: &ServiceView,
    clusters: &[OwnedCluster],
    children: &Children,
) -> Option<Box<str>> {
    let clusters = clusters.iter().filter(|cluster| !cluster.object().meta.deleting);
    let pods = clusters.clone().flat_map(|cluster| &cluster.pods).map(|pod| &pod.meta);
    let children = children.iter().map(|(_, child)| &child.meta);
    let clusters = clusters.map(|cluster| &cluster.object().meta);
    view.object.meta.first_unreadable(clusters.chain(pods).chain(children))
}

/// One of a service's clusters.
pub struct OwnedCluster {
    pub view: Arc<ClusterView>,
    pub pods: Vec<Arc<PodView>>,
    pub observation: Option<Arc<ServeObservation>>,
}

struct ServicePlanner<'a> {
    observed: &'a Observed<'a>,
    service: &'a RayObject,
    plan: Plan<RayServiceStatus>,
    record: RayRecord,
    active: Option<&'a OwnedCluster>,
    /// Empty if there is no pending cluster. The name is written to the status before the cluster
    /// is created.
    pending_name: String,
    backoffs: &'a Backoffs,
    /// Why it waits for a grant, or for a larger one.
    queue_wait: Option<Cause>,
    has_room_for_pending: bool,
}

pub fn plan(observed: &Observed, backoffs: &mut Backoffs) -> Plan<RayServiceStatus> {
    let ServiceView { object: service, status, .. } = observed.view;
    let mut plan = Plan::new(status.clone());
    let spec = RayServiceSpec::deserialize(&service.spec).ok();
    if spec.as_ref().is_some_and(RayServiceSpec::is_managed_elsewhere) {
        return plan;
    }
    if service.meta.deleting {
        // The garbage collector deletes what the service owns, unless the deletion orphans it.
        let removal = Patch::remove_finalizer(service, KUBERAY_FINALIZER);
        plan.actions.extend(removal.map(Action::PatchService));
        return plan;
    }
    let problems = ray::check_service(&service.manifest());
    let mut record = record::stored_or_first(observed.view);
    record.warnings = record::warnings(&problems);

    let instances = Vec::from_iter(observed.clusters.iter().filter_map(OwnedCluster::instance));
    backoffs.observe(&instances, observed.now);
    let mut planner = ServicePlanner {
        observed,
        service,
        plan,
        record,
        active: None,
        pending_name: String::new(),
        backoffs,
        queue_wait: None,
        has_room_for_pending: false,
    };
    let held = planner.follow_gate();
    let state = if let Some(state) = planner.tear_down() {
        planner.follow_claim(None, state.phase);
        state
    } else if let Some(state) = held.filter(|_| !problems.has_errors()) {
        state
    } else {
        planner.find_clusters();
        match spec.filter(|_| !problems.has_errors()) {
            Some(_) if planner.adopt() => return planner.plan,
            Some(spec) => planner.sync(&spec),
            None => planner.keep_running(&problems.refusal()),
        }
    };
    planner.write_status(state);
    let plan = planner.plan;
    for action in &plan.actions {
        if let Action::DeleteCluster { cluster, .. } = action {
            backoffs.forget(&cluster.uid);
        }
    }
    plan
}

impl<'a> ServicePlanner<'a> {
    fn sync(&mut self, spec: &RayServiceSpec) -> State {
        let abandoned = self.choose_clusters(spec);
        self.follow_claim(Some(spec), self.phase_for_claim());
        if let Some(state) = self.wait_in_queue() {
            return state;
        }
        if let Some(deadline) = self.initializing_deadline() {
            if deadline <= self.observed.now {
                self.pending_name.clear();
                self.delete_everything();
                return timed_out(&self.record.message);
            }
            self.plan.requeue_at(deadline);
        }
        self.sync_clusters(spec);
        self.label_heads();
        self.sync_services();
        self.retire_others(spec, abandoned.as_deref());
        let state = self.update_health();
        self.with_queue_wait(state)
    }

    /// With an invalid spec, the clusters keep running with the config that they have.
    fn keep_running(&mut self, problems: &str) -> State {
        self.follow_claim(None, self.phase_for_claim());
        let phase = if self.wait_in_queue().is_some() && !self.observed.clusters.is_empty() {
            Phase::Queued
        } else if self.active.is_some() {
            Phase::Degraded
        } else {
            Phase::Failed
        };
        self.label_heads();
        State::new(phase, Reason::ValidationFailed, problems)
    }

    /// Unless it is being torn down, a service either waits in a queue or needs pods.
    fn phase_for_claim(&self) -> Phase {
        if self.record.phase == Phase::Queued { Phase::Queued } else { Phase::Starting }
    }

    /// If the service is suspended or has timed out, deletes what it owns and returns its state.
    fn tear_down(&mut self) -> Option<State> {
        let status = &self.observed.view.status;
        let is_empty = self.observed.clusters.is_empty() && self.observed.children.is_empty();
        // A suspension finishes deleting everything even if `spec.suspend` is unset meanwhile.
        let suspends =
            self.service.spec["suspend"] == true || (status.holds("Suspending") && !is_empty);
        let ready = status.condition("Ready");
        let state = if let Some(ready) =
            ready.filter(|it| it.reason == Reason::InitializingTimeout.as_str())
        {
            State::new(Phase::Failed, Reason::InitializingTimeout, &ready.message)
        } else if suspends && is_empty {
            State::new(Phase::Suspended, Reason::SuspendComplete, "")
        } else if suspends {
            let clusters = self.observed.clusters.iter().map(|cluster| &cluster.object().meta);
            let mut left =
                clusters.chain(self.observed.children.iter().map(|(_, view)| &view.meta));
            let message = match left.find(|meta| meta.deleting) {
                Some(meta) => format!("Waiting for {} to be deleted.", meta.name),
                None => "Deleting the clusters and Services.".to_owned(),
            };
            State::new(Phase::Suspended, Reason::SuspendInProgress, message)
        } else {
            return None;
        };
        self.delete_everything();
        Some(state)
    }

    /// When the service fails, unless it has an active cluster by then.
    fn initializing_deadline(&self) -> Option<Timestamp> {
        let since = self.record.starting_since.filter(|_| self.active.is_none())?;
        let limit = self.service.annotation(annotation::INITIALIZING_TIMEOUT)?;
        since.checked_add(ray::initializing_timeout(limit)?).ok()
    }

    fn delete_clusters(&mut self) {
        let clusters = self.live_clusters().map(|cluster| cluster.object().meta.clone());
        let delete = |cluster| Action::DeleteCluster { cluster, skip_drain: Vec::new() };
        self.plan.actions.extend(clusters.map(delete));
    }

    fn delete_everything(&mut self) {
        self.delete_clusters();
        let children = self.observed.children.iter().filter(|(_, view)| !view.meta.deleting);
        let children = children.map(|(kind, view)| Action::DeleteChild(*kind, view.meta.clone()));
        self.plan.actions.extend(children);
    }

    fn live_clusters(&self) -> impl Iterator<Item = &'a OwnedCluster> + use<'a> {
        self.observed.clusters.iter().filter(|cluster| !cluster.object().meta.deleting)
    }

    fn cluster(&self, name: &str) -> Option<&'a OwnedCluster> {
        self.live_clusters().find(|cluster| cluster.name() == name)
    }

    fn pending(&self) -> Option<&'a OwnedCluster> {
        self.cluster(&self.pending_name)
    }

    fn desired_config(&self) -> &'a str {
        self.service.spec["serveConfigV2"].as_str().unwrap_or_default()
    }
}

/// Its cluster is deleted, so the message is all that is left of what went wrong.
fn timed_out(last_wait: &str) -> State {
    let limit = annotation::INITIALIZING_TIMEOUT;
    let message = format!("It did not serve within its {limit}. Create it again. {last_wait}");
    State::new(Phase::Failed, Reason::InitializingTimeout, message.trim_end())
}

impl OwnedCluster {
    fn object(&self) -> &RayObject {
        &self.view.object
    }

    fn name(&self) -> &str {
        &self.view.object.key.name
    }

    fn instance(&self) -> Option<Instance<'_>> {
        let &RayObject { ref meta, created, .. } = self.object();
        let Meta { uid, name, .. } = meta;
        let instance = Instance { uid, name, group: "", created, has_ended: false, problem: None };
        (!meta.deleting).then_some(instance)
    }

    fn annotate(&self, annotations: serde_json::Value) -> Patch {
        Patch::annotations(&self.object().meta, annotations)
    }

    fn head(&self) -> Option<&PodView> {
        current_head(&self.pods)
    }

    fn endpoints(&self) -> usize {
        self.pods.iter().filter(|pod| pod.is_endpoint()).count()
    }

    /// Empty for an adopted cluster that is being replaced, which is never sent a config.
    fn config_id(&self) -> String {
        self.object().annotation(own_annotation::CONFIG).map(config_id).unwrap_or_default()
    }

    /// The last poll of the dashboard, if it was of the current head and that head is ready.
    fn observation(&self) -> Option<&ServeObservation> {
        let head = self.head().filter(|head| head.is_ready())?;
        self.observation.as_deref().filter(|observation| observation.head_uid == head.meta.uid)
    }
}
