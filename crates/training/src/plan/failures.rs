//! What a failed or disrupted attempt means for its job: retry, continue without it, or fail.

use jiff::SignedDuration;
use slipway_frameworks::{OnFailure, RestartPolicy};
use slipway_messages::cause::replica_name;
use slipway_messages::output::is_from_kubernetes;
use slipway_resources::failure::{CauseCategory, Failure};
use slipway_resources::lifecycle::{EventName, Outcome, Phase, last_step};
use slipway_resources::reason::Reason;
use slipway_resources::status::Rejection;

use super::attempts::{self, EndedAttempt};
use super::blame::DisruptionWindow;
use super::restart::{self, MAX_BACKOFF, MAX_DISRUPTION_BACKOFF};
use super::snapshot::{ReplicaPod, Snapshot};
use super::verdict::StopRequest;
use crate::observe::ContainerKind;

/// Notes a pod that has been told to stop and still runs. The job starts to restart at once.
pub(super) fn record_stopping(job: &mut Snapshot, pod: ReplicaPod, stop: &StopRequest) {
    let slot = pod.slot;
    if job.role_record(slot).stopping.contains(slot.index) || pod.is_unscheduled() {
        return;
    }
    job.role_record_mut(slot).stopping.insert(slot.index);
    let since = &mut job.status.record.stopping_since;
    *since = Some(since.map_or(stop.since, |earlier| earlier.min(stop.since)));
    let is_over = job.status.is_finished() || job.has_succeeded();
    if job.record().draining || is_over || job.is_scaled_down(slot) {
        return;
    }
    let message = stop_message(pod, &stop.reason);
    if restart::mark_restarting(job, Reason::Disrupted, &message) {
        job.status.record.disrupted_pod = Some(pod.meta.name.clone());
        job.status.attribute(Failure {
            category: CauseCategory::Node,
            rule: None,
            replica: replica_name(&job.role(slot).name, slot.index),
            node: pod.node.clone(),
            exit_code: None,
        });
    }
    if job.is_rank(slot) {
        restart::start_backoff(job, MAX_DISRUPTION_BACKOFF);
        restart::interrupt(job, stop.since);
    }
}

fn stop_message(pod: ReplicaPod, reason: &str) -> String {
    format!("Pod {} was told to stop ({reason}).", pod.meta.name)
}

/// Whether the job began its latest restart because someone else had deleted the pod.
fn was_deleted_by_another(job: &Snapshot, pod: ReplicaPod) -> bool {
    let restart = job.record().transitions.iter().rfind(|it| it.event == EventName::Restarting);
    let message = stop_message(pod, Reason::PodDeleted.into());
    restart.is_some_and(|it| pod.created <= it.time && it.message == message)
}

/// Records an attempt that ended after the job's outcome was decided.
pub(super) fn record_after_job(job: &mut Snapshot, mut ended: EndedAttempt) {
    let EndedAttempt { pod, end, .. } = &mut ended;
    let was_halted = pod.halted && end.reason == Reason::DeadlineExceeded;
    // The job may have ended while it was stopping its pods for another reason.
    if was_halted || (end.reason == Reason::PodDeleted && !was_deleted_by_another(job, *pod)) {
        end.outcome = Outcome::Stopped;
        end.reason = Reason::JobEnded.into();
        end.message.clear();
    }
    if ended.in_place || ended.pod.meta.deleting {
        attempts::record(job, ended)
    } else {
        attempts::record_last(job, ended)
    }
}

