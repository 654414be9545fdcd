//! The job's phase: success, the deadline, suspension, and the way back to running.

use std::collections::HashSet;

use jiff::Timestamp;
use slipway_resources::lifecycle::{EventName, Outcome, Phase};
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::attempts::EndedAttempt;
use super::effects::Effects;
use super::snapshot::{ReplicaPod, Snapshot};
use super::{Slot, restart};

/// Makes a job that meets its success rule succeed, once its sidecars have had their time.
pub(super) fn complete(mut job: Snapshot) -> (Snapshot, Effects) {
    let mut effects = Effects::default();
    let waiting = job.pods().find_map(|pod| Some((pod, sidecar_deadline(&job, pod)?)));
    if let Some((pod, deadline)) = waiting {
        effects.requeue_at(deadline);
        if pod.containers.iter().any(|container| container.exit().is_none()) {
            let message = format!("Waiting for the sidecars of pod {} to finish.", pod.meta.name);
            effects.wait(Reason::SidecarsFinishing, message);
        }
    } else {
        job.status.enter(Phase::Succeeded, Reason::Succeeded, "The job has succeeded.");
    }
    (job, effects)
}

/// Until when the pod's sidecars may run, if its main container has ended for good and that time is
/// still ahead.
pub(super) fn sidecar_deadline(job: &Snapshot, pod: ReplicaPod) -> Option<Timestamp> {
    let exit = pod.main?.exit().filter(|exit| !pod.restarts_after(exit))?;
    let deadline = exit.finished_at?.plus(job.spec.policy.sidecar_grace);
    let is_staying = !job.is_superseded(pod) && !pod.is_terminal() && !pod.meta.deleting;
    (is_staying && job.now < deadline).then_some(deadline)
}

/// Takes the transitions that follow from the spec and the time, and from pods that have started.
pub(super) fn advance(mut job: Snapshot) -> (Snapshot, Effects) {
    let mut effects = Effects::default();
    apply_suspension(&mut job);
    restart::finish_drain(&mut job);
    if job.record().phase == Phase::Suspended {
        return (job, effects);
    }
    if let Some(started) = &job.status.upstream.start_time
        && let Some(limit) = job.spec.policy.deadline
    {
        let deadline = started.0.plus(limit);
        effects.requeue_at(deadline);
        if deadline <= job.now {
            let limit = limit.as_secs();
            let message =
                format!("The job was active for longer than its deadline of {limit} seconds.");
            job.status.fail(Reason::DeadlineExceeded, message);
        }
    }
    mark_if_running(&mut job, &[]);
    (job, effects)
}

fn apply_suspension(job: &mut Snapshot) {
    match (job.spec.policy.suspend, job.record().phase == Phase::Suspended) {
        (true, false) => {
            job.status.enter(Phase::Suspended, Reason::Suspended, "The job is suspended.");
            job.status.record.backoff = None;
            job.status.drain();
        }
        (false, true) => {
            let message = "The job was resumed.";
            job.status.transition(EventName::Resumed, Phase::Starting, Reason::Resumed, message);
            job.status.upstream.start_time = None;
        }
        // A former leader has created a pod after the job was suspended.
        (true, true) if job.live_pods().next().is_some() => job.status.drain(),
        _ => {}
    }
}

/// Whether a starting or restarting job is running. The attempts in `ended` count as running, since
/// they may have started and ended between two passes.
fn has_started_running(job: &Snapshot, ended: &[EndedAttempt]) -> bool {
    let record = job.record();
    if record.draining || !matches!(record.phase, Phase::Starting | Phase::Restarting) {
        return false;
    }
    let has_run = |EndedAttempt { pod, end, .. }: &&EndedAttempt| {
        end.outcome != Outcome::Disrupted && pod.main.map(|it| &it.name) == end.container.as_ref()
    };
    let ran: HashSet<Slot> = ended.iter().filter(has_run).map(|it| it.pod.slot).collect();
    let is_up = |slot: Slot| job.is_running(slot) || ran.contains(&slot);
    let has_restarted = |slot: Slot| {
        let role = job.role_record(slot);
        role.attempts(slot.index) > 0 || role.stopping.contains(slot.index)
    };
    let is_back = |slot| job.is_finished(slot) || !has_restarted(slot) || is_up(slot);
    let has_recovered = record.phase == Phase::Starting || job.slots().all(is_back);
    // A leader that has succeeded counts as active, since its peers run on.
    let is_active = |slot| is_up(slot) || job.role_record(slot).succeeded.contains(slot.index);
    has_recovered && job.slots().any(is_up) && job.spec.is_running(&job.progress(is_active))
}

pub(super) fn mark_if_running(job: &mut Snapshot, ended: &[EndedAttempt]) {
    if has_started_running(job, ended) {
        job.status.enter(Phase::Running, Reason::Running, "The job is running.");
    }
}
