//! The next status, while the plan builds it.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use slipway_messages::output::MayHoldOutput;
use slipway_reconcile::claim::{ClaimUpdate, QueueTransition};
use slipway_reconcile::journal::{self, MAX_MESSAGE_BYTES};
use slipway_reconcile::{KubeEvent, pod_wait};
use slipway_resources::failure::{Failure, TransitionFailure};
use slipway_resources::kinds::JobKind;
use slipway_resources::lifecycle::{Attempt, EventName, Phase, Transition, last_step};
use slipway_resources::reason::Reason;
use slipway_resources::status::{JobRecord, JobStatus};

use super::conditions::Conditions;
use super::effects::{Effects, Wait};
use super::{Observed, Plan, observer};

const MAX_WARNINGS: usize = 20;
const MAX_WARNING_BYTES: usize = 400;

pub(super) struct NextStatus {
    /// The fields that upstream defines. `slipway` is set from `record` at the end.
    pub upstream: JobStatus,
    pub record: JobRecord,
    /// The Events that report the changes to the status.
    pub events: Vec<KubeEvent>,
    /// The attempts that this plan adds to the record.
    pub ended: Vec<Attempt>,
    max_unfinished_pods: Option<usize>,
    kind: &'static JobKind,
    now: Timestamp,
}

impl NextStatus {
    pub fn new(observed: &Observed, upstream: JobStatus, record: JobRecord) -> Self {
        Self {
            upstream,
            record,
            events: Vec::new(),
            ended: Vec::new(),
            max_unfinished_pods: None,
            kind: observed.kind,
            now: observed.now,
        }
    }

