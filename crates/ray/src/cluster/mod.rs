//! A RayCluster's plan: a pure function of the cluster, what it owns, and the time.

mod cleanup;
mod phase;
mod queue;
mod status;
#[cfg(test)]
mod tests;
mod waiting;
mod workers;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_reconcile::claim::QueueSnapshot;
use slipway_resources::claim::Cause;
use slipway_resources::ray::{RayClusterStatus, check_cluster};
use slipway_resources::time::Saturating;

pub use self::status::PROVISIONED;
pub use self::waiting::stopping;
use crate::auth::Auth;
use crate::backoff::Instance;
use crate::memory::Memory;
use crate::observe::own_annotation::{AUTH, CURRENT_FORMAT, FORMAT, HEAD, SPEC_HASH};
use crate::observe::{ChildKind, ChildView, ClusterView, PodView, current_head};
use crate::plan::{Action, Children, Patch, Plan, Refusal, child_actions, suffix};
use crate::queue::{HEAD_ROLE, Room, Share};
use crate::record::{self, Reason, State};
use crate::render::ParsedCluster;
use crate::spec_hash::SpecHash;

/// A pod that fails at once is kept this long, so that its log can be read. So is a worker that the
/// autoscaler has drained, because the autoscaler lowers `replicas` only a moment later.
const REPLACEMENT_DELAY: SignedDuration = SignedDuration::from_secs(10);
/// A head still terminating this long after its grace period is assumed to be on a lost node.
pub const LOST_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// The back-off group of head pods. No worker group has an empty name.
const HEADS: &str = "";
const QUEUED: &str = "the cluster has no grant from its queue";

pub struct Observed<'a> {
    pub view: &'a ClusterView,
    pub pods: &'a [Arc<PodView>],
    pub children: &'a Children,
    /// Whether the cluster is being deleted while another cluster or head uses its keys in Redis.
    pub shares_storage: bool,
    pub queues: &'a QueueSnapshot,
    pub share: &'a Share,
    pub domain: &'a str,
    pub now: Timestamp,
}

/// Why no plan can be made from the cluster and what it owns.
pub fn unreadable(
    view: &ClusterView,
    pods: &[Arc<PodView>],
    children: &Children,
) -> Option<Box<str>> {
    let children = children.iter().map(|(_, child)| &child.meta);
    view.object.meta.first_unreadable(pods.iter().map(|pod| &pod.meta).chain(children))
}

struct ClusterPlanner<'a> {
    observed: &'a Observed<'a>,
    cluster: ParsedCluster<'a>,
    plan: Plan<RayClusterStatus>,
    memory: &'a mut Memory,
    room: Room<'a>,
    /// Why a bare cluster waits for a grant, or for a larger one.
    queue_wait: Option<Cause>,
    /// Why a pod that the cluster lacks has no room.
    withheld: Option<String>,
}

pub fn plan(observed: &Observed, memory: &mut Memory) -> Plan<RayClusterStatus> {
    let ClusterView { object, status, .. } = observed.view;
    let mut plan = Plan::new(status.clone());
    let cluster = ParsedCluster::read(object);
    if cluster.as_ref().is_some_and(|cluster| cluster.spec.is_managed_elsewhere()) {
        return plan;
    }
    if object.meta.deleting {
        return cleanup::plan(observed, memory.refusal.as_ref());
    }
    let problems = check_cluster(&object.manifest());
    let omitted_until = memory.omit_record_until.filter(|until| observed.now < *until);
    omitted_until.into_iter().for_each(|until| plan.requeue_at(until));
    plan.status.slipway = (observed.view.is_bare() && omitted_until.is_none()).then(|| {
        let mut record = record::stored_or_first(observed.view);
        record.warnings = record::warnings(&problems);
        record
    });
    let Some(cluster) = cluster.filter(|_| !problems.has_errors()) else {
        queue::follow_claim(&mut plan, observed, None, false);
        if queue::is_queued(&plan.status) {
            let pods = observed.pods.iter().filter(|pod| !pod.meta.deleting);
            let pods = Vec::from_iter(pods.map(|pod| pod.meta.clone()));
            let delete = Action::DeletePods { pods, why: QUEUED.to_owned() };
            plan.actions.extend(observed.pods.iter().any(|it| !it.meta.deleting).then_some(delete));
        }
        status::set_invalid(&mut plan, observed, &problems.refusal());
        return plan;
    };
    let instances = Vec::from_iter(observed.pods.iter().filter_map(|it| instance(it)));
    memory.backoffs.observe(&instances, observed.now);
    // A suspension finishes deleting the pods even if `spec.suspend` is unset meanwhile.
    let suspends = cluster.spec.suspend == Some(true)
        || (status.holds(status::SUSPENDING) && !observed.pods.is_empty());
    let room = Room::new(observed.queues, observed.share, None, std::iter::empty());
    let mut planner =
        ClusterPlanner { observed, cluster, plan, memory, room, queue_wait: None, withheld: None };
    if !suspends {
        planner.plan.actions = child_actions(&planner.cluster.children(), observed.children);
    }
    // The metadata is written before any pod exists. It also precedes the first conditions, because
    // `current_auth` recognises a new cluster by its lack of them.
    if let Some(metadata) = planner.missing_metadata() {
        planner.plan.actions.push(Action::PatchCluster(Patch::metadata(&object.meta, metadata)));
        if let Some(Refusal { message, .. }) = &planner.memory.refusal {
            let phase = planner.plan.status.slipway.as_ref().map(|it| it.phase).unwrap_or_default();
            let state = State::new(phase, Reason::RequestRefused, message);
            phase::enter(&mut planner.plan, observed, state);
            status::set_not_ready(&mut planner.plan, observed, message);
        } else {
            // The next pass writes the first record, together with the conditions.
            planner.plan.status = status.clone();
        }
        return planner.plan;
    }
    planner.annotate_head();
    planner.queue_wait =
        queue::follow_claim(&mut planner.plan, observed, Some(&planner.cluster), suspends);
    if suspends || queue::is_queued(&planner.plan.status) {
        planner.delete(planner.pods(), if suspends { "the cluster is suspended" } else { QUEUED });
        planner.memory.backoffs = Default::default();
    } else {
        let claim = planner.plan.status.slipway.as_ref().and_then(|it| it.claim.as_ref());
        planner.room = Room::new(observed.queues, observed.share, claim, planner.pods());
        planner.sync_pods();
    }
    planner.write_status(suspends);
    planner.plan
}

