//! The plan and the next status, while they are being made.

use std::collections::HashSet;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use slipway_messages::output::MayHoldOutput;
use slipway_reconcile::journal::{self, MAX_MESSAGE_BYTES};
use slipway_reconcile::{KubeEvent, Meta};
use slipway_resources::kinds::JobKind;
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::status::{JobRecord, JobStatus};

use super::{Action, Observed, Plan, Target, conditions};

const MAX_WARNINGS: usize = 20;
const MAX_WARNING_BYTES: usize = 400;

pub(super) struct NextStatus {
    pub kind: &'static JobKind,
    /// Without the record, which joins it at the end.
    pub status: JobStatus,
    pub record: JobRecord,
    pub plan: Plan,
    pub warnings: Vec<String>,
    pub now: Timestamp,
    waiting: Option<Wait>,
    /// The UIDs of what this plan deletes.
    doomed: HashSet<String>,
}

/// Why the job is not further along.
pub(super) struct Wait {
    pub reason: String,
    pub message: String,
    /// It may last until someone acts.
    pub is_trouble: bool,
}

impl NextStatus {
    pub fn new(seen: &Observed, status: JobStatus, record: JobRecord) -> Self {
        Self {
            kind: seen.kind,
            status,
            record,
            plan: Plan::default(),
            warnings: seen.checked.problems.warnings().map(ToString::to_string).collect(),
            now: seen.now,
            waiting: None,
            doomed: HashSet::new(),
        }
    }

    /// Upstream's times are in whole seconds.
    pub fn time(&self) -> Time {
        Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now))
    }

    pub fn is_finished(&self) -> bool {
        self.record.phase.is_finished()
    }

    pub fn transition(&mut self, event: EventName, phase: Phase, reason: &str, message: String) {
        let message = journal::head(&message, MAX_MESSAGE_BYTES);
        let reason = reason.to_owned();
        (self.record.phase, self.record.reason) = (phase, reason.clone());
        self.record.message = message.clone();
        let time = Timestamp::from_millisecond(self.now.as_millisecond()).unwrap_or(self.now);
        if matches!(event, EventName::Queued | EventName::Admitted | EventName::Preempted) {
            let warning = event == EventName::Preempted;
            self.emit(KubeEvent { warning, ..KubeEvent::normal(&reason, &message) });
        }
        let step = Transition { number: 0, event, phase, reason, message, time };
        journal::append(&mut self.record.transitions, step);
        if phase.is_finished() {
            self.status.completion_time = self.status.completion_time.take().or(Some(self.time()));
            (self.record.draining, self.record.backoff) = (false, None);
            (self.record.interrupted_at, self.record.rejection) = (None, None);
            self.waiting = None;
        }
        conditions::follow_phase(self);
    }

    pub fn fail(&mut self, reason: &str, message: String) {
        self.transition(EventName::Failed, Phase::Failed, reason, message);
    }

    /// A wait that ends by itself. The first one given is the one shown.
    pub fn wait(&mut self, reason: &str, message: impl Into<String>) {
        let wait =
            || Wait { reason: reason.to_owned(), message: message.into(), is_trouble: false };
        self.waiting.get_or_insert_with(wait);
    }

    /// A wait that may not end by itself. It is shown in place of one that does.
    pub fn trouble(&mut self, reason: &str, message: String) {
        if !self.has_trouble() {
            let message = journal::head(&message, MAX_MESSAGE_BYTES);
            self.waiting = Some(Wait { reason: reason.to_owned(), message, is_trouble: true });
        }
    }

    pub fn has_trouble(&self) -> bool {
        self.waiting.as_ref().is_some_and(|wait| wait.is_trouble)
    }

    /// Whether `time` has come. If not, the job is looked at again when it does.
    pub fn has_come(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.plan.wake_at = Some(self.plan.wake_at.map_or(time, |sooner| sooner.min(time)));
        }
        time <= self.now
    }

    pub fn act(&mut self, action: Action) {
        self.plan.actions.push(action);
    }

    /// Deletes the object, unless that is already under way.
    pub fn delete(&mut self, target: Target, object: &Meta) {
        if !object.deleting && self.doomed.insert(object.uid.clone()) {
            self.act(Action::Delete(target, object.clone()));
        }
    }

    pub fn is_going(&self, object: &Meta) -> bool {
        object.deleting || self.doomed.contains(&object.uid)
    }

    pub fn emit(&mut self, event: KubeEvent) {
        self.plan.events.push(event);
    }

    /// Whether the status is the one that was observed, so far.
    pub fn is_unchanged(&self, seen: &Observed) -> bool {
        let old = &seen.view.status;
        self.plan.ended.is_empty()
            && old.slipway.as_ref().is_some_and(|old| old.phase == self.record.phase)
    }

    pub fn finish(mut self, seen: &Observed) -> Plan {
        self.say_why();
        self.note_warnings();
        self.record.roles.retain(|_, role| *role != Default::default());
        let ended =
            Vec::from_iter(self.plan.ended.iter().cloned().map(MayHoldOutput::without_output));
        journal::append_attempts(&mut self.record.attempts, &ended, &self.record.message);

        let (old, launched) = (&*seen.view.status, self.record.launched);
        // That every pod exists can be seen again, so it waits for the next write.
        self.record.launched &= old.slipway.as_ref().is_none_or(|old| old.launched);
        let mut status = JobStatus { slipway: Some(self.record), ..self.status };
        if status == *old {
            return Plan { events: Vec::new(), ..self.plan };
        }
        status.slipway.iter_mut().for_each(|record| record.launched = launched);
        Plan { status: Some(status), ..self.plan }
    }

    fn say_why(&mut self) {
        let (waiting, is_finished) = (self.waiting.take(), self.is_finished());
        // An ended job keeps the reason for its end, so only the condition can say what is left.
        conditions::follow_wait(self, waiting.as_ref().filter(|it| it.is_trouble || is_finished));
        if is_finished {
            return;
        }
        let record = &mut self.record;
        (record.reason, record.message) = match (waiting, record.transitions.last()) {
            (Some(wait), _) => (wait.reason, wait.message),
            (None, _) if record.phase == Phase::Pending => (
                "Created".into(),
                "Asking Kubernetes to accept its pods, and what they need.".into(),
            ),
            (None, Some(last)) if last.phase == record.phase => {
                (last.reason.clone(), last.message.clone())
            }
            (None, _) => (record.phase.to_string(), String::new()),
        };
    }

    fn note_warnings(&mut self) {
        let warnings = self.warnings.iter().take(MAX_WARNINGS);
        let warnings: Vec<String> =
            warnings.map(|text| journal::head(text, MAX_WARNING_BYTES)).collect();
        for new in warnings.iter().filter(|warning| !self.record.warnings.contains(warning)) {
            self.plan.events.push(KubeEvent::warning("ManifestWarning", new));
        }
        self.record.warnings = warnings;
    }
}
