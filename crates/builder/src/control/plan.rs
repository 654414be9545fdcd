//! Decides a request's next status and actions, as a pure function.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use slipway_reconcile::after::Gate;
use slipway_reconcile::claim::QueueSnapshot;
use slipway_reconcile::{KubeEvent, Meta, journal, pod_wait};
use slipway_resources::bento::{
    self, BentoRequestSpec, BentoRequestStatus, BentoSpec, BuildReason, BuildRecord, BuildRun,
};
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::problem::{Problems, Severity};
use slipway_resources::time::Saturating;

use super::observe::{AVAILABLE, BentoView, RequestView};
use crate::pod::{PodState, PodView};
use crate::progress::{BuildOutput, BuildProgress, PodPermit};

/// How long a pod whose build has ended gets to exit by itself. Deleting it would lose its log.
const POD_GRACE: SignedDuration = SignedDuration::from_secs(60);
pub(super) const MAX_WARNINGS: usize = 20;
/// History misses a run only if it is away for more edits than this.
const MAX_RUNS: usize = 16;
const IMAGE_BUILDING: &str = "ImageBuilding";
const REBUILT: &str = "status.slipway was erased, and has been rebuilt from the conditions";

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub request: &'a RequestView,
    /// `None` if the spec is invalid.
    pub spec: Option<&'a BentoRequestSpec>,
    pub problems: &'a Problems,
    /// The progress of the build of the current revision, if this process runs one.
    pub progress: Option<&'a BuildProgress>,
    pub pods: &'a [Arc<PodView>],
    pub bento: Option<&'a BentoView>,
    /// Why the last write of the Bento failed.
    pub bento_write_error: Option<&'a str>,
    /// `None` unless the request waits for a predecessor.
    pub gate: Option<&'a Gate>,
    pub queues: &'a QueueSnapshot,
    pub now: Timestamp,
}

pub type Plan = slipway_reconcile::Plan<BentoRequestStatus, Action>;

#[derive(Debug, PartialEq)]
pub enum Action {
    StartBuild(Box<BentoRequestSpec>),
    StopBuild,
    PermitPod(PodPermit),
    /// The request succeeds in a later pass, which finds the Bento.
    WriteBento(Box<BentoSpec>),
    DeletePod(Meta),
}

pub fn spec_digest(spec: &BentoSpec) -> String {
    bento::hash(&json!(spec).to_string())[..16].to_owned()
}

pub fn plan(observed: &Observed) -> Plan {
    if observed.request.meta.deleting {
        return Plan::new(observed.request.status.clone());
    }
    let mut plan = Plan::new(BentoRequestStatus::default());
    let mut record = observed.record();
    if !record.phase.is_finished() && observed.spec.is_none() {
        // The build was started by a release that accepted this spec.
        observed.transition(&mut record, BuildReason::Invalid, &observed.problems.refusal());
    } else if record.phase == Phase::Pending {
        observed.follow_gate(&mut record, &mut plan);
    }
    if !record.phase.is_finished() && !record.waits_for_predecessor {
        observed.advance(&mut record, &mut plan);
    } else if record.phase == Phase::Succeeded && observed.bento.is_none() {
        plan.actions.extend(record.bento.clone().map(|spec| Action::WriteBento(spec.into())));
    }
    let permit = observed.follow_claim(&mut record, &mut plan);
    let is_to_run = !record.phase.is_finished() && !record.waits_for_predecessor;
    match (observed.spec.filter(|_| is_to_run), observed.progress) {
        (Some(spec), None) => plan.actions.push(Action::StartBuild(spec.clone().into())),
        (None, Some(_)) => plan.actions.push(Action::StopBuild),
        (Some(_), Some(progress)) if progress.permit != permit => {
            // A build that loses its grant is started afresh, and so sees no error to retry.
            plan.actions.push(permit.map_or(Action::StopBuild, Action::PermitPod));
        }
        _ => {}
    }
    observed.trace_wait(&mut record, &mut plan);
    plan.events.extend(observed.request.new_transitions(&record).map(|step| KubeEvent {
        warning: matches!(
            step.event,
            EventName::Failed | EventName::Preempted | EventName::Waiting
        ),
        ..KubeEvent::normal(&step.reason, &step.message)
    }));
    plan.status.image_builder_pod_status = observed.plan_pods(&record, &mut plan);
    plan.status.conditions = observed.conditions(&record, &plan.status);
    plan.status.slipway = Some(record);
    plan
}

