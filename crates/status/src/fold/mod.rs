//! What a message changes in history, as pure functions.
//!
//! Whatever the order of messages: `sequence` counts from 1 with no gaps, `created` comes first
//! and once, a training job has at most one outcome, and nothing follows `deleted` unless a report
//! proves it wrong. `found` then says so.

#[cfg(test)]
mod tests;

use std::collections::HashSet;

use jiff::Timestamp;
use slipway_kinds::Kind;
use slipway_messages::{
    cause::Cause,
    event::{Event, EventData, deletion_id, transition_id},
    internal::{Report, RollCall},
    output::Quoting,
    rest::Job,
};
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_store::{Missing, Record};

/// A job's next row, and the events that lead to it.
#[derive(Debug, PartialEq)]
pub struct Step {
    pub record: Record,
    pub events: Vec<Event>,
}

/// Whether the report describes a later state than history has.
pub fn is_news(stored: Option<&Record>, report: &Report) -> bool {
    let Some(stored) = stored else { return true };
    match (stored.job.deleted_at, stored.missing) {
        (None, _) => report.version > stored.version,
        (Some(_), None) => false,
        // The object has been written since the list that lacked it. An older report is only late.
        (Some(_), Some(Missing { version: Some(listed) })) => report.version > listed,
        // Nobody knows where that roll call looked, so any sign of life counts.
        (Some(_), Some(Missing { version: None })) => {
            report.version > stored.version
                || (report.version == stored.version && report.deleted_at.is_none())
        }
    }
}

/// Takes a report. `known` holds the ids of those of its transitions that are already events.
/// `None` means that nothing changes.
pub fn report(stored: Option<&Record>, known: &HashSet<String>, report: &Report) -> Option<Step> {
    let mut step = match stored {
        Some(stored) if !is_news(Some(stored), report) => {
            Step { record: stored.clone(), events: Vec::new() }
        }
        _ => advance(stored, known, report),
    };
    // The attempts of a large job are spread over several reports of one version.
    let may_add = step.record.job.deleted_at.is_none() || !report.attempts.is_empty();
    if report.version == step.record.version && may_add {
        step.blame(stored.and_then(|stored| stored.job.cause.as_ref()), report);
    }
    if let Some(time) = report.deleted_at.filter(|_| step.record.job.deleted_at.is_none()) {
        step.delete(time, "Deleted", "");
    }
    (stored != Some(&step.record)).then_some(step)
}

/// Takes the absence of a live job from the roll call that covers it.
pub fn absence(stored: &Record, roll: &RollCall) -> Option<Step> {
    // A job that was made after the list was taken is missing from it too.
    if stored.version > roll.version || stored.job.deleted_at.is_some() {
        return None;
    }
    let mut step = Step { record: stored.clone(), events: Vec::new() };
    let message =
        "The job was deleted while Slipway was not watching; the time is when it noticed.";
    step.delete(roll.time, "FoundMissing", message);
    step.record.missing = Some(Missing { version: Some(roll.version) });
    Some(step)
}

fn advance(stored: Option<&Record>, known: &HashSet<String>, report: &Report) -> Step {
    let mut step = Step { record: refreshed(stored, report), events: Vec::new() };
    match stored.map(|stored| (&stored.job, stored.job.deleted_at)) {
        None => step.create(report),
        Some((job, Some(deleted_at))) => step.find(job, deleted_at, report),
        Some((_, None)) => {}
    }
    let kind = Kind::find(&report.object.api_version, &report.object.kind);
    let ends_once = kind.is_some_and(|kind| kind.properties().ends_once);
    match stored.map(|stored| &stored.job) {
        Some(ended) if ends_once && matches!(ended.phase, Phase::Succeeded | Phase::Failed) => {
            step.keep_outcome(ended);
        }
        _ => step.follow_log(known, report, ends_once),
    }
    step
}

/// The report's state, with what history already knew.
fn refreshed(stored: Option<&Record>, report: &Report) -> Record {
    let object = report.object.clone();
    let job = Job {
        uid: object.uid,
        cluster: object.cluster,
        namespace: object.namespace,
        name: object.name,
        api_version: object.api_version,
        kind: object.kind,
        phase: report.phase,
        reason: report.reason.clone(),
        message: report.message.clone(),
        labels: report.labels.clone(),
        queue: report.queue.clone(),
        resources: report.resources.clone(),
        details: report.details.clone(),
        pods: report.pods,
        retries: report.retries,
        created_at: report.created_at,
        started_at: report.started_at,
        finished_at: report.finished_at,
        deleted_at: None,
        run_seconds: None,
        cause: None,
    };
    // The first one stays: a late report may name a new namespace of the same name.
    let owner = stored.map(|stored| &stored.namespace_uid).filter(|uid| !uid.is_empty());
    Record {
        job,
        namespace_uid: owner.cloned().unwrap_or(object.namespace_uid),
        version: report.version,
        transition: stored.map_or(0, |stored| stored.transition),
        sequence: stored.map_or(0, |stored| stored.sequence),
        run_time: stored.map(|stored| stored.run_time).unwrap_or_default(),
        found_at: stored.and_then(|stored| stored.found_at),
        missing: None,
    }
}

impl Step {
    /// `created` has one id and comes first, even if the log has lost it or is still empty.
    fn create(&mut self, report: &Report) {
        let logged = report.transitions.iter().find(|step| step.event == EventName::Created);
        let created = logged.cloned().unwrap_or_else(|| Transition {
            reason: "Created".to_owned(),
            ..unlogged(EventName::Created, Phase::Pending, report.created_at)
        });
        self.emit_once(&created);
        self.record.transition = 1;
    }

