//! What a message changes in history, as pure functions.
//!
//! Whatever the order of messages: `sequence` counts from 1 with no gaps, `created` comes first
//! and once, a kind that ends once has at most one outcome, and nothing follows `deleted` unless a
//! report proves that the object still exists. The event `found` then retracts the deletion.

#[cfg(test)]
mod tests;

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use slipway_kinds::Kind;
use slipway_messages::cause::Cause;
use slipway_messages::clock::{Clock, Span};
use slipway_messages::event::{Event, EventData, deletion_id, transition_id};
use slipway_messages::internal::{Inventory, Report};
use slipway_messages::output::MayHoldOutput;
use slipway_messages::rest::Job;
use slipway_resources::failure::Failure;
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_store::{Missing, Record};

/// A job's next row, and the events that lead to it.
#[derive(Debug, PartialEq)]
pub struct Update {
    pub record: Record,
    pub events: Vec<Event>,
    /// The spans of its time that those events end.
    pub spans: Vec<Span>,
}

/// What a report tells of one of its transitions, beyond the transition itself.
#[derive(Default)]
struct Remarks {
    /// How many steps just before it were lost.
    missed: u32,
    failure: Option<Failure>,
    image: Option<String>,
    stall_timeout: SignedDuration,
}

impl Remarks {
    fn of(report: &Report, step: &Transition, missed: u32) -> Self {
        let cause = report.failures.iter().find(|it| it.transition == step.number);
        let run = report.runs.iter().rfind(|run| {
            step.event == EventName::Succeeded
                && (run.phase, run.finished_at) == (step.phase, step.time)
        });
        let silence = report.stall_timeout_seconds.unwrap_or_default();
        Self {
            missed,
            failure: cause.map(|it| it.failure.clone()),
            image: run.and_then(|run| run.image.clone()),
            stall_timeout: SignedDuration::try_from_secs_f64(silence).unwrap_or_default(),
        }
    }
}

/// Whether the report describes a later state than history has.
pub fn is_newer(stored: Option<&Record>, report: &Report) -> bool {
    let Some(stored) = stored else { return true };
    match (stored.job.deleted_at, stored.missing) {
        (None, _) => report.version > stored.version,
        (Some(_), None) => false,
        // The object has been written since the list that lacked it. An older report proves
        // nothing.
        (Some(_), Some(Missing { version: Some(listed) })) => report.version > listed,
        // The scope of that inventory is unknown, so any current report proves that the object
        // exists.
        (Some(_), Some(Missing { version: None })) => {
            report.version > stored.version
                || (report.version == stored.version && report.deleted_at.is_none())
        }
    }
}

/// Applies a report. `known` holds the ids of those of its transitions that are already events.
/// `None` means that nothing changes.
pub fn report(stored: Option<&Record>, known: &HashSet<String>, report: &Report) -> Option<Update> {
    let mut update = match stored {
        Some(stored) if !is_newer(Some(stored), report) => Update::of(stored.clone()),
        _ => advance(stored, known, report),
    };
    // The attempts of a large job are spread over several reports of one version.
    let may_add = update.record.job.deleted_at.is_none() || !report.attempts.is_empty();
    if report.version == update.record.version && may_add {
        update.set_cause(stored.and_then(|stored| stored.job.cause.as_ref()), report);
    }
    if let Some(time) = report.deleted_at.filter(|_| update.record.job.deleted_at.is_none()) {
        update.delete(time, "Deleted", "");
    }
    (stored != Some(&update.record)).then_some(update)
}

/// Marks a job as deleted because an inventory that covers it does not list it.
pub fn missing_from_inventory(stored: &Record, inventory: &Inventory) -> Option<Update> {
    // A job that was made after the list was taken is missing from it too.
    if stored.version > inventory.version || stored.job.deleted_at.is_some() {
        return None;
    }
    let mut update = Update::of(stored.clone());
    let message =
        "The job was deleted while Slipway was not watching; the time is when it noticed.";
    update.delete(inventory.time, "FoundMissing", message);
    update.record.missing = Some(Missing { version: Some(inventory.version) });
    Some(update)
}

fn advance(stored: Option<&Record>, known: &HashSet<String>, report: &Report) -> Update {
    let mut update = Update::of(refreshed(stored, report));
    match stored.map(|stored| (&stored.job, stored.job.deleted_at)) {
        None => update.create(report),
        Some((job, Some(deleted_at))) => update.retract_deletion(job, deleted_at, report),
        Some((_, None)) => {}
    }
    let kind = Kind::find(&report.object.api_version, &report.object.kind);
    let ends_once = kind.is_some_and(|kind| kind.properties().ends_once);
    match stored.map(|stored| &stored.job) {
        Some(ended) if ends_once && matches!(ended.phase, Phase::Succeeded | Phase::Failed) => {
            update.keep_outcome(ended);
        }
        _ => update.emit_transitions(known, report, ends_once),
    }
    update
}

/// A record with the report's state, and the stored record's counters.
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
        submitter: stored.and_then(|stored| stored.job.submitter.clone()),
        time: None,
        after: report.after.clone(),
    };
    // The first namespace UID is kept, because a late report may carry that of a recreated
    // namespace.
    let namespace_uid = stored.map(|stored| &stored.namespace_uid).filter(|uid| !uid.is_empty());
    Record {
        job,
        namespace_uid: namespace_uid.cloned().unwrap_or(object.namespace_uid),
        version: report.version,
        transition: stored.map_or(0, |stored| stored.transition),
        sequence: stored.map_or(0, |stored| stored.sequence),
        run_time: stored.map(|stored| stored.run_time).unwrap_or_default(),
        clock: stored.map_or(Some(Clock::default()), |stored| stored.clock.clone()),
        found_at: stored.and_then(|stored| stored.found_at),
        missing: None,
    }
}

