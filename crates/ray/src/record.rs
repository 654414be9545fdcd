//! Keeps `status.slipway`, which RayServices and bare RayClusters share.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use slipway_reconcile::claim::QueueTransition;
use slipway_reconcile::{KubeEvent, journal, pod_wait};
use slipway_resources::claim::Cause;
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::problem::Problems;
use slipway_resources::ray::{RayRecord, RayStatus};

use crate::observe::{PodView, RayView};

const MAX_WARNINGS: usize = 20;
const MAX_WARNING_BYTES: usize = 512;
/// An observer has nowhere to keep a count, so every transition after the first has this number.
/// Its event and time come from the conditions, and give it the same id after a restart.
const OBSERVED_NUMBER: u32 = 2;
const MAX_OBSERVED_TRANSITIONS: usize = 20;

/// `status.slipway.reason`. Users see the variants' names, so they must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Reason {
    ValidationFailed,
    RequestRefused,
    SuspendInProgress,
    SuspendComplete,
    HeadNotReady,
    /// It waits for a grant, and the status has the queue's own reason in place of this.
    Queued,

    // Only for a bare cluster.
    WorkersNotReady,
    Ready,

    // Only for a service.
    WaitingForPredecessor,
    PredecessorFailed,
    InitializingTimeout,
    NewCluster,
    /// The dashboard has not been polled since the head, the config or this process changed.
    AwaitingDashboard,
    DashboardUnreachable,
    ServeConfigRejected,
    Deploying,
    ApplicationFailed,
    NoReplicas,
    ZeroServeEndpoints,
    Switching,
    Serving,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A phase, and why the object is in it.
pub struct State {
    pub phase: Phase,
    pub reason: Reason,
    pub message: String,
    queue_reason: Option<String>,
}

impl State {
    pub fn new(phase: Phase, reason: Reason, message: impl AsRef<str>) -> Self {
        let message = journal::head(message.as_ref(), journal::MAX_MESSAGE_BYTES);
        Self { phase, reason, message, queue_reason: None }
    }

    /// The state of an object that waits for a grant, or for a larger one.
    pub fn waiting(phase: Phase, Cause { reason, message }: Cause) -> Self {
        Self { queue_reason: Some(reason), ..Self::new(phase, Reason::Queued, message) }
    }

    /// The state in the phase `Queued`. It has no `wait` until what is `left` of its pods has gone.
    pub fn queued(record: &RayRecord, wait: Option<Cause>, left: Option<String>) -> Self {
        let cause = wait.unwrap_or_else(|| {
            let last = record.transitions.last();
            let parts = last.map(|step| step.message.clone()).into_iter().chain(left);
            let reason = last.map(|step| step.reason.clone()).unwrap_or_default();
            Cause { reason, message: Vec::from_iter(parts).join(" ") }
        });
        Self::waiting(Phase::Queued, cause)
    }

    pub fn reason_text(&self) -> &str {
        self.queue_reason.as_deref().unwrap_or(self.reason.as_str())
    }
}

pub fn warnings(problems: &Problems) -> Vec<String> {
    let warnings = problems.warnings().take(MAX_WARNINGS);
    warnings.map(|warning| journal::head(&warning.to_string(), MAX_WARNING_BYTES)).collect()
}

/// Moves the record to `state`. Returns the Event to record, if that added a transition.
pub fn enter(record: &mut RayRecord, state: State, now: Timestamp) -> Option<KubeEvent> {
    record.reason = state.reason_text().to_owned();
    record.message = state.message;
    let transitions = change_phase(record, state.phase, now);
    let event = match state.phase {
        _ if transitions.is_empty() => None,
        Phase::Degraded => Some(KubeEvent::warning(state.phase.as_str(), &record.message)),
        _ => Some(KubeEvent::normal(state.phase.as_str(), &record.message)),
    };
    transitions.into_iter().for_each(|it| journal::append(&mut record.transitions, it));
    event
}

/// Leaves a transition for a wait that needs a person. Returns when to plan again.
pub fn trace_wait<'a>(
    record: &mut RayRecord,
    pods: impl Iterator<Item = &'a PodView>,
    now: Timestamp,
) -> Option<Timestamp> {
    use Reason::{ApplicationFailed, RequestRefused, ServeConfigRejected};
    let RayRecord { transitions, blocked_since, phase, reason, message, .. } = record;
    let needs_person = [RequestRefused, ServeConfigRejected, ApplicationFailed]
        .iter()
        .any(|it| reason == it.as_str());
    let wait = needs_person.then_some((&**reason, &**message)).or(pod_problem(pods));
    // `degraded` has told of it already.
    let wait = wait.filter(|_| !phase.is_held() && *phase != Phase::Degraded);
    pod_wait::trace(transitions, blocked_since, *phase, wait, now)
}