/// Records an attempt that ended while the job was stopping its pod anyway.
pub(super) fn record_stopped(job: &mut Snapshot, mut ended: EndedAttempt) {
    let last = last_step(&job.record().transitions);
    let began_restart = job.record().disrupted_pod.as_ref() == Some(&ended.pod.meta.name);
    if ended.end.reason == Reason::PodDeleted && !began_restart {
        ended.end.outcome = Outcome::Stopped;
        ended.end.reason = String::from(match job.record().phase {
            Phase::Suspended => Reason::Suspended,
            Phase::Queued => Reason::Requeued,
            _ if last.is_some_and(|it| it.reason == Reason::Stalled) => Reason::Stalled,
            _ => Reason::JobRestarted,
        });
    } else if ended.end.reason == Reason::PodDeleted && !was_deleted_by_another(job, ended.pod) {
        // It was stopping before the job deleted it, which only its kubelet can have caused.
        ended.end.reason = Reason::TerminationByKubelet.into();
        // With that reason the message is public, so it must not be the program's output.
        ended.end.message.clear();
    }
    attempts::record(job, ended);
}

pub(super) fn record_disruption(
    job: &mut Snapshot,
    ended: EndedAttempt,
    window: &DisruptionWindow,
) {
    let EndedAttempt { pod, end, .. } = &ended;
    if job.record().draining {
        reclassify_as_disruption(job, &ended);
    } else {
        restart_for(job, Reason::Disrupted, &ended);
    }
    let was_rejected = !ended.affects_peers() && !pod.reason.is_empty();
    if !was_rejected {
        restart::start_backoff(job, MAX_DISRUPTION_BACKOFF);
    } else if restart::start_backoff(job, MAX_BACKOFF) {
        count_rejection(job, *pod);
    }
    // A replica that fails with a peer depends on it, so all restart. But a drain would not end
    // while a pod is on an unreachable node.
    let failed_with_peer = end.reason == Reason::PeerDisrupted;
    if job.is_rank(pod.slot) || (failed_with_peer && !window.has_unreachable_node) {
        restart::interrupt(job, end.stopped_at.unwrap_or(end.finished_at));
    } else if ended.affects_peers() && !failed_with_peer {
        let at = &mut job.status.record.disrupted_at;
        *at = (*at).max(Some(end.finished_at));
    }
    attempts::record(job, ended);
}

/// Corrects a restart that began for a crash, which a disruption turns out to have caused.
fn reclassify_as_disruption(job: &mut Snapshot, crash: &EndedAttempt) {
    let soon = job.status.time().0 + MAX_DISRUPTION_BACKOFF;
    job.status.record.backoff.iter_mut().for_each(|it| it.until = it.until.min(soon));
    if job.record().phase == Phase::Restarting && !restarts_for_hardware(job) {
        announce_restart(job, Reason::Disrupted, crash);
    }
}

/// Makes the fault the cause of the restart, even if that began for a peer that fell with it.
pub(super) fn announce_hardware_fault(job: &mut Snapshot, fault: &EndedAttempt) {
    let is_active =
        matches!(job.record().phase, Phase::Starting | Phase::Running | Phase::Restarting);
    let announced = job.record().failures.last().filter(|_| restarts_for_hardware(job));
    if is_active && announced.is_none_or(|it| it.failure.node != fault.pod.node) {
        announce_restart(job, Reason::HardwareFault, fault);
    }
}

fn restarts_for_hardware(job: &Snapshot) -> bool {
    last_step(&job.record().transitions).is_some_and(|last| last.reason == Reason::HardwareFault)
}

fn announce_restart(job: &mut Snapshot, reason: Reason, ended: &EndedAttempt) {
    job.status.enter(Phase::Restarting, reason, &format!("{}.", describe(ended)));
    job.status.attribute(ended.to_failure(job));
}

/// Moves a job that is starting or running to `Restarting`.
fn restart_for(job: &mut Snapshot, reason: Reason, ended: &EndedAttempt) {
    if restart::mark_restarting(job, reason, &format!("{}.", describe(ended))) {
        job.status.attribute(ended.to_failure(job));
    }
}

fn count_rejection(job: &mut Snapshot, pod: ReplicaPod) {
    let node = pod.node.as_deref().unwrap_or_default();
    let message =
        format!("Node {node} rejected pod {} ({}): {}", pod.meta.name, pod.reason, pod.message);
    let count = job.record().rejection.as_ref().map_or(0, |it| it.count).saturating_add(1);
    job.status.record.rejection = Some(Rejection { count, message });
}

