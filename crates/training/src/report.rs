//! A job's report to history, made from the status that was written.

use slipway_frameworks::Job;
use slipway_messages::internal::Report;
use slipway_messages::lineage;
use slipway_messages::progress::Progress;
use slipway_messages::rest::PodCounts;
use slipway_resources::claim::Claim;
use slipway_resources::status::ReplicaStatus;
use slipway_resources::training::trainer::TrainerStatus;

use crate::observe::JobView;

/// `None` for a job that has no record, such as one that another controller manages. `job` is
/// `None` if the manifest is not valid.
pub fn of(view: &JobView, job: Option<&Job>) -> Option<Report> {
    let record = view.record().filter(|_| !view.has_unknown_status())?;
    let sum = |count: fn(&ReplicaStatus) -> i32| {
        let roles = view.status.replica_statuses.values();
        roles.map(|role| count(role).max(0) as u32).fold(0, u32::saturating_add)
    };
    let requests = job.map(Job::requests).unwrap_or_default();
    let mut details = job.map(Job::details).unwrap_or_default();
    let code = job.and_then(|job| job.code.as_ref());
    details.extend(code.map(|code| (lineage::CODE.to_owned(), code.digest.clone())));
    Some(Report {
        phase: record.phase,
        reason: record.reason.clone(),
        message: record.message.clone(),
        labels: view.labels.clone(),
        queue: record.claim.as_ref().and_then(Claim::queue).map(str::to_owned),
        claim: record.claim.clone(),
        deleting: view.meta.deleting,
        resources: requests.into_iter().map(|(name, amount)| (name, amount.to_string())).collect(),
        details,
        pods: PodCounts {
            desired: job.map_or(0, Job::total_replicas),
            active: sum(|role| role.active),
            succeeded: sum(|role| role.succeeded),
            failed: sum(|role| role.failed),
        },
        retries: record.retries,
        created_at: view.created,
        started_at: view.status.start_time.as_ref().map(|time| time.0),
        finished_at: view.status.completion_time.as_ref().map(|time| time.0),
        transitions: record.transitions.clone(),
        failures: record.failures.clone(),
        attempts: record.attempts.clone(),
        after: record.after.clone(),
        progress: view.status.trainer_status.as_ref().and_then(progress),
        stall_timeout_seconds: job.and_then(|job| Some(job.policy.stall_timeout?.as_secs_f64())),
        ..Report::default()
    })
}

fn progress(reported: &TrainerStatus) -> Option<Progress> {
    let count = |number: Option<i32>| u32::try_from(number?).ok();
    Some(Progress {
        time: reported.last_updated_time.as_ref()?.0,
        percent: count(reported.progress_percentage),
        remaining_seconds: count(reported.estimated_remaining_seconds),
        metrics: reported.metrics.iter().map(|it| (it.name.clone(), it.value.clone())).collect(),
    })
}