/// The reason and message of the first pod that cannot run.
pub fn pod_problem<'a>(pods: impl Iterator<Item = &'a PodView>) -> Option<(&'static str, &'a str)> {
    let mut staying = pods.filter(|pod| !pod.meta.deleting);
    staying.find_map(|pod| Some((pod_wait::POD_BLOCKED, pod.problem.as_deref()?)))
}

/// Moves the record into a queue or out of it. Returns the Event to record.
pub fn enter_queue_step(
    record: &mut RayRecord,
    step: QueueTransition,
    now: Timestamp,
) -> KubeEvent {
    let QueueTransition { event, phase, cause: Cause { reason, message } } = step;
    record.reason = reason;
    record.message = journal::head(&message, journal::MAX_MESSAGE_BYTES);
    let (reason, message) = (record.reason.clone(), record.message.clone());
    let step = Transition { number: 0, event, phase, reason, message, time: now };
    let resumed = change_phase(record, phase, now);
    resumed.into_iter().chain([step]).for_each(|it| journal::append(&mut record.transitions, it));
    let warning = event == EventName::Preempted;
    KubeEvent { warning, ..KubeEvent::normal(&record.reason, &record.message) }
}

/// The record that a plan starts from. Without a stored one, it is made from the conditions.
pub fn stored_or_first<S: RayStatus>(view: &RayView<S>) -> RayRecord {
    view.record().cloned().unwrap_or_else(|| {
        let mut record = RayRecord::default();
        follow_conditions(&mut record, view);
        record
    })
}

/// For an object that KubeRay runs: updates `record`, and returns a copy of `view` that has it.
pub fn observe<S: RayStatus>(view: &RayView<S>, record: &mut RayRecord) -> RayView<S> {
    follow_conditions(record, view);
    let mut view = view.clone();
    view.status.set_record(record.clone());
    view
}

/// Moves the record to the phase that the conditions show, as `phase_by_conditions` gives it.
///
/// An observer keeps its records this way, and a reconciler makes an object's first record this way.
/// The transitions of both have the same ids, so a takeover publishes none of them twice.
fn follow_conditions<S: RayStatus>(record: &mut RayRecord, view: &RayView<S>) {
    let created = view.object.created;
    let conditions = view.status.conditions();
    let (phase, cause) = view.status.phase_by_conditions();
    if record.transitions.is_empty() {
        record.transitions.push(journal::created(created));
    }
    record.reason = cause.map(|it| it.reason.clone()).unwrap_or_default();
    record.message = cause.map(|it| journal::head(&it.message, 1024)).unwrap_or_default();
    let time = conditions.iter().map(|it| it.last_transition_time.0).max().unwrap_or(created);
    let transitions = change_phase(record, phase, time);
    record.transitions.extend(transitions);
    let first_kept = record.transitions.len().saturating_sub(MAX_OBSERVED_TRANSITIONS).max(1);
    record.transitions.drain(1..first_kept);
    if record.started_at.is_none() && matches!(phase, Phase::Running | Phase::Upgrading) {
        let is_ready = |it: &&Condition| matches!(&*it.type_, "Ready" | "RayClusterProvisioned");
        record.started_at = conditions.iter().find(is_ready).map(|it| it.last_transition_time.0);
    }
}

/// Sets the phase, and returns one transition for each public event of that change.
fn change_phase(record: &mut RayRecord, phase: Phase, time: Timestamp) -> Vec<Transition> {
    let from = std::mem::replace(&mut record.phase, phase);
    let event = match phase {
        _ if phase == from => return Vec::new(),
        Phase::Running => Some(EventName::Running),
        Phase::Upgrading => Some(EventName::Upgrading),
        Phase::Degraded => Some(EventName::Degraded),
        Phase::Suspended => Some(EventName::Suspended),
        Phase::Failed => Some(EventName::Failed),
        _ => None,
    };
    let resumed_to = if phase == Phase::Pending { phase } else { Phase::Starting };
    let resumed = (from == Phase::Suspended).then_some((EventName::Resumed, resumed_to));
    let transition = |(event, phase)| Transition {
        number: OBSERVED_NUMBER,
        event,
        phase,
        reason: record.reason.clone(),
        message: record.message.clone(),
        time,
    };
    resumed.into_iter().chain(event.map(|event| (event, phase))).map(transition).collect()
}