impl Observed<'_> {
    /// The record of the current revision, or a new one if there is none.
    fn record(&self) -> BuildRecord {
        let request = self.request;
        let revision = request.revision();
        if let Some(record) = request.record().filter(|record| record.revision == revision) {
            return record.clone();
        }
        let earlier = request.record().map(|record| record.transitions.clone());
        let mut record = BuildRecord::default();
        record.transitions = earlier.unwrap_or_else(|| vec![journal::created(request.created)]);
        record.revision = revision;
        record.claim = request.record().and_then(|record| record.claim.clone());
        record.runs = request.record().map(|record| record.runs.clone()).unwrap_or_default();
        record.started_at = Some(self.now);
        let warnings = self.problems.iter().filter(|it| it.severity == Severity::Warning);
        record.warnings =
            warnings.take(MAX_WARNINGS).map(|it| journal::head(&it.to_string(), 500)).collect();
        if let Some(bento) = self.adoptable_bento() {
            record.image = bento.image.split('@').next().map(str::to_owned);
            record.bento = Some(bento);
            record
                .warnings
                .extend(self.bento.filter(|it| !it.spec_digest.is_empty()).map(|_| REBUILT.into()));
            self.transition(&mut record, BuildReason::Existing, "Its Bento was already there.");
        } else if let Some((reason, message)) = self.failure_from_conditions() {
            record.warnings.push(REBUILT.into());
            self.transition(&mut record, reason, message);
        } else if self.spec.is_none() {
            self.transition(&mut record, BuildReason::Invalid, &self.problems.refusal());
        }
        record
    }

    /// The Bento of a request that is available but has no record, as when another builder made it.
    fn adoptable_bento(&self) -> Option<BentoSpec> {
        self.condition_without_record(AVAILABLE).filter(|available| available.status == "True")?;
        let bento = self.bento.filter(|bento| bento.meta.is_owned_by(&self.request.meta.uid))?;
        let spec = BentoSpec::deserialize(&bento.spec).ok()?;
        let contents = crate::source::merge_contents(&spec.contents, Default::default());
        Some(BentoSpec { contents, ..spec }).filter(crate::build::fits_in_status)
    }

    /// Recovers the reason and message of a failed build of ours whose record was erased. The
    /// `ImageBuilding` condition has the reason as its message.
    fn failure_from_conditions(&self) -> Option<(BuildReason, &str)> {
        let available =
            self.condition_without_record(AVAILABLE).filter(|it| it.status == "False")?;
        let reason: BuildReason =
            self.condition_without_record(IMAGE_BUILDING)?.message.parse().ok()?;
        // An invalid spec is found by validating it again.
        let is_ours = reason.phase() == Phase::Failed && reason != BuildReason::Invalid;
        is_ours.then_some((reason, &available.message))
    }

    /// The named condition, if it is about the current generation and the request has no record.
    fn condition_without_record(&self, name: &str) -> Option<&Condition> {
        let request = self.request;
        let found = request.status.conditions.iter().find(|it| it.type_ == name)?;
        let is_current = found.observed_generation.is_none_or(|it| it == request.generation);
        (is_current && request.record().is_none()).then_some(found)
    }

    pub(super) fn transition(&self, record: &mut BuildRecord, reason: BuildReason, message: &str) {
        let phase = reason.phase();
        record.phase = phase;
        set_reason(record, reason, message);
        record.finished_at = phase.is_finished().then_some(self.now);
        let event = match phase {
            Phase::Succeeded => EventName::Succeeded,
            Phase::Failed => EventName::Failed,
            _ => EventName::Running,
        };
        let reason = record.reason.clone();
        let message = record.message.clone();
        let step = Transition { number: 0, event, phase, reason, message, time: self.now };
        journal::append(&mut record.transitions, step);
        if phase.is_finished() {
            self.note_run(record);
        }
    }

    /// Keeps the run that the last transition has ended, which the next edit would overwrite.
    fn note_run(&self, record: &mut BuildRecord) {
        let output = self.progress.and_then(|it| it.outcome.as_ref()?.as_ref().ok());
        let bento = record.bento.as_ref();
        record.runs.push(BuildRun {
            phase: record.phase,
            reason: record.reason.clone(),
            started_at: record.started_at,
            finished_at: record.transitions.last().map_or(self.now, |step| step.time),
            bento_tag: journal::head(
                self.request.spec["bentoTag"].as_str().unwrap_or_default(),
                256,
            ),
            image: bento.map(|bento| journal::head(&bento.image, 1200)),
            source_digest: record.source_digest.clone(),
            after: match bento {
                Some(_) => output.and_then(|output| output.after.clone()),
                None => record.after.clone(),
            },
        });
        record.runs.drain(..record.runs.len().saturating_sub(MAX_RUNS));
        record.waits_for_predecessor = false;
    }

    /// Copies a running build's progress or outcome to the record, and enforces its timeout.
    fn advance(&self, record: &mut BuildRecord, plan: &mut Plan) {
        if let Some(progress) = self.progress {
            record.retries = progress.retries;
            record.image = progress.image.clone().or(record.image.take());
            let BuildProgress { stage, activity, .. } = progress;
            match (&progress.outcome, &progress.last_error) {
                (Some(Ok(output)), _) => return self.publish(output, record, plan),
                (Some(Err(error)), _) => {
                    return self.transition(record, stage.failure_reason(), &error.message);
                }
                (None, Some(error)) => {
                    let message = match activity.as_str() {
                        "" => format!("Will try again: {}", error.message),
                        _ => format!("{activity}. The last attempt failed: {}", error.message),
                    };
                    set_reason(record, stage.reason(), &message);
                }
                (None, None) if activity.is_empty() => {}
                (None, None) => set_reason(record, stage.reason(), activity),
            }
        }
        let limit = self.spec.and_then(|spec| spec.image_build_timeout).filter(|limit| *limit > 0);
        let limit = limit.filter(|_| record.phase != Phase::Queued);
        let Some(limit) = limit.map(SignedDuration::from_nanos) else { return };
        plan.requeue = record.started_at.and_then(|start| start.checked_add(limit).ok());
        if plan.requeue.take_if(|deadline| *deadline <= self.now).is_some() {
            let message =
                format!("imageBuildTimeout of {limit:#} passed at this step: {}", record.message);
            self.transition(record, BuildReason::Timeout, &message);
        }
    }

    /// Leaves a transition for a pod that cannot start, and for an error that is being retried.
    fn trace_wait(&self, record: &mut BuildRecord, plan: &mut Plan) {
        let is_retrying =
            self.progress.is_some_and(|it| it.last_error.is_some() && it.activity.is_empty());
        let reason = match self.unfinished_pods().any(PodView::is_blocked) {
            true => Some(pod_wait::POD_BLOCKED),
            false => is_retrying.then_some("Retrying"),
        };
        let BuildRecord { transitions, blocked_since, phase, message, .. } = record;
        let wait = reason.filter(|_| *phase == Phase::Running).map(|reason| (reason, &**message));
        let due = pod_wait::trace(transitions, blocked_since, *phase, wait, self.now);
        due.into_iter().for_each(|time| plan.requeue_at(time));
    }

    /// Has the Bento written, and marks the build as succeeded once the Bento is there.
    fn publish(&self, output: &BuildOutput, record: &mut BuildRecord, plan: &mut Plan) {
        match (self.bento, self.bento_write_error) {
            (Some(bento), _)
                if bento.meta.deleting || !bento.meta.is_owned_by(&self.request.meta.uid) =>
            {
                let message = "The image is ready, but a Bento of this name is being deleted or is not this \
                               request's. Waiting until it is gone.";
                set_reason(record, BuildReason::Publishing, message);
            }
            (Some(bento), _) if bento.spec_digest == spec_digest(&output.bento) => {
                record.bento = Some(output.bento.clone());
                record.source_digest = output.source_digest.clone();
                let message = format!("{} {}", output.method.description(), output.remark);
                self.transition(record, output.method.reason(), message.trim_end());
            }
            (_, error) => {
                if let Some(why) = error {
                    let message = format!("Will try again: cannot write the Bento: {why}");
                    set_reason(record, BuildReason::Publishing, &message);
                }
                plan.actions.push(Action::WriteBento(output.bento.clone().into()));
            }
        }
    }

    /// Plans the deletion of pods that are not needed, and returns the current pod's status.
    fn plan_pods(&self, record: &BuildRecord, plan: &mut Plan) -> Map<String, Value> {
        let is_active = |status| {
            let [active, ..] = bento::pod_counts(status);
            active > 0
        };
        let is_same_revision =
            self.request.record().is_some_and(|old| old.revision == record.revision);
        let last = &self.request.last_status().image_builder_pod_status;
        let mut pod_status =
            Some(last).filter(|last| is_same_revision && !is_active(last)).cloned();
        let owned = self.pods.iter().filter(|pod| pod.meta.is_owned_by(&self.request.meta.uid));
        for pod in owned.filter(|pod| !pod.meta.deleting) {
            let is_ending =
                record.phase == Phase::Succeeded || matches!(pod.state(), PodState::Failed(_));
            let grace = if is_ending { POD_GRACE } else { SignedDuration::ZERO };
            let delete_at =
                record.finished_at.filter(|_| is_active(&pod.status)).map(|end| end.plus(grace));
            if pod.revision != record.revision
                || (record.phase == Phase::Queued && !pod.has_ended())
                || delete_at.is_some_and(|delete_at| delete_at <= self.now)
            {
                plan.actions.push(Action::DeletePod(pod.meta.clone()));
            } else {
                pod_status = Some(pod.status_for_request());
                delete_at.into_iter().for_each(|time| plan.requeue_at(time));
            }
        }
        pod_status.unwrap_or_default()
    }

    fn conditions(&self, record: &BuildRecord, status: &BentoRequestStatus) -> Vec<Condition> {
        let image = record.image.as_deref();
        let reason = record.reason.parse::<BuildReason>().ok();
        let unknown = (None, "Reconciling");
        let available = match record.phase {
            Phase::Succeeded => (Some(true), "Bento is generated"),
            Phase::Failed => (Some(false), &*record.message),
            _ => (None, &*record.message),
        };
        let building = match status.image_builder_pod_status.get("phase").and_then(|it| it.as_str())
        {
            _ if record.phase.is_finished() => (Some(false), &*record.reason),
            Some("Running") => (Some(true), "Bento image is building"),
            _ => unknown,
        };
        let has_succeeded = record.phase == Phase::Succeeded;
        let already_existed = has_succeeded && reason == Some(BuildReason::Existing);
        let all = [
            ("ModelsSeeding", unknown),
            (IMAGE_BUILDING, building),
            ("ImageExistsChecked", image.map_or(unknown, |image| (Some(already_existed), image))),
            ("ImageExists", image.map_or(unknown, |image| (Some(has_succeeded), image))),
            (AVAILABLE, available),
        ];
        let condition = |(name, (is_true, message)): (&str, (Option<bool>, &str))| {
            let status =
                is_true.map_or("Unknown", |is_true| if is_true { "True" } else { "False" });
            let mut before = self.request.last_status().conditions.iter();
            let unchanged = before.find(|old| old.type_ == name && old.status == status);
            let now = Timestamp::from_second(self.now.as_second()).unwrap_or_default();
            let reason = reason.filter(|it| {
                *it == BuildReason::Timeout && [IMAGE_BUILDING, AVAILABLE].contains(&name)
            });
            Condition {
                type_: name.to_owned(),
                status: status.to_owned(),
                reason: reason.map_or("Reconciling".to_owned(), |it| it.to_string()),
                message: message.to_owned(),
                observed_generation: Some(self.request.generation),
                last_transition_time: unchanged
                    .map_or(Time(now), |old| old.last_transition_time.clone()),
            }
        };
        all.into_iter().map(condition).collect()
    }
}

pub(super) fn set_reason(record: &mut BuildRecord, reason: impl ToString, message: &str) {
    // A message about a pod may quote a container's output, which takes `pods/log` to read.
    let (message, _) = slipway_messages::output::split(message);
    record.reason = reason.to_string();
    record.message = journal::head(&message, journal::MAX_MESSAGE_BYTES);
}
