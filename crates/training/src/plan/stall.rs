//! Detects a running job whose replicas have all printed nothing for its stall timeout.

use jiff::SignedDuration;
use slipway_reconcile::KubeEvent;
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::effects::Effects;
use super::snapshot::Snapshot;
use super::{Action, failures, restart};

/// The longest time between two reads for a job that has stalled, or whose logs cannot be read.
const MAX_RECHECK_INTERVAL: SignedDuration = SignedDuration::from_mins(1);

pub(super) enum StallChange {
    /// Nothing has been printed for this long.
    Began(SignedDuration),
    Ended,
}

pub(super) fn check(job: &Snapshot) -> (Option<StallChange>, Effects) {
    let mut effects = Effects::default();
    let record = job.record();
    let is_running = record.phase == Phase::Running && !record.draining;
    let timeout = job.spec.policy.stall_timeout.filter(|_| is_running);
    let Some((timeout, last)) = timeout.zip(record.transitions.last()) else {
        return (None, effects);
    };
    let running = job.pods().filter(|pod| job.is_running(pod.slot));
    let mains = Vec::from_iter(running.filter_map(|pod| Some((&pod.view.meta, pod.main?))));
    if mains.is_empty() {
        return (None, effects);
    }
    let containers = mains.iter().map(|(pod, main)| ((*pod).clone(), main.name.clone()));
    let Some(output) = &job.observed.memory.output else {
        effects.actions.push(Action::ReadLastOutput(containers.collect()));
        return (None, effects);
    };
    let starts = mains.iter().filter_map(|(_, main)| main.started_at());
    let last_activity = starts.fold(output.last_output, Ord::max);
    let stalls_at = last_activity.max(last.time).plus(timeout);
    let recheck_at = output.asked_at + timeout.min(MAX_RECHECK_INTERVAL);
    let (change, read_at) = match last.event {
        EventName::Stalled if last_activity > last.time => (Some(StallChange::Ended), stalls_at),
        EventName::Stalled => (None, recheck_at),
        _ if output.asked_at < stalls_at => (None, stalls_at),
        // A replica whose log cannot be read may be printing.
        _ if output.unreadable.is_some() => {
            let error = output.unreadable.as_deref().unwrap_or_default();
            effects.block(Reason::LogsUnreadable, format!("A stall cannot be ruled out: {error}"));
            (None, recheck_at)
        }
        _ if job.spec.policy.restart_on_stall => {
            return (Some(StallChange::Began(timeout)), effects);
        }
        _ => (Some(StallChange::Began(timeout)), recheck_at),
    };
    effects.requeue_at(read_at);
    if read_at <= job.now {
        effects.actions.push(Action::ReadLastOutput(containers.collect()));
    }
    (change, effects)
}

pub(super) fn record(job: &mut Snapshot, change: StallChange) {
    let StallChange::Began(timeout) = change else {
        return job.status.enter(Phase::Running, Reason::Running, "The job is printing again.");
    };
    let message = format!("No replica has printed anything for {timeout:#}.");
    job.status.events.push(KubeEvent::warning(Reason::Stalled, &message));
    job.status.transition(EventName::Stalled, Phase::Running, Reason::Stalled, &message);
    if !job.spec.policy.restart_on_stall {
        return;
    }
    if failures::has_retries_left(job) {
        job.status.record.retries = job.record().retries.saturating_add(1);
        restart::mark_restarting(job, Reason::Stalled, &message);
        job.status.drain();
    } else {
        job.status.fail(Reason::Stalled, format!("{message} {}", failures::limit_message(job)));
    }
}