    /// The present time in whole seconds, as upstream's fields have it.
    pub fn time(&self) -> Time {
        Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now))
    }

    pub fn is_finished(&self) -> bool {
        self.record.phase.is_finished()
    }

    pub fn finished_at(&self) -> Option<Timestamp> {
        self.upstream.completion_time.as_ref().filter(|_| self.is_finished()).map(|time| time.0)
    }

    pub fn conditions(&mut self) -> Conditions<'_> {
        Conditions {
            now: self.time(),
            kind: self.kind,
            record: &self.record,
            list: &mut self.upstream.conditions,
            events: &mut self.events,
        }
    }

    pub fn transition(
        &mut self,
        event: EventName,
        phase: Phase,
        reason: impl Into<String>,
        message: &str,
    ) {
        let reason = reason.into();
        let message = journal::head(message, MAX_MESSAGE_BYTES);
        self.record.phase = phase;
        self.record.reason = reason.clone();
        self.record.message = message.clone();
        self.record.disrupted_pod = None;
        if matches!(event, EventName::Queued | EventName::Admitted | EventName::Preempted) {
            let warning = event == EventName::Preempted;
            self.events.push(KubeEvent { warning, ..KubeEvent::normal(&reason, &message) });
        }
        let time = Timestamp::from_millisecond(self.now.as_millisecond()).unwrap_or(self.now);
        let transition = Transition { number: 0, event, phase, reason, message, time };
        let JobRecord { transitions, failures, .. } = &mut self.record;
        journal::append(transitions, transition);
        failures.retain(|it| transitions.iter().any(|step| step.number == it.transition));
        if phase.is_finished() {
            let now = self.time();
            self.upstream.completion_time.get_or_insert(now);
            self.record.draining = false;
            self.record.backoff = None;
            self.record.interrupted_at = None;
            self.record.rejection = None;
        }
        self.conditions().sync_with_phase();
    }

    /// A transition by the event that is named after the phase.
    pub fn enter(&mut self, phase: Phase, reason: impl Into<String>, message: &str) {
        self.transition(observer::event_of(phase), phase, reason, message);
    }

    pub fn fail(&mut self, reason: Reason, message: String) {
        self.enter(Phase::Failed, reason, &message);
    }

    /// Names the failure that led to the latest transition.
    pub fn attribute(&mut self, failure: Failure) {
        let transition = self.record.transitions.last().map_or(0, |last| last.number);
        self.record.failures.push(TransitionFailure { transition, failure });
    }

    pub fn fail_if_invalid(&mut self, error: Option<String>) {
        if let Some(error) = error {
            self.fail(Reason::InvalidSpec, error);
        }
    }

    /// Notes that the plan creates pods.
    pub fn mark_started(&mut self) {
        let now = self.time();
        self.upstream.start_time.get_or_insert(now);
        if self.record.phase == Phase::Pending {
            self.record.phase = Phase::Starting;
        }
    }

    /// Stops every live pod, and creates none until they have all gone.
    pub fn drain(&mut self) {
        self.record.draining = true;
        self.record.launched = false;
    }

    /// Stores the claim and its transitions, and returns the rest of the update.
    pub fn apply_claim(&mut self, update: ClaimUpdate) -> Effects {
        self.record.claim = update.claim;
        self.max_unfinished_pods = update.max_unfinished_pods.or(self.max_unfinished_pods);
        for QueueTransition { event, phase, cause } in update.transitions {
            self.transition(event, phase, cause.reason, &cause.message);
            // As after a suspension, the pods stop and the deadline counts from the next start.
            if phase == Phase::Queued {
                self.record.draining |= self.upstream.start_time.take().is_some();
                self.record.launched = false;
                self.record.backoff = None;
            }
        }
        let mut effects = Effects::default();
        match update.wait {
            Some(cause) if cause.needs_attention() => effects.block(cause.reason, cause.message),
            Some(cause) => effects.wait(cause.reason, cause.message),
            None => {}
        }
        effects.warnings = update.warnings;
        effects.requeue_at(update.requeue);
        effects
    }

    pub fn into_plan(mut self, observed: &Observed, mut effects: Effects) -> Plan {
        let wait = effects.wait.take().map(Wait::with_advice);
        effects.requeue_at(self.trace_wait(wait.as_ref()));
        let requeue = effects.next_requeue(self.now);
        self.events.extend(effects.events);
        self.show_wait(wait);
        let of_manifest = observed.checked.problems.warnings().map(ToString::to_string);
        self.show_warnings(of_manifest.chain(effects.warnings));
        self.record.roles.retain(|_, role| *role != Default::default());
        let ended = Vec::from_iter(self.ended.iter().cloned().map(MayHoldOutput::without_output));
        journal::append_attempts(&mut self.record.attempts, &ended, &self.record.message);

        // `launched` can be derived from the pods, so it is set only along with another change.
        let old = &*observed.view.status;
        let launched = self.record.launched;
        self.record.launched &= old.slipway.as_ref().is_none_or(|old| old.launched);
        let mut status = JobStatus { slipway: Some(self.record), ..self.upstream };
        if status != *old {
            status.slipway.iter_mut().for_each(|record| record.launched = launched);
        }
        Plan {
            status,
            actions: effects.actions,
            events: self.events,
            ended: self.ended,
            requeue,
            max_unfinished_pods: self.max_unfinished_pods,
        }
    }

    /// Leaves a transition for a wait that needs attention, and returns when to look again.
    fn trace_wait(&mut self, wait: Option<&Wait>) -> Option<Timestamp> {
        let wait = wait.filter(|it| it.needs_attention).map(|it| (&*it.reason, &*it.message));
        let JobRecord { transitions, blocked_since, phase, .. } = &mut self.record;
        pod_wait::trace(transitions, blocked_since, *phase, wait, self.now)
    }

    fn show_wait(&mut self, wait: Option<Wait>) {
        let is_finished = self.is_finished();
        let shorten =
            |it: Wait| Wait { message: journal::head(&it.message, MAX_MESSAGE_BYTES), ..it };
        let wait = wait.map(shorten);
        // A finished job keeps the reason for its end, so only the condition can show a wait.
        self.conditions().show_wait(wait.as_ref().filter(|it| it.needs_attention || is_finished));
        if is_finished {
            return;
        }
        let record = &mut self.record;
        let shown = wait.unwrap_or_else(|| match last_step(&record.transitions) {
            _ if record.phase == Phase::Pending => Wait::new(
                Reason::Created,
                "Asking Kubernetes to accept its pods, and what they need.",
            ),
            Some(last) if last.phase == record.phase => Wait::new(&last.reason, &last.message),
            _ => Wait::new(record.phase.as_str(), ""),
        });
        record.reason = shown.reason;
        record.message = shown.message;
    }

    fn show_warnings(&mut self, warnings: impl Iterator<Item = String>) {
        let warnings = warnings.take(MAX_WARNINGS).map(|it| journal::head(&it, MAX_WARNING_BYTES));
        let warnings = Vec::from_iter(warnings);
        for new in warnings.iter().filter(|warning| !self.record.warnings.contains(warning)) {
            self.events.push(KubeEvent::warning(Reason::ManifestWarning, new));
        }
        self.record.warnings = warnings;
    }
}
