//! A request's next status and what to do about it, as a pure function.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde::Deserialize;
use serde_json::json;
use slipway_reconcile::{Meta, journal};
use slipway_resources::bento::{
    self, BentoRequestSpec, BentoRequestStatus, BentoSpec, BuildRecord,
};
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::problem::{Problems, Severity};
use slipway_resources::time::Saturating;

use super::observe::{AVAILABLE, BentoView, RequestView};
use crate::pod::{PodState, PodView};
use crate::progress::{BuildMethod, BuildOutput, BuildProgress, BuildStage};

/// How long a pod whose build is over may take to end by itself, which keeps its log.
const POD_GRACE: SignedDuration = SignedDuration::from_secs(60);
const MAX_WARNINGS: usize = 20;
const TIMEOUT: &str = "Timeout";
const REBUILT: &str = "status.slipway was erased, and has been rebuilt from the conditions";

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub request: &'a RequestView,
    /// `None` if there are errors among the problems.
    pub spec: Option<&'a BentoRequestSpec>,
    pub problems: &'a Problems,
    /// Of the run for this very edit, if this process has one.
    pub progress: Option<&'a BuildProgress>,
    pub pods: &'a [Arc<PodView>],
    pub bento: Option<&'a BentoView>,
    /// Why the Bento could not be written just now.
    pub bento_write_error: Option<&'a str>,
    pub now: Timestamp,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub status: BentoRequestStatus,
    /// To be written before the status. The plan is then made again.
    pub bento: Option<BentoSpec>,
    pub pods_to_delete: Vec<Meta>,
    pub requeue_at: Option<Timestamp>,
}

pub fn spec_digest(spec: &BentoSpec) -> String {
    bento::hash(&json!(spec).to_string())[..16].to_owned()
}

pub fn plan(seen: &Observed) -> Plan {
    let mut plan = Plan::default();
    let mut record = seen.record();
    if record.phase == Phase::Running && seen.spec.is_none() {
        // It was begun by a release with other limits.
        seen.enter(&mut record, Phase::Failed, "Invalid", &seen.problems.refusal());
    } else if record.phase == Phase::Running {
        seen.advance(&mut record, &mut plan);
    } else if record.phase == Phase::Succeeded && seen.bento.is_none() {
        plan.bento.clone_from(&record.bento);
    }
    plan.status.image_builder_pod_status = seen.tend_pods(&record, &mut plan);
    plan.status.conditions = seen.conditions(&record, &plan.status);
    plan.status.slipway = Some(record);
    plan
}