impl<'a> ClusterPlanner<'a> {
    fn pods(&self) -> impl Iterator<Item = &'a PodView> + use<'a> {
        self.observed.pods.iter().map(|pod| &**pod)
    }

    /// A patch with the annotations and finalizer that must be set before any pod is created.
    fn missing_metadata(&self) -> Option<Value> {
        let object = self.cluster.object;
        let mut metadata = Value::Null;
        if object.annotation(AUTH).is_none() {
            let auth = self.current_auth().to_string();
            metadata["annotations"] = json!({FORMAT: CURRENT_FORMAT, AUTH: auth});
        }
        if self.cluster.removes_keys() && !object.has_finalizer(cleanup::FINALIZER) {
            let present = object.finalizers.iter().map(String::as_str);
            metadata["finalizers"] = present.chain([cleanup::FINALIZER]).collect();
            metadata["resourceVersion"] = object.meta.version.to_string().into();
        }
        Some(metadata).filter(Value::is_object)
    }

    /// A cluster that has already run keeps its way to authenticate, whichever operator started it.
    fn current_auth(&self) -> Auth {
        match self.head().or(self.pods().next()) {
            Some(pod) => pod.auth.clone(),
            None if self.observed.view.status.has_been_run() => self.cluster.legacy_auth(),
            None => Auth::Default,
        }
    }

    fn annotate_head(&mut self) {
        let recorded = self.cluster.object.annotation(HEAD);
        if let Some(head) = self.head().filter(|head| recorded != Some(&head.meta.name)) {
            let patch =
                Patch::annotations(&self.cluster.object.meta, json!({HEAD: head.meta.name}));
            self.plan.actions.push(Action::PatchCluster(patch));
        }
    }

    fn sync_pods(&mut self) {
        for pod in self.pods().filter(|pod| pod.is_mislabelled) {
            let patch = Patch::metadata(&pod.meta, json!({"labels": pod.identity_labels()}));
            self.plan.actions.push(Action::PatchPod(patch));
        }
        let strategy = self.cluster.spec.upgrade_strategy.as_ref();
        if strategy.is_some_and(|strategy| strategy.type_.as_deref() == Some("Recreate")) {
            let spec = &self.cluster.object.spec;
            let is_outdated =
                |pod: &PodView| pod.spec_hash.as_ref().is_some_and(|it| !it.matches(spec));
            if self.pods().any(|pod| pod.is_head && !pod.meta.deleting && is_outdated(pod)) {
                return self.delete(self.pods(), "the cluster's spec has changed");
            }
            // The head's hash is missing if KubeRay created it, and stale after a group was appended.
            let head = self.pods().find(|pod| pod.is_head && pod.is_live());
            let hash = SpecHash::of(spec);
            if let Some(head) = head.filter(|head| head.spec_hash.as_ref() != Some(&hash)) {
                let patch = Patch::annotations(&head.meta, json!({SPEC_HASH: hash.to_string()}));
                self.plan.actions.push(Action::PatchPod(patch));
            }
        }
        self.sync_head();
        self.sync_workers();
        let now = self.observed.now;
        let times = self.pods().filter_map(|pod| replacement_time(pod, &self.cluster, now));
        times.filter(|time| *time > now).for_each(|time| self.plan.requeue_at(time));
    }