/// Starts the restart before the cause of a rank's crash is known, if any cause would lead to one.
pub(super) fn restart_early(job: &mut Snapshot, crash: &EndedAttempt) {
    let is_certain = will_retry(job, crash) && job.is_rank(crash.pod.slot) && !crash.in_place;
    if is_certain && !job.record().draining {
        retry(job, crash);
    }
}

pub(super) fn record_failure(job: &mut Snapshot, ended: EndedAttempt) {
    if will_retry(job, &ended) {
        job.status.record.retries = job.record().retries.saturating_add(1);
        retry(job, &ended);
        return attempts::record(job, ended);
    }
    // Reading the program's own output needs `pods/log`, so the status quotes only Kubernetes.
    let end = &ended.end;
    let message = match !end.message.is_empty() && is_from_kubernetes(end.outcome, &end.reason) {
        true => format!("{}: {}", describe(&ended), end.message),
        false => format!("{}.", describe(&ended)),
    };
    let is_retryable = is_retryable(job, &ended);
    let on_failure = job.spec.on_failure(job.role(ended.pod.slot));
    let failure = ended.to_failure(job);
    attempts::record_last(job, ended);
    if is_retryable {
        job.status.fail(Reason::BackoffLimitExceeded, format!("{} {message}", limit_message(job)));
    } else if on_failure != OnFailure::RetryOrContinue || !job.can_succeed() {
        job.status.fail(Reason::ReplicaFailed, message);
    }
    if job.status.is_finished() {
        job.status.attribute(failure);
    }
}

pub(super) fn limit_message(job: &Snapshot) -> String {
    format!("The job has reached its backoff limit of {} retries.", job.record().retries)
}

pub(super) fn has_retries_left(job: &Snapshot) -> bool {
    job.spec.policy.backoff_limit.is_none_or(|limit| job.record().retries < limit)
}

pub(super) fn will_retry(job: &Snapshot, ended: &EndedAttempt) -> bool {
    is_retryable(job, ended) && has_retries_left(job)
}

fn is_retryable(job: &Snapshot, EndedAttempt { pod, end, in_place }: &EndedAttempt) -> bool {
    let role = job.role(pod.slot);
    match role.restart {
        _ if *in_place => true,
        _ if job.spec.on_failure(role) == OnFailure::Fail => false,
        RestartPolicy::Always | RestartPolicy::OnFailure => true,
        RestartPolicy::Never => job.spec.policy.retries_under_never(),
        // A failure with code 0 was a kill, whose signal the program handled.
        RestartPolicy::ExitCode => {
            job.spec.is_retryable(end.exit_code.filter(|code| *code != 0), &end.reason)
        }
    }
}

fn retry(job: &mut Snapshot, ended: &EndedAttempt) {
    restart_for(job, Reason::ReplicaFailed, ended);
    // Under `Always`, a rank that exits 0 restarts alone, so that the others can finish.
    let restarts_all = job.is_rank(ended.pod.slot) && ended.end.outcome != Outcome::Succeeded;
    if restarts_all || !ended.in_place {
        restart::start_backoff(job, MAX_BACKOFF);
    }
    if restarts_all {
        // If the master exits 0 in the same second, its exit more likely caused the crash.
        restart::interrupt(job, ended.end.finished_at.min(job.now) + SignedDuration::from_secs(1));
    }
}

fn describe(ended: &EndedAttempt) -> String {
    let EndedAttempt { pod, end, .. } = ended;
    let node = pod.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
    let what = format!("{}{node} {}", pod.meta.name, end.describe());
    match ended.container() {
        Some(init) if init.kind == ContainerKind::Init && end.outcome == Outcome::Failed => {
            format!("Init container {} of pod {what}", init.name)
        }
        _ => format!("Pod {what}"),
    }
}
