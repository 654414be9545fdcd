//! The status that a plan starts from: the stored one, rebuilt if its record is missing.

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use slipway_frameworks::Job;
use slipway_reconcile::{KubeEvent, journal};
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::status::{JobRecord, JobStatus};

use super::status::NextStatus;
use super::{Observed, conditions, observer, verdict};
use crate::observe::PodPhase;

pub(super) fn next_status(observed: &Observed) -> NextStatus {
    let mut upstream = JobStatus::clone(&observed.view.status);
    let mut status = match (upstream.slipway.take(), &observed.view.remembered) {
        (Some(record), _) => NextStatus::new(observed, upstream, record),
        (None, Some(copy)) => from_cached_copy(observed, upstream, copy),
        (None, None) => rebuild(observed, upstream),
    };
    // As upstream does, take it as final when another client has ended the job.
    if let Some((phase, shown)) = conditions::phase_shown(&status.upstream.conditions)
        && phase.is_finished()
        && !status.is_finished()
    {
        let reason = journal::head(&shown.reason, 100);
        status.enter(phase, reason, &shown.message.clone());
    }
    if status.is_finished() && status.upstream.completion_time.is_none() {
        status.upstream.completion_time = Some(status.time());
    }
    status.conditions().sync_with_phase();
    status
}

fn from_cached_copy(observed: &Observed, mut upstream: JobStatus, copy: &JobStatus) -> NextStatus {
    let copy = copy.clone();
    upstream.start_time = upstream.start_time.or(copy.start_time);
    upstream.completion_time = upstream.completion_time.or(copy.completion_time);
    upstream.model_version_name = upstream.model_version_name.or(copy.model_version_name);
    if upstream.conditions.is_empty() {
        upstream.conditions = copy.conditions;
    }
    upstream.trainer_status = upstream.trainer_status.or(copy.trainer_status);
    if upstream.replica_statuses.is_empty() {
        upstream.replica_statuses = copy.replica_statuses;
    }
    NextStatus::new(observed, upstream, copy.slipway.unwrap_or_default())
}

/// A new job gets an empty record. Any other was run by another operator until now, or had its
/// record erased while no reconciler had a copy.
fn rebuild(observed: &Observed, upstream: JobStatus) -> NextStatus {
    let mut status = NextStatus::new(observed, upstream, JobRecord::default());
    let record = &mut status.record;
    record.transitions.push(journal::created(observed.view.created));
    if let Some(first_created) = observed.own_pods().map(|pod| pod.created).min() {
        status.upstream.start_time.get_or_insert(Time(first_created));
        record.retries = observed.own_pods().map(|pod| pod.retries_at_start).max().unwrap_or(0);
        record.phase = Phase::Starting;
        // History may have this same transition, from the time when the job was only observed.
        let last = observer::transitions(observed.view).pop();
        if let Some(running) = last.filter(|it| it.phase == Phase::Running) {
            record.phase = Phase::Running;
            record.message = running.message.clone();
            record.transitions.push(running);
        }
    } else if status.upstream.conditions.is_empty() {
        return status;
    }
    // A job that ended under another operator keeps the times at which it ran and ended.
    if let steps @ [_, running, end] = &observer::transitions(observed.view)[..]
        && running.phase == Phase::Running
        && end.phase.is_finished()
    {
        let record = &mut status.record;
        record.transitions = steps.to_vec();
        record.phase = end.phase;
        record.reason.clone_from(&end.reason);
        record.message.clone_from(&end.message);
    }
    if let Some(spec) = &observed.checked.job {
        recover_successes(observed, spec, &mut status);
        recover_restarts(observed, spec, &mut status.record);
        // Whoever ran the job has started its scheduled runs until now.
        status.record.last_schedule_time = spec.cron().map(|_| observed.now);
    }
    let message = "status.slipway was missing, and was rebuilt from the job's pods and conditions; \
                   earlier retries and attempts may be lost";
    status.events.push(KubeEvent::warning(Reason::StatusRebuilt, message));
    status
}

/// Counts the ranks' earlier container restarts as handled, so that they do not restart the job.
fn recover_restarts(observed: &Observed, spec: &Job, record: &mut JobRecord) {
    for role in spec.roles.iter().filter(|_| spec.restarts_whole()) {
        let pods = observed.own_pods().filter(|pod| pod.role == role.lower_name);
        for pod in pods.filter(|pod| pod.index < role.replicas) {
            let main = pod.main(&role.main_container);
            let (restarts, _) = verdict::restarts(pod, main, false, observed.now);
            let role = record.roles.entry(role.name.clone()).or_default();
            role.past_attempts.set(pod.index, pod.first_attempt() - 1);
            role.counted_restarts.set(pod.index, restarts);
            record.retries = record.retries.saturating_add(restarts);
        }
    }
}

/// Marks the replicas that have no pod as succeeded, if upstream's count covers all of them.
fn recover_successes(observed: &Observed, spec: &Job, status: &mut NextStatus) {
    for role in &spec.roles {
        let pods = || observed.own_pods().filter(|pod| pod.role == role.lower_name);
        let present: HashSet<u32> = pods().map(|pod| pod.index).collect();
        let gone: Vec<u32> = (0..role.replicas).filter(|index| !present.contains(index)).collect();
        let visible = pods().filter(|pod| pod.phase == PodPhase::Succeeded && !pod.has_finalizer);
        let counted = status.upstream.replica_statuses.get(&role.name).map_or(0, |it| it.succeeded);
        if usize::try_from(counted).is_ok_and(|counted| counted >= visible.count() + gone.len()) {
            let record = status.record.roles.entry(role.name.clone()).or_default();
            gone.into_iter().for_each(|index| record.succeeded.insert(index));
        }
    }
}
