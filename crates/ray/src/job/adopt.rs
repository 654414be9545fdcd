//! The record of a job that has none: a new job, or one that KubeRay runs or ran.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use slipway_reconcile::journal;
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::ray::{DeploymentState, RayJobRecord, RayJobSpec, Run};

use crate::observe::JobView;

/// An observer has nowhere to keep a count. Its transitions take their numbers and times from
/// KubeRay's fields, and so have the same ids after a restart or a takeover.
const OBSERVED_NUMBER: u32 = 2;

/// The job with the record that KubeRay's fields give it, for history.
pub fn observed_copy(view: &JobView) -> Option<JobView> {
    let spec = RayJobSpec::deserialize(&view.object.spec).unwrap_or_default();
    let mut copy = Some(view.clone()).filter(|_| !spec.is_managed_elsewhere())?;
    // A record from Slipway's time is kept only while nobody else has moved the job on.
    let phase = view.status.phase_by_fields();
    if view.record().is_none_or(|record| record.phase != phase) {
        copy.status.slipway = Some(first_record(view, &spec));
    }
    Some(copy)
}

pub(super) fn first_record(view: &JobView, spec: &RayJobSpec) -> RayJobRecord {
    let (status, created) = (&view.status, view.object.created);
    let time = |time: &Option<Time>| time.as_ref().map_or(created, |time| time.0);
    let mut record = RayJobRecord::default();
    record.phase = status.phase_by_fields();
    record.reason = match (status.reason.as_str(), status.job_deployment_status.as_str()) {
        ("", "") => "Created".to_owned(),
        ("", state) | (state, _) => journal::head(state, 128),
    };
    record.message = journal::head(status.message_without_output(), 1024);
    let failed = status.failed.unwrap_or(0).max(0).unsigned_abs();
    record.retries = failed.saturating_sub((record.phase == Phase::Failed).into());
    record.past_attempts = record.retries;

    let step = |number: u32, event, phase, time: Timestamp| Transition {
        number,
        event,
        phase,
        reason: if phase == Phase::Running { phase.to_string() } else { record.reason.clone() },
        message: if phase == Phase::Running { String::new() } else { record.message.clone() },
        time,
    };
    let has_run = record.phase == Phase::Running
        || (record.phase.is_finished() && !status.job_status.is_empty());
    let started = time(&status.start_time);
    let running =
        has_run.then(|| step(OBSERVED_NUMBER, EventName::Running, Phase::Running, started));
    let last = match record.phase {
        Phase::Succeeded => Some((EventName::Succeeded, time(&status.end_time))),
        Phase::Failed => Some((EventName::Failed, time(&status.end_time))),
        Phase::Restarting => Some((EventName::Restarting, started)),
        Phase::Suspended => Some((EventName::Suspended, started)),
        _ => None,
    };
    let number = OBSERVED_NUMBER + u32::from(has_run);
    let last = last.map(|(event, time)| step(number, event, record.phase, time));
    record.transitions =
        [journal::created(created)].into_iter().chain(running).chain(last).collect();

    use DeploymentState::{Initializing, Running, Waiting};
    record.run = (!status.ray_cluster_name.is_empty()).then(|| Run {
        number: record.past_attempts.saturating_add(1),
        mode: spec.mode(),
        cluster: journal::head(&status.ray_cluster_name, 253),
        is_shared: !spec.cluster_selector.is_empty(),
        id: journal::head(&status.job_id, 256),
        since: started,
        is_adopted: true,
        submitted_at: status.job_state().map(|_| time(&status.ray_job_info.start_time)),
        has_ended: !matches!(status.deployment_state(), Some(Initializing | Waiting | Running)),
        ..Run::default()
    });
    record
}
