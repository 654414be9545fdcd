//! Where a pass starts from: the job's record, or the best that can be had without it.

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use slipway_reconcile::{KubeEvent, journal};
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::status::{JobRecord, JobStatus};

use super::status::NextStatus;
use super::{Observed, conditions, observer, verdict};
use crate::observe::PodPhase;

pub(super) fn next_status(seen: &Observed) -> NextStatus {
    let mut status = JobStatus::clone(&seen.view.status);
    let kept = status.slipway.take();
    let mut draft = match (kept, &seen.view.remembered) {
        (Some(record), _) => NextStatus::new(seen, status, record),
        (None, Some(last)) => restore(seen, status, last),
        (None, None) => rebuild(seen, status),
    };
    // As upstream does, take it as final when another client has ended the job.
    if let Some((phase, shown)) = conditions::phase_shown(&draft.status)
        && phase.is_finished()
        && !draft.is_finished()
    {
        let event =
            if phase == Phase::Succeeded { EventName::Succeeded } else { EventName::Failed };
        let (reason, message) = (journal::head(&shown.reason, 100), shown.message.clone());
        draft.transition(event, phase, &reason, message);
    }
    if draft.is_finished() && draft.status.completion_time.is_none() {
        draft.status.completion_time = Some(draft.time());
    }
    conditions::follow_phase(&mut draft);
    draft
}

fn restore(seen: &Observed, mut status: JobStatus, last: &JobStatus) -> NextStatus {
    let or_last = |time: Option<Time>, last: &Option<Time>| time.or_else(|| last.clone());
    status.start_time = or_last(status.start_time, &last.start_time);
    status.completion_time = or_last(status.completion_time, &last.completion_time);
    status.model_version_name = status.model_version_name.or(last.model_version_name.clone());
    if status.conditions.is_empty() {
        status.conditions = last.conditions.clone();
    }
    if status.replica_statuses.is_empty() {
        status.replica_statuses = last.replica_statuses.clone();
    }
    NextStatus::new(seen, status, last.slipway.clone().unwrap_or_default())
}

/// For a new job this finds nothing. Otherwise another operator ran the job until now, or a
/// client erased the record while no reconciler had a copy.
fn rebuild(seen: &Observed, status: JobStatus) -> NextStatus {
    let mut record = JobRecord::default();
    record.transitions.push(journal::created(seen.view.created));
    record.retries = seen.own_pods().map(|pod| pod.retries_at_start).max().unwrap_or(0);
    let has_pods = seen.own_pods().next().is_some();
    if has_pods {
        record.phase = Phase::Starting;
        // History may have this very step, from the time when the job was only observed.
        if let Some(step) = observer::steps(seen.view).pop().filter(|s| s.phase == Phase::Running) {
            (record.phase, record.message) = (step.phase, step.message.clone());
            record.transitions.push(step);
        }
    }
    let has_past = has_pods || !status.conditions.is_empty();
    let mut draft = NextStatus::new(seen, status, record);
    if !has_past {
        return draft;
    }
    recover_successes(seen, &mut draft);
    recover_restarts(seen, &mut draft);
    if has_pods && draft.status.start_time.is_none() {
        draft.status.start_time = seen.own_pods().map(|pod| pod.created).min().map(Time);
    }
    // Its schedule has been followed until now, by whoever ran it.
    draft.record.last_schedule_time =
        seen.checked.job.as_ref().and_then(|j| j.cron()).map(|_| seen.now);
    let message = "status.slipway was missing, and was rebuilt from the job's pods and conditions; \
                   earlier retries and attempts may be lost";
    draft.emit(KubeEvent::warning("StatusRebuilt", message));
    draft
}

/// Restarts in place that a world has already come through are no reason to restart it whole.
fn recover_restarts(seen: &Observed, draft: &mut NextStatus) {
    let Some(job) = seen.checked.job.as_ref().filter(|job| job.restarts_whole()) else { return };
    for role in &job.roles {
        let pods =
            seen.own_pods().filter(|pod| pod.role == role.lower_name && pod.index < role.replicas);
        for pod in pods {
            let (restarts, _) = verdict::restarts(pod, &role.main_container, false, seen.now);
            let record = draft.record.roles.entry(role.name.clone()).or_default();
            record.past_attempts.set(pod.index, pod.attempt.unwrap_or(1) - 1);
            record.counted_restarts.set(pod.index, restarts);
            draft.record.retries = draft.record.retries.saturating_add(restarts);
        }
    }
}

/// Replicas whose pods are gone had succeeded, if that is exactly what upstream's counts need.
fn recover_successes(seen: &Observed, draft: &mut NextStatus) {
    for role in seen.checked.job.iter().flat_map(|job| &job.roles) {
        let pods = || seen.own_pods().filter(|pod| pod.role == role.lower_name);
        let present: HashSet<u32> = pods().map(|pod| pod.index).collect();
        let gone: Vec<u32> = (0..role.replicas).filter(|index| !present.contains(index)).collect();
        let visible =
            pods().filter(|pod| pod.phase == PodPhase::Succeeded && !pod.has_finalizer).count();
        let counted =
            draft.status.replica_statuses.get(&role.name).map_or(0, |role| role.succeeded);
        if usize::try_from(counted).is_ok_and(|counted| counted >= visible + gone.len()) {
            let record = draft.record.roles.entry(role.name.clone()).or_default();
            gone.into_iter().for_each(|index| record.succeeded.insert(index));
        }
    }
}
