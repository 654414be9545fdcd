//! The plan: a pure function of a job, its children and the time.
//!
//! The new status is written before any action is taken, so each action may rely on it: a pod is
//! released only in a plan whose status has its outcome. Planning again after a plan has been
//! applied gives an empty plan.

mod attempts;
mod blame;
mod cleanup;
mod conditions;
mod counts;
mod cron;
mod extras;
mod failures;
mod first_crash;
mod kills;
mod launch;
mod lifecycle;
mod nodes;
pub mod observer;
mod outcomes;
mod queue;
mod quota;
mod restart;
mod restore;
mod stall;
mod status;
mod stop;
#[cfg(test)]
mod tests;
mod verdict;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use slipway_frameworks::{Checked, Extra, ExtraKind, Job, Launch, Options, Replica, Role};
use slipway_reconcile::claim::QueueSnapshot;
use slipway_reconcile::{KubeEvent, Meta};
use slipway_resources::kinds::JobKind;
use slipway_resources::lifecycle::Attempt;
use slipway_resources::ranges::MAX_REPLICAS;
use slipway_resources::status::{JobStatus, RoleRecord};

pub use self::extras::id as extra_id;
use self::status::NextStatus;
use crate::memory::Memory;
use crate::observe::{ContainerView, ExtraView, JobView, Outage, PodView, QuotaView, ServiceView};

/// The operator's settings.
#[derive(Clone, Debug)]
pub struct Rules {
    pub disruption_window: SignedDuration,
    pub history_wait: SignedDuration,
    pub options: Options,
}

impl Rules {
    /// An install with no `status` service says so by waiting for nothing.
    fn keeps_history(&self) -> bool {
        !self.history_wait.is_zero()
    }
}

/// All that a plan depends on.
pub struct Observed<'a> {
    pub kind: &'static JobKind,
    pub view: &'a JobView,
    pub manifest: &'a Value,
    pub checked: &'a Checked,
    pub children: &'a Children,
    pub memory: &'a Memory,
    /// History has this version of the job.
    pub stored: bool,
    pub rules: &'a Rules,
    pub now: Timestamp,
}

/// Everything labelled with the job's name, which includes what an earlier job of that name left.
#[derive(Clone, Debug, Default)]
pub struct Children {
    pub pods: Vec<Arc<PodView>>,
    pub services: Vec<Arc<ServiceView>>,
    pub extras: Vec<(ExtraKind, Arc<ExtraView>)>,
    /// Of the nodes that the pods are on, by name.
    pub outages: BTreeMap<String, Outage>,
    /// The namespace's ResourceQuotas.
    pub quotas: Vec<Arc<QuotaView>>,
    /// The job's scheduled runs, each with whether history has it.
    pub runs: Vec<(Arc<JobView>, bool)>,
    pub queueing: QueueSnapshot,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// `None` if nothing has changed.
    pub status: Option<JobStatus>,
    pub actions: Vec<Action>,
    /// Kubernetes Events, to be written once the status has been.
    pub events: Vec<KubeEvent>,
    /// The attempts that the new status adds.
    pub ended: Vec<Attempt>,
    pub wake_at: Option<Timestamp>,
    /// The status frees quota, and holds only if the job has at most this many unfinished pods.
    pub most_pods: Option<usize>,
}

/// A replica, by its role's position in the job and its index.
pub type Slot = (usize, u32);

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    CreatePod {
        slot: Slot,
        launch: Launch,
        retries: u32,
        gated: bool,
    },
    /// Ask by a dry run whether the pod would be admitted.
    DryRunPod(Slot),
    CreateService(Slot),
    CreateExtra(Extra),
    UpdateExtra(Extra),
    CreateRun(Value),
    Edit(Meta, Edit),
    /// Look up the kubelet's warnings about a pod.
    ReadWarning(Meta),
    /// Find out when these containers of these pods last printed.
    ReadLastOutput(Vec<(Meta, String)>),
    /// Find out whether the kubelet had killed these containers of these pods by that time.
    ReadKills {
        up_to: Timestamp,
        containers: Vec<(Meta, String)>,
    },
    /// Read these nodes' Leases, for the crash that was first seen at `since`.
    ReadHeartbeats {
        since: Timestamp,
        nodes: Vec<String>,
    },
    /// Put back labels that someone has changed.
    Relabel(Meta, Value),
    Delete(Target, Meta),
}

