//! The record of a job that another operator runs, read from its conditions and pods.
//!
//! The record is never written to the job. Its transitions take their times from the conditions,
//! so any process derives the same ones, and history sees no repeats after a restart or a takeover.

use std::sync::Arc;

use jiff::Timestamp;
use slipway_frameworks::Job;
use slipway_reconcile::journal;
use slipway_resources::lifecycle::{Attempt, EventName, Phase, Transition};
use slipway_resources::reason::Reason;
use slipway_resources::status::{Condition, JobRecord, JobStatus};

use super::conditions::{self, RUNNING, SUSPENDED};
use super::verdict::{self, Evidence, PodVerdict};
use crate::memory::NO_KILLS;
use crate::observe::{JobView, PodView};

/// The job as if its status had our record. `note` says why Slipway only observes the job.
pub fn with_record(view: &JobView, attempts: &[Attempt], note: &str) -> JobView {
    if view.has_unknown_status() {
        return view.clone();
    }
    let mut record = JobRecord::default();
    record.transitions = transitions(view);
    record.attempts = attempts.to_vec();
    record.reason = Reason::Observed.into();
    record.message = note.to_owned();
    record.phase = record.transitions.last().map(|last| last.phase).unwrap_or_default();
    let is_active = view.status.jobs_status.iter().any(|job| job.active > 0);
    if record.phase == Phase::Pending && (view.status.start_time.is_some() || is_active) {
        record.phase = Phase::Starting;
    }
    // No condition says that a TrainJob runs.
    if record.phase == Phase::Starting && view.status.jobs_status.iter().any(|job| job.ready > 0) {
        record.phase = Phase::Running;
    }
    if let Some(last) = record.transitions.last().filter(|last| last.phase.is_finished()) {
        record.reason = last.reason.clone();
        record.message = last.message.clone();
    }
    let status = JobStatus { slipway: Some(record), ..JobStatus::clone(&view.status) };
    let mut view = view.clone();
    view.status = Arc::new(status);
    view
}

/// Conditions keep only the latest of each type, so every transition between the creation and the
/// outcome has the number 2.
pub(super) fn transitions(view: &JobView) -> Vec<Transition> {
    let step = |number, event, phase, shown: &Condition| Transition {
        number,
        event,
        phase,
        reason: journal::head(&shown.reason, 100),
        message: journal::head(&shown.message, journal::MAX_MESSAGE_BYTES),
        time: shown.last_transition_time.as_ref().map_or(view.created, |time| time.0),
    };
    let past = |name| conditions::find(&view.status.conditions, name, "False");
    let mut steps = vec![journal::created(view.created)];
    steps.extend(past(SUSPENDED).map(|it| step(2, EventName::Resumed, Phase::Starting, it)));
    let Some((phase, shown)) = conditions::phase_shown(&view.status.conditions) else {
        return steps;
    };
    if phase.is_finished() {
        steps.extend(past(RUNNING).map(|it| step(2, EventName::Running, Phase::Running, it)));
    }
    let number = if phase.is_finished() && steps.len() > 1 { 3 } else { 2 };
    steps.push(step(number, event_of(phase), phase, shown));
    steps
}

/// The event that leads to a phase which conditions can show.
pub(super) fn event_of(phase: Phase) -> EventName {
    match phase {
        Phase::Succeeded => EventName::Succeeded,
        Phase::Failed => EventName::Failed,
        Phase::Suspended => EventName::Suspended,
        Phase::Restarting => EventName::Restarting,
        _ => EventName::Running,
    }
}

/// Adds the attempts that have ended and are not among `known`.
pub fn note_attempts(job: &Job, pods: &[Arc<PodView>], known: &mut Vec<Attempt>, now: Timestamp) {
    for pod in pods.iter().filter(|pod| pod.meta.is_owned_by(&job.uid)) {
        let Some(role) = pod.role_in(job) else { continue };
        // The job's own operator decides its outcome, and reads no Events for that.
        let evidence = Evidence { seen_stopping: None, kills: Some(&NO_KILLS), now };
        let PodVerdict::Ended(end) = verdict::of_pod(pod, pod.main(&role.main_container), evidence)
        else {
            continue;
        };
        let last = known.iter().rfind(|earlier| earlier.pod == pod.meta.name);
        if last.is_some_and(|last| last.started_at == end.started_at) {
            continue;
        }
        let number = last.map_or(1, |last| last.number + 1);
        known.push(end.into_attempt(role.replica(pod.index), pod, number));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use slipway_reconcile::View;

    use super::*;

    fn steps_of(conditions: &[(&str, &str, u32)]) -> Vec<Transition> {
        let condition = |(name, status, second): &(&str, &str, u32)| {
            let time = format!("2026-01-01T00:00:{second:02}Z");
            json!({"type": name, "status": status, "lastTransitionTime": time})
        };
        let conditions: Vec<_> = conditions.iter().map(condition).collect();
        let raw = serde_json::from_value(json!({"status": {"conditions": conditions}}));
        transitions(&JobView::read(raw.unwrap()).unwrap().1)
    }

    #[test]
    fn a_step_is_the_same_whenever_it_is_first_seen() {
        let running = steps_of(&[("Created", "True", 0), ("Running", "True", 5)]);
        let ended = steps_of(&[("Running", "False", 5), ("Failed", "True", 9)]);
        assert_eq!(running, ended[..2]);
        assert_eq!((ended[2].number, ended[2].event), (3, EventName::Failed));
    }

    #[test]
    fn a_job_that_never_ran_has_no_gap_before_its_outcome() {
        let numbers: Vec<_> = steps_of(&[("Failed", "True", 1)]).iter().map(|s| s.number).collect();
        assert_eq!(numbers, [1, 2]);
    }
}