impl Observed<'_> {
    /// The record of the present edit, which is begun if need be.
    fn record(&self) -> BuildRecord {
        let (request, revision) = (self.request, self.request.revision());
        if let Some(record) = request.record().filter(|record| record.revision == revision) {
            return record.clone();
        }
        let earlier = request.record().map(|record| record.transitions.clone());
        let mut record = BuildRecord::default();
        record.transitions = earlier.unwrap_or_else(|| vec![journal::created(request.created)]);
        (record.revision, record.started_at) = (revision, Some(self.now));
        let warnings = self.problems.iter().filter(|it| it.severity == Severity::Warning);
        record.warnings =
            warnings.take(MAX_WARNINGS).map(|it| journal::head(&it.to_string(), 500)).collect();
        if let Some(bento) = self.inherited() {
            record.image = bento.image.split('@').next().map(str::to_owned);
            record.bento = Some(bento);
            record
                .warnings
                .extend(self.bento.filter(|it| !it.spec_digest.is_empty()).map(|_| REBUILT.into()));
            self.enter(&mut record, Phase::Succeeded, "Existing", "Its Bento was already there.");
        } else if let Some((reason, message)) = self.own_failure() {
            record.warnings.push(REBUILT.into());
            self.enter(&mut record, Phase::Failed, reason, message);
        } else if self.spec.is_none() {
            self.enter(&mut record, Phase::Failed, "Invalid", &self.problems.refusal());
        } else {
            self.enter(&mut record, Phase::Running, "Checking", "Checking image exists");
        }
        record
    }

    /// The Bento of a request that has no record, as when another builder made it.
    fn inherited(&self) -> Option<BentoSpec> {
        self.unrecorded(AVAILABLE).filter(|available| available.status == "True")?;
        let bento = self.bento.filter(|bento| bento.meta.is_owned_by(&self.request.meta.uid))?;
        let spec = BentoSpec::deserialize(&bento.spec).ok()?;
        let contents = crate::source::completed(&spec.contents, Default::default());
        Some(BentoSpec { contents, ..spec }).filter(crate::build::fits_in_status)
    }

    /// The reason and message of a failure of ours that only the conditions still tell of.
    fn own_failure(&self) -> Option<(&str, &str)> {
        let available = self.unrecorded(AVAILABLE).filter(|it| it.status == "False")?;
        let reason = &*self.unrecorded("ImageBuilding")?.message;
        let steps = [
            BuildStage::Checking,
            BuildStage::Downloading,
            BuildStage::Building,
            BuildStage::Pushing,
        ];
        let is_ours = reason == TIMEOUT || steps.map(BuildStage::failure).contains(&reason);
        is_ours.then_some((reason, &available.message))
    }

    /// A condition about the present spec, if the request has no record.
    fn unrecorded(&self, name: &str) -> Option<&Condition> {
        let request = self.request;
        let found = request.status.conditions.iter().find(|it| it.type_ == name)?;
        let is_current = found.observed_generation.is_none_or(|seen| seen == request.generation);
        (is_current && request.record().is_none()).then_some(found)
    }

    fn enter(&self, record: &mut BuildRecord, phase: Phase, reason: &str, message: &str) {
        record.phase = phase;
        say(record, reason, message);
        record.finished_at = phase.is_finished().then_some(self.now);
        let event = match phase {
            Phase::Succeeded => EventName::Succeeded,
            Phase::Failed => EventName::Failed,
            _ => EventName::Running,
        };
        let (reason, message) = (record.reason.clone(), record.message.clone());
        journal::append(
            &mut record.transitions,
            Transition { number: 0, event, phase, reason, message, time: self.now },
        );
    }

    fn advance(&self, record: &mut BuildRecord, plan: &mut Plan) {
        if let Some(progress) = self.progress {
            record.retries = progress.retries;
            record.image = progress.image.clone().or(record.image.take());
            let stage = format!("{:?}", progress.stage);
            match (&progress.outcome, &progress.last_error) {
                (Some(Ok(output)), _) => return self.publish(output, record, plan),
                (Some(Err(error)), _) => {
                    return self.enter(
                        record,
                        Phase::Failed,
                        progress.stage.failure(),
                        &error.message,
                    );
                }
                (None, Some((_, why))) if progress.activity.is_empty() => {
                    say(record, &stage, &format!("Will try again: {why}"))
                }
                (None, Some((_, why))) => say(
                    record,
                    &stage,
                    &format!("{}. The last attempt failed: {why}", progress.activity),
                ),
                (None, None) if progress.activity.is_empty() => {}
                (None, None) => say(record, &stage, &progress.activity),
            }
        }
        let limit = self.spec.and_then(|spec| spec.image_build_timeout).filter(|limit| *limit > 0);
        let Some(limit) = limit.map(SignedDuration::from_nanos) else { return };
        plan.requeue_at = record.started_at.and_then(|start| start.checked_add(limit).ok());
        if plan.requeue_at.take_if(|deadline| *deadline <= self.now).is_some() {
            let message =
                format!("imageBuildTimeout of {limit:#} passed at this step: {}", record.message);
            self.enter(record, Phase::Failed, TIMEOUT, &message);
        }
    }

    fn publish(&self, output: &BuildOutput, record: &mut BuildRecord, plan: &mut Plan) {
        match (self.bento, self.bento_write_error) {
            (Some(bento), _)
                if bento.meta.deleting || !bento.meta.is_owned_by(&self.request.meta.uid) =>
            {
                let message = "The image is ready, but a Bento of this name is being deleted or is not this \
                               request's. Waiting until it is gone.";
                say(record, "Publishing", message);
            }
            (Some(bento), _) if bento.spec_digest == spec_digest(&output.bento) => {
                (record.bento, record.source_digest) =
                    (Some(output.bento.clone()), output.source_digest.clone());
                let message = format!("{} {}", output.method.description(), output.remark);
                self.enter(
                    record,
                    Phase::Succeeded,
                    &format!("{:?}", output.method),
                    message.trim_end(),
                );
            }
            (_, Some(why)) => {
                say(record, "Publishing", &format!("Will try again: cannot write the Bento: {why}"))
            }
            _ => plan.bento = Some(output.bento.clone()),
        }
    }

    /// Dooms the pods that nothing needs, and gives the status of the one that counts.
    fn tend_pods(
        &self,
        record: &BuildRecord,
        plan: &mut Plan,
    ) -> serde_json::Map<String, serde_json::Value> {
        let is_active = |status| bento::pod_counts(status)[0] > 0;
        let is_same_run = self.request.record().is_some_and(|old| old.revision == record.revision);
        let last = &self.request.last_status().image_builder_pod_status;
        let mut shown = Some(last).filter(|last| is_same_run && !is_active(last)).cloned();
        for pod in self
            .pods
            .iter()
            .filter(|pod| pod.meta.is_owned_by(&self.request.meta.uid) && !pod.meta.deleting)
        {
            let is_ending =
                record.phase == Phase::Succeeded || matches!(pod.state(), PodState::Failed(_));
            let grace = if is_ending { POD_GRACE } else { SignedDuration::ZERO };
            let due =
                record.finished_at.filter(|_| is_active(&pod.status)).map(|end| end.plus(grace));
            if pod.revision != record.revision || due.is_some_and(|due| due <= self.now) {
                plan.pods_to_delete.push(pod.meta.clone());
            } else {
                (shown, plan.requeue_at) = (Some(pod.summary()), plan.requeue_at.or(due));
            }
        }
        shown.unwrap_or_default()
    }

    fn conditions(&self, record: &BuildRecord, status: &BentoRequestStatus) -> Vec<Condition> {
        let (image, pod) = (record.image.as_deref(), &status.image_builder_pod_status);
        let unknown = (None, "Reconciling");
        let available = match record.phase {
            Phase::Succeeded => (Some(true), "Bento is generated"),
            Phase::Failed => (Some(false), &*record.message),
            _ => (None, &*record.message),
        };
        let building = match pod.get("phase").and_then(|phase| phase.as_str()) {
            _ if record.phase.is_finished() => (Some(false), &*record.reason),
            Some("Running") => (Some(true), "Bento image is building"),
            _ => unknown,
        };
        let is_made = record.phase == Phase::Succeeded;
        let was_there = is_made && record.reason == format!("{:?}", BuildMethod::Existing);
        let all = [
            ("ModelsSeeding", unknown),
            ("ImageBuilding", building),
            ("ImageExistsChecked", image.map_or(unknown, |image| (Some(was_there), image))),
            ("ImageExists", image.map_or(unknown, |image| (Some(is_made), image))),
            (AVAILABLE, available),
        ];
        let condition = |(name, (holds, message)): (&str, (Option<bool>, &str))| {
            let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
            let mut before = self.request.last_status().conditions.iter();
            let unchanged = before.find(|old| old.type_ == name && old.status == status);
            let now = Timestamp::from_second(self.now.as_second()).unwrap_or_default();
            let timed_out =
                record.reason == TIMEOUT && ["ImageBuilding", AVAILABLE].contains(&name);
            Condition {
                type_: name.to_owned(),
                status: status.to_owned(),
                reason: if timed_out { TIMEOUT } else { "Reconciling" }.to_owned(),
                message: message.to_owned(),
                observed_generation: Some(self.request.generation),
                last_transition_time: unchanged
                    .map_or(Time(now), |old| old.last_transition_time.clone()),
            }
        };
        all.into_iter().map(condition).collect()
    }
}

fn say(record: &mut BuildRecord, reason: &str, message: &str) {
    // The end of the pod's log needs `pods/log`, so it goes only to history.
    let (message, _) = slipway_messages::output::split(message);
    (record.reason, record.message) =
        (reason.to_owned(), journal::head(&message, journal::MAX_MESSAGE_BYTES));
}