impl Action {
    /// Whether it is right however old the view of the job is. What is on record stays on record,
    /// so a release is.
    pub fn is_harmless(&self) -> bool {
        matches!(
            self,
            Self::Edit(_, Edit::RemoveFinalizer)
                | Self::ReadWarning(_)
                | Self::ReadLastOutput(_)
                | Self::ReadKills { .. }
                | Self::ReadHeartbeats { .. }
        )
    }
}

/// A change to a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Add our finalizer.
    AddFinalizer,
    /// Remove it.
    RemoveFinalizer,
    /// Remove our scheduling gate.
    Ungate,
    /// Have the kubelet stop it, and keep the pod for its logs.
    Halt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Pod,
    /// A pod, without waiting for its kubelet.
    PodByForce,
    Service,
    Extra(ExtraKind),
    /// The job itself, or one of its scheduled runs.
    Job,
}

pub fn plan(seen: &Observed) -> Plan {
    if seen.checked.policy.managed_elsewhere || seen.view.meta.deleting {
        return Plan::default();
    }
    let mut draft = restore::next_status(seen);
    // Deleting such a pod is the way out, and is then a disruption like any other.
    let mut staying = seen.own_pods().map(|pod| &pod.meta).filter(|pod| !pod.deleting);
    let unreadable = staying.find_map(|pod| Some((&pod.name, pod.unreadable.as_ref()?)));
    match (&seen.checked.job, unreadable) {
        (Some(job), None) => Pass::new(seen, job, &mut draft).run(),
        (Some(_), Some((pod, why))) => {
            let message =
                format!("The job is left as it is until pod {pod} can be read, or is deleted");
            draft.trouble("PodUnreadable", format!("{message}: {why}"));
            queue::follow_while_invalid(seen, &mut draft);
        }
        (None, _) => {
            lifecycle::refuse(seen, &mut draft);
            queue::follow_while_invalid(seen, &mut draft);
        }
    }
    cleanup::expire(seen, &mut draft);
    draft.finish(seen)
}

impl Observed<'_> {
    fn own_pods(&self) -> impl Iterator<Item = &PodView> {
        self.children.pods.iter().map(|pod| &**pod).filter(|pod| self.owns(&pod.meta))
    }

    fn owns(&self, child: &Meta) -> bool {
        child.is_owned_by(&self.view.meta.uid)
    }
}

/// The replica whose pod has this name.
fn slot_named(job: &Job, name: &str) -> Option<Slot> {
    let index = name.rsplit('-').next()?.parse().unwrap_or(0);
    let is_named = |role: &Role| index < role.replicas && job.pod_name(role.replica(index)) == name;
    Some((job.roles.iter().position(is_named)?, index))
}

/// One pass over a valid job. Each step of [`Pass::run`] has a module of its own.
struct Pass<'a> {
    seen: &'a Observed<'a>,
    job: &'a Job,
    draft: &'a mut NextStatus,
    pods: BTreeMap<Slot, &'a PodView>,
    /// The job's pods that fill no replica's place, as after a role was removed.
    misfits: Vec<&'a PodView>,
    /// Pods on a dead node may be left behind, since they have lost their peers.
    may_abandon: bool,
    /// An exit that may end the job waits for evidence.
    is_judging: bool,
    /// This pass has counted a kubelet's rejection.
    was_rejected: bool,
}

