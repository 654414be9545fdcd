//! Adds each ended attempt to the record, exactly once.
//!
//! A replica's record has the number of attempts that its earlier pods made, and each pod is
//! annotated with the number of its first. A pod at or below the recorded number is superseded, so
//! seeing it again changes nothing.

use slipway_messages::cause;
use slipway_reconcile::KubeEvent;
use slipway_resources::failure::Failure;
use slipway_resources::lifecycle::{Attempt, Outcome};
use slipway_resources::reason::Reason;

use super::Slot;
use super::snapshot::{ReplicaPod, Snapshot};
use super::verdict::Termination;
use crate::observe::{ContainerState, ContainerView, PodPhase, WaitKind};

/// The most Events for ended attempts in one pass.
const MAX_EVENTS: usize = 5;

/// An attempt that has ended and is not in the record yet.
pub(super) struct EndedAttempt<'a> {
    pub pod: ReplicaPod<'a>,
    pub end: Termination,
    /// The kubelet restarts the container, and the pod stays.
    pub in_place: bool,
}

impl<'a> EndedAttempt<'a> {
    /// The attempt of a pod that the job stops and does not wait for.
    pub fn stopped(job: &Snapshot, pod: ReplicaPod<'a>, reason: Reason) -> Self {
        let mut end = Termination::of(pod.main, None, job.now);
        end.outcome = Outcome::Stopped;
        // An image that was never pulled explains more than the reason for the stop.
        let pull_error = pod.containers.iter().find_map(|container| match &container.state {
            ContainerState::Waiting { kind: WaitKind::Image, reason, message } => {
                Some((reason.clone(), message.clone()))
            }
            _ => None,
        });
        (end.reason, end.message) = pull_error.unwrap_or((reason.into(), String::new()));
        Self { pod, end, in_place: false }
    }

    pub fn container(&self) -> Option<&'a ContainerView> {
        self.pod.view.containers.iter().find(|it| Some(&it.name) == self.end.container.as_ref())
    }

    /// Whether the pod was disrupted after it had started, so that its peers may fail too.
    pub fn affects_peers(&self) -> bool {
        // A container that an eviction has removed has only a last state to show that it ran.
        let has_run = self.end.started_at.is_some()
            || self.end.exit_code.is_some()
            || self.container().is_some_and(|it| it.last_exit.is_some());
        self.end.outcome == Outcome::Disrupted && (has_run || self.pod.phase == PodPhase::Running)
    }

    pub fn blame_peer(&mut self) {
        self.end.outcome = Outcome::Disrupted;
        self.end.reason = Reason::PeerDisrupted.into();
    }

    pub fn to_failure(&self, job: &Snapshot) -> Failure {
        cause::failure_of(&self.to_attempt(job, 0))
    }

    pub fn to_attempt(&self, job: &Snapshot, number: u32) -> Attempt {
        let slot = self.pod.slot;
        self.end.clone().into_attempt(slot.replica(job.spec), &self.pod, number)
    }
}

/// Corrects a record that disagrees with the pods, because it was rebuilt or because someone
/// removed a pod's finalizer.
pub(super) fn sync_with_pods(job: &mut Snapshot) {
    for slot in job.slots() {
        let role = job.role_record(slot);
        let past = role.past_attempts.get(slot.index);
        let had_pod = role.attempts(slot.index) > past || role.stopping.contains(slot.index);
        match job.pod(slot).filter(|pod| !job.is_superseded(*pod)) {
            _ if job.is_finished(slot) => {}
            Some(pod) if pod.first_attempt() > past + 1 => {
                supersede(job, slot, pod.first_attempt() - 1);
            }
            None if had_pod => supersede(job, slot, role.attempts(slot.index) + 1),
            _ => {}
        }
    }
}

/// Records an attempt after which the replica may run again.
pub(super) fn record(job: &mut Snapshot, ended: EndedAttempt) {
    let number = push(job, &ended);
    let slot = ended.pod.slot;
    if ended.in_place {
        let restarts = &mut job.role_record_mut(slot).counted_restarts;
        restarts.set(slot.index, restarts.get(slot.index) + 1);
    } else {
        supersede(job, slot, number);
    }
}

/// Records an attempt after which the replica is finished.
pub(super) fn record_last(job: &mut Snapshot, ended: EndedAttempt) {
    push(job, &ended);
    let slot = ended.pod.slot;
    let role = job.role_record_mut(slot);
    role.stopping.remove(slot.index);
    let succeeded = ended.end.outcome == Outcome::Succeeded && !ended.in_place;
    if succeeded { &mut role.succeeded } else { &mut role.failed }.insert(slot.index);
}

/// Makes the replica need a new pod, which starts with the attempt after `attempts`.
pub(super) fn supersede(job: &mut Snapshot, slot: Slot, attempts: u32) {
    let role = job.role_record_mut(slot);
    role.past_attempts.set(slot.index, attempts);
    role.counted_restarts.set(slot.index, 0);
    role.stopping.remove(slot.index);
}

/// Adds the attempt to the status, and returns its number.
fn push(job: &mut Snapshot, ended: &EndedAttempt) -> u32 {
    let EndedAttempt { pod, end, .. } = ended;
    let number = job.role_record(pod.slot).attempts(pod.slot.index) + 1;
    if job.status.ended.len() < MAX_EVENTS && end.exit_code.is_some() {
        let message = format!("Pod {} {}.", pod.meta.name, end.describe());
        let event = KubeEvent::normal(Reason::ExitedWithCode, message);
        job.status.events.push(KubeEvent { warning: end.outcome != Outcome::Succeeded, ..event });
    }
    job.status.ended.push(ended.to_attempt(job, number));
    number
}