    /// No head is created while the old one terminates, because two must never share one Redis.
    fn sync_head(&mut self) {
        let Some(head) = self.head() else {
            if self.memory.backoffs.count_delayed(HEADS, self.observed.now) > 0 {
                return;
            }
            let mut pod = self.cluster.head_pod(self.observed.domain);
            // Every attempt to create this head uses one name, so Kubernetes refuses a duplicate.
            let cluster = self.cluster.object;
            let suffix = suffix(&json!([cluster.meta.uid, cluster.annotation(HEAD)]));
            let stem = pod["metadata"]["generateName"].as_str().unwrap_or_default();
            pod["metadata"]["name"] = format!("{stem}{suffix}").into();
            pod["metadata"]["annotations"][SPEC_HASH] =
                SpecHash::of(&cluster.spec).to_string().into();
            if let Some(pod) = self.admit(HEAD_ROLE, vec![pod]) {
                self.plan.actions.extend(self.cluster.own_secret().map(Action::EnsureToken));
                self.plan.actions.push(Action::CreatePods(pod));
            }
            return;
        };
        let others = self.pods().filter(|pod| pod.is_head && pod.meta.uid != head.meta.uid);
        self.delete(others, "the cluster has another head");
        if self.is_due_for_replacement(head) {
            self.replace([head], &why_ended(head));
        }
        let grace_ends_at = head.grace_ends_at.filter(|_| !self.cluster.is_fault_tolerant());
        match grace_ends_at.map(|time| time.plus(LOST_AFTER)) {
            Some(time) if time > self.observed.now => self.plan.requeue_at(time),
            Some(_) => self.plan.actions.push(Action::ForceDeletePod(head.meta.clone())),
            None => {}
        }
    }

    fn head(&self) -> Option<&'a PodView> {
        current_head(self.observed.pods)
    }

    fn head_service(&self) -> Option<&'a ChildView> {
        let name = self.cluster.head_service_name();
        let services =
            self.observed.children.iter().filter(|(kind, _)| *kind == ChildKind::Service);
        services.map(|(_, view)| &**view).find(|view| view.meta.name == name)
    }

    fn is_due_for_replacement(&self, pod: &PodView) -> bool {
        let now = self.observed.now;
        replacement_time(pod, &self.cluster, now).is_some_and(|time| time <= now)
            && !self.memory.backoffs.is_backing_off(&pod.meta.uid, now)
    }

    /// Deletes pods that are no longer wanted. No back-off follows.
    fn delete<'p>(&mut self, pods: impl IntoIterator<Item = &'p PodView>, why: &str) {
        let pods = Vec::from_iter(pods);
        pods.iter().for_each(|pod| self.memory.backoffs.forget(&pod.meta.uid));
        self.replace(pods, why);
    }

    /// Deletes pods that have failed. That counts toward the back-off of their replacements.
    fn replace<'p>(&mut self, pods: impl IntoIterator<Item = &'p PodView>, why: &str) {
        let pods = pods.into_iter().filter(|pod| !pod.meta.deleting);
        let pods = Vec::from_iter(pods.map(|pod| pod.meta.clone()));
        if !pods.is_empty() {
            self.plan.actions.push(Action::DeletePods { pods, why: why.to_owned() });
        }
    }
}

/// When a pod in which Ray has ended may be replaced, unless a back-off delays that further.
fn replacement_time(pod: &PodView, cluster: &ParsedCluster, now: Timestamp) -> Option<Timestamp> {
    let ended = pod.ended.filter(|_| !pod.meta.deleting)?;
    let since = if cluster.spec.autoscales() && !pod.is_head { ended } else { pod.created };
    Some(since.min(now).plus(REPLACEMENT_DELAY))
}

/// The pod as the back-off tracks it. A multi-host replica is tracked by its first host.
fn instance(pod: &PodView) -> Option<Instance<'_>> {
    (!pod.meta.deleting && pod.host.unwrap_or(0) == 0).then(|| Instance {
        uid: &pod.meta.uid,
        name: &pod.meta.name,
        group: if pod.is_head { HEADS } else { &pod.group },
        created: pod.created,
        has_ended: pod.ended.is_some(),
        problem: pod.problem.as_deref(),
    })
}

fn why_ended(pod: &PodView) -> String {
    pod.problem.clone().unwrap_or_else(|| format!("Ray has ended in {}", pod.meta.name))
}