impl<'a> Pass<'a> {
    fn new(seen: &'a Observed<'a>, job: &'a Job, draft: &'a mut NextStatus) -> Self {
        let (mut pods, mut misfits) = (BTreeMap::new(), Vec::new());
        for pod in seen.own_pods().filter(|pod| pod.is_replica()) {
            let role = job.roles.iter().position(|role| role.lower_name == pod.role);
            let fits = |&role: &usize| {
                pod.index < MAX_REPLICAS
                    && job.pod_name(job.roles[role].replica(pod.index)) == pod.meta.name
            };
            let labelled = role.filter(fits).map(|role| (role, pod.index));
            let Some(slot) = labelled.or_else(|| slot_named(job, &pod.meta.name)) else {
                misfits.push(pod);
                continue;
            };
            if labelled.is_none() || !pod.has_job_label {
                let labels = job.replica_labels(job.roles[slot.0].replica(slot.1));
                draft.act(Action::Relabel(pod.meta.clone(), labels.into()));
            }
            pods.insert(slot, pod);
        }
        for role in &job.roles {
            draft.record.roles.entry(role.name.clone()).or_default();
        }
        let may_abandon = nodes::may_abandon(seen, job, &pods);
        Self {
            seen,
            job,
            draft,
            pods,
            misfits,
            may_abandon,
            is_judging: false,
            was_rejected: false,
        }
    }

    fn run(mut self) {
        self.record_outcomes();
        self.advance();
        self.follow_queue();
        self.watch_for_stall();
        let extras_ready = self.keep_extras();
        if self.may_launch() {
            self.launch(extras_ready);
        }
        self.clean_up();
        self.stop_pods();
        self.fit_grant();
        self.explain_pods();
        self.follow_schedule();
        self.count_replicas();
    }

    fn replica(&self, (role, index): Slot) -> Replica<'a> {
        self.job.roles[role].replica(index)
    }

    fn slots(&self) -> impl Iterator<Item = Slot> + use<'a> {
        let roles = self.job.roles.iter().enumerate();
        roles.flat_map(|(position, role)| (0..role.replicas).map(move |index| (position, index)))
    }

    fn role_record(&self, role: usize) -> &RoleRecord {
        &self.draft.record.roles[&self.job.roles[role].name]
    }

    fn role_record_mut(&mut self, role: usize) -> &mut RoleRecord {
        self.draft.record.roles.entry(self.job.roles[role].name.clone()).or_default()
    }

    fn is_finished(&self, (role, index): Slot) -> bool {
        self.role_record(role).is_finished(index)
    }

    fn is_rank(&self, (role, _): Slot) -> bool {
        self.job.is_rank(&self.job.roles[role])
    }

    fn main_container(&self, (role, _): Slot, pod: &'a PodView) -> Option<&'a ContainerView> {
        pod.main(&self.job.roles[role].main_container)
    }

    /// The replica is past the role's size, which has shrunk.
    fn is_excess(&self, (role, index): Slot) -> bool {
        index >= self.job.roles[role].replicas
    }

    /// The pod's attempts are all on record, and its replica has moved on.
    fn is_spent(&self, (role, index): Slot, pod: &PodView) -> bool {
        pod.attempt.unwrap_or(1) <= self.role_record(role).past_attempts.get(index)
    }

    /// The pods whose outcome is still open.
    fn live_pods(&self) -> Vec<(Slot, &'a PodView)> {
        let pods = self.pods.iter().map(|(slot, pod)| (*slot, *pod));
        pods.filter(|(slot, pod)| !self.is_finished(*slot) && !self.is_spent(*slot, pod)).collect()
    }

    /// Whether the replica's main container runs now, in its present attempt.
    fn is_working(&self, slot: Slot) -> bool {
        let main = &self.job.roles[slot.0].main_container;
        self.pods.get(&slot).is_some_and(|pod| {
            !self.is_finished(slot) && !self.is_spent(slot, pod) && pod.is_working(main)
        })
    }
}
