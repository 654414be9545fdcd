//! Restarting: the back-off before it, and stopping every pod first.

use jiff::{SignedDuration, Timestamp};
use slipway_frameworks::{Purpose, Role};
use slipway_resources::kinds::Group;
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::status::Backoff;
use slipway_resources::time::{Saturating, backoff};

use super::snapshot::Snapshot;
use super::{Slot, attempts};

pub(super) const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(2);
pub(super) const MAX_BACKOFF: SignedDuration = SignedDuration::from_mins(5);
/// A pod that ran until it was disrupted is likely to run again.
pub(super) const MAX_DISRUPTION_BACKOFF: SignedDuration = SignedDuration::from_secs(10);
/// After this long without a restart, the back-off starts again from the first.
const BACKOFF_RESET: SignedDuration = SignedDuration::from_mins(10);

/// Moves a job that is starting or running to `Restarting`, and returns whether it did.
pub(super) fn mark_restarting(job: &mut Snapshot, reason: Reason, message: &str) -> bool {
    let is_active = matches!(job.record().phase, Phase::Starting | Phase::Running);
    if is_active {
        job.status.enter(Phase::Restarting, reason, message);
    }
    is_active
}

/// Starts a back-off, and returns whether it did. An attempt that ends during a back-off or a drain
/// starts none.
pub(super) fn start_backoff(job: &mut Snapshot, cap: SignedDuration) -> bool {
    let now = job.status.time().0;
    let record = &mut job.status.record;
    if record.draining || record.backoff.is_some_and(|last| now < last.until) {
        return false;
    }
    let recent = record.backoff.filter(|last| now < last.until.plus(BACKOFF_RESET));
    let streak = recent.map_or(1, |last| last.streak.saturating_add(1));
    record.backoff = Some(Backoff { streak, until: now + backoff(FIRST_BACKOFF, cap, streak) });
    true
}

/// Stops every pod, because the present run has been unable to finish since `time`.
pub(super) fn interrupt(job: &mut Snapshot, time: Timestamp) {
    job.status.drain();
    if job.spec.restarts_whole() {
        let at = &mut job.status.record.interrupted_at;
        *at = Some(at.map_or(time, |earlier| earlier.min(time)));
    }
}

/// A drain with no earlier cause, as for a suspension, interrupts the run when it starts.
pub(super) fn note_drain_start(job: &mut Snapshot) {
    if job.record().draining && job.spec.restarts_whole() {
        let now = job.status.time().0;
        job.status.record.interrupted_at.get_or_insert(now);
    }
}

pub(super) fn finish_drain(job: &mut Snapshot) {
    let record = job.record();
    let is_stopped = record.draining || record.phase.is_held();
    // The last live pod may still complete the job, so replicas are reset only after it has ended.
    if is_stopped && job.spec.restarts_whole() && job.live_pods().next().is_none() {
        reset_replicas(job);
    }
    if job.record().draining && job.pods().all(|pod| job.is_finished(pod.slot)) {
        let record = &mut job.status.record;
        record.draining = false;
        record.disrupted_at = None;
        record.interrupted_at = None;
    }
}

/// Whether the role keeps its outcome when the job restarts whole: it is no part of the process
/// group, or it is a TrainJob's whole group, which has done its work while other steps go on.
fn is_settled(job: &Snapshot, role: &Role) -> bool {
    let is_whole_group = job.spec.kind.group == Group::Trainer && role.purpose == Purpose::Trains;
    let succeeded = job.record().roles[&role.name].succeeded.count_below(role.replicas);
    role.purpose == Purpose::Step || (is_whole_group && succeeded == role.replicas)
}

/// Makes every replica run again, finished or not, and all under one attempt number.
fn reset_replicas(job: &mut Snapshot) {
    let made =
        |slot: Slot| job.role_record(slot).attempts(slot.index) + u32::from(job.is_finished(slot));
    let settled = Vec::from_iter(job.spec.roles.iter().map(|role| is_settled(job, role)));
    let slots = Vec::from_iter(job.slots().filter(|slot| !settled[slot.role]));
    let most = slots.iter().copied().map(made).max().unwrap_or(0);
    for slot in slots {
        let role = job.role_record_mut(slot);
        role.succeeded.remove(slot.index);
        role.failed.remove(slot.index);
        attempts::supersede(job, slot, most);
    }
}