impl Update {
    fn of(record: Record) -> Self {
        Self { record, events: Vec::new(), spans: Vec::new() }
    }

    /// Starts the clock of work that has left `Pending` by `next_step` without a transition.
    fn start_clock(&mut self, report: &Report, next_step: Timestamp) {
        let grants = report.claim.iter().flat_map(|claim| {
            claim.grant.iter().chain(claim.returned.as_ref().map(|returned| &returned.grant))
        });
        if let Some(clock) = &mut self.record.clock {
            clock.start(grants.map(|grant| grant.since).chain(report.started_at), next_step);
        }
    }

    /// `created` has one id and comes first, even if the log has lost it or is still empty.
    fn create(&mut self, report: &Report) {
        let logged = report.transitions.iter().find(|it| it.event == EventName::Created);
        let created = logged.cloned().unwrap_or_else(|| Transition {
            reason: "Created".to_owned(),
            ..synthetic_transition(EventName::Created, Phase::Pending, report.created_at)
        });
        self.emit_once(&created);
        self.record.transition = 1;
    }

    /// Retracts a deletion. The event has the deletion's time, so that the run time has no gap.
    fn retract_deletion(&mut self, deleted_job: &Job, deleted_at: Timestamp, report: &Report) {
        let reached = report.transitions.iter().rfind(|it| it.number <= self.record.transition);
        let phase = match deleted_job.phase {
            Phase::Deleted => reached.map_or(Phase::Pending, |it| it.phase),
            outcome => outcome,
        };
        let found = Transition {
            reason: "Found".to_owned(),
            message: "The job was not deleted after all.".to_owned(),
            ..synthetic_transition(EventName::Found, phase, deleted_at)
        };
        self.record.found_at = Some(deleted_at);
        self.emit(transition_id(&report.object.uid, &found), &found, Remarks::default());
    }

    fn emit_transitions(&mut self, known: &HashSet<String>, report: &Report, ends_once: bool) {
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
            let is_emitted_by_history = matches!(
                transition.event,
                EventName::Created | EventName::Deleted | EventName::Found
            );
            let is_repeat = known.contains(&id) || self.events.iter().any(|event| event.id == id);
            if is_emitted_by_history || is_repeat {
                continue;
            }
            if transition.phase != Phase::Pending
                && !matches!(transition.event, EventName::Queued | EventName::Admitted)
            {
                self.start_clock(report, transition.time);
            }
            self.emit(id, transition, Remarks::of(report, transition, missed));
            if ends_once && matches!(transition.event, EventName::Succeeded | EventName::Failed) {
                return self.end_with(transition);
            }
        }
        if report.phase == Phase::Starting {
            self.start_clock(report, crate::limits::LATEST);
        }
        if ends_once {
            self.emit_missing_outcome();
        }
    }

    fn set_cause(&mut self, earlier: Option<&Cause>, report: &Report) {
        let job = &mut self.record.job;
        let earlier_attempt = earlier.and_then(|cause| cause.attempt.as_ref());
        // Deletion replaces the reason, which may have been the only record of the problem.
        let (phase, reason, message) = match job.phase {
            Phase::Deleted => (report.phase, &report.reason, &report.message),
            phase => (phase, &job.reason, &job.message),
        };
        let attempts = report.attempts.iter().chain(earlier_attempt);
        job.cause = Cause::of(phase, reason, message, &report.transitions, attempts);
    }

    /// Makes the record agree with the outcome event that was just emitted.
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
    fn emit_missing_outcome(&mut self) {
        let job = &self.record.job;
        let event = match job.phase {
            Phase::Succeeded => EventName::Succeeded,
            Phase::Failed => EventName::Failed,
            _ => return,
        };
        self.emit_once(&Transition {
            reason: job.reason.clone(),
            message: job.message.clone(),
            ..synthetic_transition(event, job.phase, job.finished_at.unwrap_or(job.created_at))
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
        let job = &mut self.record.job;
        job.deleted_at = Some(time);
        job.pods.active = 0;
        if !job.phase.is_finished() {
            job.phase = Phase::Deleted;
            job.reason = reason.to_owned();
            job.message = message.to_owned();
        }
        // Consumers drop repeated ids, so a deletion after a retracted one needs a new id.
        let id = match self.record.found_at {
            None => deletion_id(&job.uid),
            Some(found) => format!("{}-{}", deletion_id(&job.uid), found.as_millisecond()),
        };
        let deleted = Transition {
            reason: reason.to_owned(),
            message: message.to_owned(),
            ..synthetic_transition(EventName::Deleted, job.phase, time)
        };
        self.emit(id, &deleted, Remarks::default());
    }

    /// For an event that a job has at most once, so that its name is enough for an id.
    fn emit_once(&mut self, transition: &Transition) {
        self.emit(
            format!("{}-{}", self.record.job.uid, transition.event),
            transition,
            Remarks::default(),
        );
    }

    fn emit(&mut self, id: String, transition: &Transition, remarks: Remarks) {
        let Remarks { missed, failure, image, stall_timeout } = remarks;
        if let Some(clock) = &mut self.record.clock {
            self.spans.extend(clock.step(transition, failure.as_ref(), stall_timeout));
        }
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
            failure,
            image,
        };
        crate::limits::truncate_event(&mut data);
        self.events.push(Event::new(id, transition.event, transition.time, data));
    }
}

/// A transition that the status service makes up, because no reconciler's log holds it.
fn synthetic_transition(event: EventName, phase: Phase, time: Timestamp) -> Transition {
    Transition { number: 0, event, phase, reason: String::new(), message: String::new(), time }
}
