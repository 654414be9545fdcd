//! Detects a running job whose replicas have all printed nothing for its stall timeout.

use jiff::SignedDuration;
use slipway_reconcile::KubeEvent;
use slipway_resources::lifecycle::{EventName, Phase, last_step};
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::effects::Effects;
use super::snapshot::{ReplicaPod, Snapshot};
use super::{Action, failures, restart};
use crate::observe::ContainerView;
use crate::redraws::Speaker;

/// The longest time between two reads for a job that has stalled, or whose logs cannot be read.
const MAX_RECHECK_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
/// Listening for redraws begins once this share of the timeout has passed in silence.
const QUIET_SHARE: i32 = 4;
/// How soon listening is tried again after it broke off, and how long it must then last to count as
/// mended.
const RETRY_AFTER: SignedDuration = SignedDuration::from_secs(15);
const MAX_SPEAKERS: usize = 8;

pub(super) enum StallChange {
    /// Nothing has been printed for this long.
    Began(SignedDuration),
    Ended,
}

pub(super) fn check(job: &Snapshot) -> (Option<StallChange>, Effects) {
    let mut effects = Effects::default();
    let (record, memory) = (job.record(), job.observed.memory);
    let is_running = record.phase == Phase::Running && !record.draining;
    let timeout = job.spec.policy.stall_timeout.filter(|_| is_running);
    let Some((timeout, last)) = timeout.zip(last_step(&record.transitions)) else {
        return (None, effects);
    };
    let running = job.pods().filter(|pod| job.is_running(pod.slot));
    let mains = Vec::from_iter(running.filter_map(|pod| Some((pod, pod.main?))));
    if mains.is_empty() {
        return (None, effects);
    }
    let containers = mains.iter().map(|(pod, main)| (pod.meta.clone(), main.name.clone()));
    let Some(output) = &memory.output else {
        effects.actions.push(Action::ReadLastOutput(containers.collect()));
        return (None, effects);
    };
    let last_start = mains.iter().filter_map(|(_, main)| main.started_at()).max();
    let signs = [last_start, memory.heard_at, memory.progress.as_ref().map(|(_, at)| *at)];
    let last_activity = signs.into_iter().flatten().fold(output.last_output, Ord::max);
    let is_stalled = last.event == EventName::Stalled;
    if is_stalled && last_activity > last.time {
        effects.requeue_at(job.now + timeout / QUIET_SHARE);
        return (Some(StallChange::Ended), effects);
    }

    let retry_at = memory.deaf.as_ref().map(|(at, _)| *at + RETRY_AFTER);
    if let Some((_, why)) = memory.deaf.as_ref().filter(|_| !is_stalled) {
        let mended_at = memory.listening_since.map(|since| since + RETRY_AFTER);
        effects.requeue_at(mended_at);
        if last_activity.plus(timeout) <= job.now && mended_at.is_none_or(|at| job.now < at) {
            effects.block(Reason::LogsUnreadable, format!("A stall cannot be ruled out: {why}"));
        }
    }

    // Silence is known only for the time in which it was listened for.
    let Some(listening_since) = memory.listening_since.filter(|at| last_start <= Some(*at)) else {
        let recent = timeout / QUIET_SHARE;
        let listen_at = last_activity.plus(recent).max(retry_at.unwrap_or_default());
        effects.requeue_at(listen_at);
        if listen_at <= job.now {
            effects.actions.push(Action::Listen { speakers: speakers(job, &mains), recent });
        }
        return (None, effects);
    };
    let stalls_at = last_activity.max(last.time).max(listening_since).plus(timeout);
    let recheck_at = output.asked_at + timeout.min(MAX_RECHECK_INTERVAL);
    let (change, read_at) = match &output.unreadable {
        _ if is_stalled => (None, recheck_at),
        _ if output.asked_at < stalls_at => (None, stalls_at),
        // A replica whose log cannot be read may be printing.
        Some(error) => {
            effects.block(Reason::LogsUnreadable, format!("A stall cannot be ruled out: {error}"));
            (None, recheck_at)
        }
        None if job.spec.policy.restart_on_stall => {
            return (Some(StallChange::Began(timeout)), effects);
        }
        None => (Some(StallChange::Began(timeout)), recheck_at),
    };
    effects.requeue_at(read_at);
    if read_at <= job.now {
        effects.actions.push(Action::ReadLastOutput(containers.collect()));
    }
    (change, effects)
}

/// The replicas that may draw a progress bar: the leader, the last, and then the first.
fn speakers(job: &Snapshot, mains: &[(ReplicaPod, &ContainerView)]) -> Vec<Speaker> {
    let leader = job.spec.leader().map(|replica| job.spec.pod_name(replica));
    let last = mains.last().map(|(pod, _)| pod.slot);
    let mut mains = mains.to_vec();
    mains.sort_by_key(|(pod, _)| (leader.as_ref() != Some(&pod.meta.name), last != Some(pod.slot)));
    let speaker = |(pod, main): (ReplicaPod, &ContainerView)| Speaker {
        pod: pod.meta.name.clone(),
        container: main.name.clone(),
        has_tty: main.has_tty,
    };
    mains.into_iter().take(MAX_SPEAKERS).map(speaker).collect()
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