    /// Takes back a deletion as of its own time, so that the job's run time has no hole.
    fn find(&mut self, lost: &Job, deleted_at: Timestamp, report: &Report) {
        let reached = report.transitions.iter().rfind(|it| it.number <= self.record.transition);
        let phase = match lost.phase {
            Phase::Deleted => reached.map_or(Phase::Pending, |step| step.phase),
            outcome => outcome,
        };
        let found = Transition {
            reason: "Found".to_owned(),
            message: "The job was not deleted after all.".to_owned(),
            ..unlogged(EventName::Found, phase, deleted_at)
        };
        self.record.found_at = Some(deleted_at);
        self.emit(transition_id(&report.object.uid, &found), &found, 0);
    }

    fn follow_log(&mut self, known: &HashSet<String>, report: &Report, ends_once: bool) {
        let reached = self.record.transition;
        let mut previous = 0;
        for transition in &report.transitions {
            // A log that was rebuilt starts its numbers again, below those that history reached.
            if reached < transition.number {
                previous = previous.max(reached);
            }
            let missed = transition.number.saturating_sub(previous).saturating_sub(1);
            previous = transition.number;
            self.record.transition = transition.number;

            let id = transition_id(&report.object.uid, transition);
            let is_ours = matches!(
                transition.event,
                EventName::Created | EventName::Deleted | EventName::Found
            );
            if is_ours || known.contains(&id) || self.events.iter().any(|event| event.id == id) {
                continue;
            }
            self.emit(id, transition, missed);
            if ends_once && matches!(transition.event, EventName::Succeeded | EventName::Failed) {
                return self.end_with(transition);
            }
        }
        if ends_once {
            self.supply_outcome();
        }
    }

    fn blame(&mut self, earlier: Option<&Cause>, report: &Report) {
        let job = &mut self.record.job;
        let suspect = earlier.and_then(|cause| cause.attempt.as_ref());
        // Deletion replaces the reason, which may have been all that told of the trouble.
        let (phase, reason, message) = match job.phase {
            Phase::Deleted => (report.phase, &report.reason, &report.message),
            phase => (phase, &job.reason, &job.message),
        };
        let attempts = report.attempts.iter().chain(suspect);
        job.cause = Cause::of(phase, reason, message, &report.transitions, attempts);
    }

    /// The row agrees with the outcome that consumers were told.
    fn end_with(&mut self, outcome: &Transition) {
        let job = &mut self.record.job;
        if job.phase != outcome.phase {
            job.phase = outcome.phase;
            job.reason.clone_from(&outcome.reason);
            job.message.clone_from(&outcome.message);
            job.finished_at = Some(outcome.time);
        }
    }

    /// A finished job gets its event even if its log has lost the transition.
    fn supply_outcome(&mut self) {
        let job = &self.record.job;
        let event = match job.phase {
            Phase::Succeeded => EventName::Succeeded,
            Phase::Failed => EventName::Failed,
            _ => return,
        };
        self.emit_once(&Transition {
            reason: job.reason.clone(),
            message: job.message.clone(),
            ..unlogged(event, job.phase, job.finished_at.unwrap_or(job.created_at))
        });
    }

    fn keep_outcome(&mut self, ended: &Job) {
        let job = &mut self.record.job;
        job.phase = ended.phase;
        job.reason.clone_from(&ended.reason);
        job.message.clone_from(&ended.message);
        job.finished_at = ended.finished_at.or(job.finished_at);
    }

    fn delete(&mut self, time: Timestamp, reason: &str, message: &str) {
        let (reason, message) = (reason.to_owned(), message.to_owned());
        let job = &mut self.record.job;
        job.deleted_at = Some(time);
        job.pods.active = 0;
        if !job.phase.is_finished() {
            job.phase = Phase::Deleted;
            job.reason.clone_from(&reason);
            job.message.clone_from(&message);
        }
        // The id of a deletion that was taken back is spent.
        let id = match self.record.found_at {
            None => deletion_id(&job.uid),
            Some(found) => format!("{}-{}", deletion_id(&job.uid), found.as_millisecond()),
        };
        let deleted =
            Transition { reason, message, ..unlogged(EventName::Deleted, job.phase, time) };
        self.emit(id, &deleted, 0);
    }

    /// For an event that a job has at most once, so that its name is enough for an id.
    fn emit_once(&mut self, transition: &Transition) {
        self.emit(format!("{}-{}", self.record.job.uid, transition.event), transition, 0);
    }

    fn emit(&mut self, id: String, transition: &Transition, missed: u32) {
        self.record.sequence += 1;
        self.record.run_time = self.record.run_time.after(transition);
        let job = &self.record.job;
        let mut data = EventData {
            cluster: job.cluster.clone(),
            namespace: job.namespace.clone(),
            name: job.name.clone(),
            uid: job.uid.clone(),
            api_version: job.api_version.clone(),
            kind: job.kind.clone(),
            sequence: self.record.sequence,
            phase: transition.phase,
            reason: transition.reason.clone(),
            message: transition.message.clone().without_output(),
            queue: job.queue.clone(),
            labels: job.labels.clone(),
            resources: job.resources.clone(),
            missed_transitions: (missed > 0).then_some(missed),
        };
        crate::limits::fit_event(&mut data);
        self.events.push(Event::new(id, transition.event, transition.time, data));
    }
}

/// A step that no reconciler's log holds.
fn unlogged(event: EventName, phase: Phase, time: Timestamp) -> Transition {
    Transition { number: 0, event, phase, reason: String::new(), message: String::new(), time }
}
