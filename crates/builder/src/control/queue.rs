//! A build's claim. It asks for quota only while it needs a pod, so the fast path never waits.

use serde_json::Value;
use slipway_reconcile::claim::{
    self, ClaimUpdate, Demand, Layout, LivePod, PodSummary, QueueTransition, Scheduling, Usage,
    Workload, WorkloadState,
};
use slipway_reconcile::journal;
use slipway_resources::bento::{BuildReason, BuildRecord};
use slipway_resources::claim::{Claim, Gang, Pods, Shape};
use slipway_resources::lifecycle::{EventName, Phase, Transition};
use slipway_resources::placement::Constraints;

use super::plan::{MAX_WARNINGS, Observed, Plan, set_reason};
use crate::pod::{PodState, PodView};
use crate::progress::{BuildStage, PodNeed, PodPermit};

const ROLE: &str = "builder";

impl Observed<'_> {
    /// Moves the claim on. Returns the permit that the build is to have.
    pub(super) fn follow_claim(
        &self,
        record: &mut BuildRecord,
        plan: &mut Plan,
    ) -> Option<PodPermit> {
        self.note_pod_need(record);
        let spec = record.pod.clone();
        let each = spec.clone().map(|spec| claim::pod_requests(spec, self.queues));
        let shape =
            Shape(each.map(|each| (ROLE.into(), Pods { count: 1, each })).into_iter().collect());

        let live = Vec::from_iter(self.unfinished_pods().map(|pod| LivePod {
            role: ROLE.into(),
            requests: &pod.requests,
            claims: &pod.claims,
        }));

        let mut workload = self.workload(record, spec.as_ref(), &shape);
        workload.pods.live = Some(&live);
        let mut step = claim::step(record.claim.as_ref(), self.queues, &workload, self.now);
        drop(workload);
        let (may_start, wait) = (step.may_start, step.wait.take());
        self.apply(step, record, plan);
        let usage = Usage { creates_pods: may_start, max_pods: &|_| 1, finished_at: None };
        let workload = self.workload(record, spec.as_ref(), &shape);
        let resized =
            claim::resize(record.claim.as_ref(), self.queues, &workload, &usage, self.now);
        drop(workload);
        self.apply(resized, record, plan);

        if let Some(cause) = wait {
            set_reason(record, cause.reason, &cause.message);
        } else if record.phase == Phase::Queued {
            let last = record.transitions.last()?.clone();
            let message = format!("{} Waiting for its pod to stop.", last.message);
            set_reason(record, last.reason, &message);
        }
        let PodNeed::Wanted(spec) = &self.progress.filter(|_| may_start)?.pod else { return None };
        let grant = record.claim.as_ref().and_then(Claim::open_grant)?;
        (grant.pods.union(&shape) == grant.pods).then(|| PodPermit {
            spec: spec.clone(),
            is_queued: grant.queue.is_some(),
            flavor: grant.flavor.clone(),
        })
    }

    /// The record keeps the need, so that a new leader gives up neither the grant nor the place in
    /// the queue while its build catches up.
    fn note_pod_need(&self, record: &mut BuildRecord) {
        let has_ended = self.progress.is_some_and(|progress| progress.outcome.is_some());
        match self.progress.map(|progress| &progress.pod) {
            _ if has_ended || record.phase.is_finished() => record.pod = None,
            Some(PodNeed::Wanted(spec)) => record.pod = Some(Value::clone(spec)),
            Some(PodNeed::Done) => record.pod = None,
            Some(PodNeed::Unknown) | None => {}
        }
        if record.pod.is_none() && record.phase == Phase::Queued {
            self.transition(record, BuildReason::Publishing, "The build needs no pod after all.");
        }
    }

    fn apply(&self, update: ClaimUpdate, record: &mut BuildRecord, plan: &mut Plan) {
        plan.follow_claim(&update);
        record.claim = update.claim;
        for warning in update.warnings {
            if record.warnings.len() < MAX_WARNINGS && !record.warnings.contains(&warning) {
                record.warnings.push(warning);
            }
        }
        for QueueTransition { event, phase, cause } in update.transitions {
            // A build has no phase for starting.
            record.phase = if phase.is_held() { phase } else { Phase::Running };
            if event == EventName::Admitted {
                record.started_at = Some(self.now);
            }
            set_reason(record, cause.reason, &cause.message);
            let (reason, message) = (record.reason.clone(), record.message.clone());
            let phase = record.phase;
            let step = Transition { number: 0, event, phase, reason, message, time: self.now };
            journal::append(&mut record.transitions, step);
        }
    }

    fn workload<'w>(
        &'w self,
        record: &'w BuildRecord,
        spec: Option<&'w Value>,
        shape: &'w Shape,
    ) -> Workload<'w> {
        let request = self.request;
        let pods = Vec::from_iter(self.unfinished_pods());
        // A build that has a permit may create its pod at any moment.
        let has_permit = self.progress.is_some_and(|progress| progress.permit.is_some());
        Workload {
            meta: &request.meta,
            labels: &request.labels,
            state: match record.phase {
                Phase::Queued => WorkloadState::Queued,
                phase if phase.is_finished() => WorkloadState::Finished,
                _ => WorkloadState::Active,
            },
            message: &record.message,
            demand: spec.map(|spec| Demand {
                pods: Box::new(|| shape.clone()),
                pod_specs: vec![spec],
                layout: Layout::of([(ROLE, Constraints::new(spec, |_| None))], Gang::UntilStarted),
                queue: None,
                priority_class: None,
                priority: None,
                deadline: None,
                is_protected: false,
            }),
            pods: PodSummary {
                unfinished: pods.len().max(has_permit.into()),
                terminating: pods.iter().filter(|pod| pod.meta.deleting).count(),
                any_missing: true,
                scheduling: self.scheduling(&pods),
                ..PodSummary::default()
            },
        }
    }

    pub(super) fn unfinished_pods(&self) -> impl Iterator<Item = &PodView> {
        let pods = self.pods.iter().map(|pod| &**pod);
        pods.filter(|pod| pod.meta.is_owned_by(&self.request.meta.uid) && !pod.has_ended())
    }

    fn scheduling(&self, pods: &[&PodView]) -> Scheduling {
        if pods.iter().any(|pod| pod.state() == PodState::Running) {
            return Scheduling::Complete;
        }
        // A download, or a wait for the builder's own limits, says nothing about the nodes.
        let is_catching_up = self.progress.is_none_or(|progress| {
            progress.stage < BuildStage::Building
                && progress.last_error.as_ref().is_none_or(|it| it.stage < BuildStage::Building)
        });
        let is_on_its_way = pods.last().map_or(is_catching_up, |pod| pod.is_on_its_way());
        if is_on_its_way { Scheduling::Deferred } else { Scheduling::Pending }
    }
}
