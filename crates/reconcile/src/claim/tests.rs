use std::sync::Arc;

use jiff::SignedDuration;
use serde_json::{Value, json};
use slipway_messages::internal::{Decision, Verdict};
use slipway_resources::claim::QueueReason;

use super::*;
use crate::{Coverage, QueueView, View};

/// A workload of identical pods, whose claim and state follow each step.
struct Fixture {
    claim: Option<Claim>,
    queues: QueueSnapshot,
    state: WorkloadState,
    /// `None` for an invalid spec.
    replicas: Option<u32>,
    pods: PodSummary<'static>,
    now: Timestamp,
}

impl Fixture {
    fn new(queue_spec: Option<Value>) -> Self {
        let queue = queue_spec.map(|mut spec| {
            spec["namespaces"] = json!(["team"]);
            let object = serde_json::from_value(json!({"metadata": {"name": "q"}, "spec": spec}));
            Arc::new(QueueView::read(object.unwrap()).unwrap().1)
        });
        let coverage = Coverage::new(queue.as_slice(), "team", &BTreeMap::new());
        Self {
            claim: None,
            queues: QueueSnapshot { coverage, ..QueueSnapshot::default() },
            state: WorkloadState::Active,
            replicas: Some(2),
            pods: PodSummary::default(),
            now: Timestamp::UNIX_EPOCH,
        }
    }

    fn admitted() -> Self {
        let mut fixture = Self::new(Some(json!({"startTimeoutSeconds": 60})));
        fixture.step();
        fixture.grant();
        fixture.pods.unfinished = 2;
        fixture
    }

    fn run(&mut self, usage: Option<Usage>) -> ClaimUpdate {
        let demand = self.replicas.map(|count| Demand {
            pods: Box::new(move || serde_json::from_value(json!({"w": {"count": count}})).unwrap()),
            is_protected: false,
            pod_specs: Vec::new(),
            queue: None,
            priority_class: None,
            priority: None,
            deadline: None,
        });
        let workload = Workload {
            meta: &Meta { uid: "uid".into(), ..Meta::default() },
            labels: &BTreeMap::new(),
            state: self.state,
            message: "",
            demand,
            pods: self.pods,
        };
        let update = match usage {
            None => step(self.claim.as_ref(), &self.queues, &workload, self.now),
            Some(usage) => resize(self.claim.as_ref(), &self.queues, &workload, &usage, self.now),
        };
        self.claim = update.claim.clone();
        if let Some(last) = update.transitions.last() {
            let is_queued = last.phase == Phase::Queued;
            self.state = if is_queued { WorkloadState::Queued } else { WorkloadState::Active };
        }
        update
    }

    fn step(&mut self) -> ClaimUpdate {
        self.run(None)
    }

    /// Steps with a decision on the open request, or else on the grant.
    fn decide(&mut self, verdict: Verdict) -> ClaimUpdate {
        let number = self.claim.as_ref().unwrap().last;
        self.queues.decision = Some(Decision { object: Default::default(), number, verdict });
        self.step()
    }

    fn grant(&mut self) -> ClaimUpdate {
        self.decide(Verdict::Grant { flavor: None, since: self.now })
    }

    fn revoke(&mut self) -> ClaimUpdate {
        self.decide(Verdict::Revoke(Cause::new(QueueReason::Preempted, "")))
    }

    fn granted_pods(&self) -> Option<u32> {
        Some(self.claim.as_ref()?.grant.as_ref()?.pods.0["w"].count)
    }
}

fn reasons(update: &ClaimUpdate) -> Vec<&str> {
    let causes = update.transitions.iter().map(|it| &it.cause).chain(&update.wait);
    causes.map(|cause| &*cause.reason).collect()
}

#[test]
fn pods_start_only_after_a_grant() {
    let mut fixture = Fixture::new(Some(json!({})));
    let queued = fixture.step();
    assert_eq!(
        (reasons(&queued), queued.may_start),
        (vec!["Queued", "WaitingForAdmission"], false)
    );
    fixture.now = queued.requeue.unwrap();
    assert_eq!(reasons(&fixture.step()), ["AdmissionUnavailable"]);
    let admitted = fixture.grant();
    assert_eq!((reasons(&admitted), admitted.may_start), (vec!["Admitted"], true));
    assert!(reasons(&fixture.step()).is_empty());
}

#[test]
fn only_a_wait_that_may_not_end_needs_attention() {
    let mut fixture = Fixture::new(Some(json!({})));
    fixture.step();
    for (reason, expected) in [("WaitingForQuota", false), ("NeverFits", true), ("Newer", true)] {
        let cause = Cause { reason: reason.into(), message: String::new() };
        assert_eq!(fixture.decide(Verdict::Wait(cause)).wait.unwrap().needs_attention(), expected);
    }
}

#[test]
fn a_revoked_grant_is_held_until_its_pods_are_gone_even_with_an_invalid_spec() {
    for replicas in [Some(2), None] {
        let mut fixture = Fixture { replicas, ..Fixture::admitted() };
        let preempted = fixture.revoke();
        assert_eq!((reasons(&preempted), preempted.may_start), (vec!["Preempted"], false));
        assert_eq!(fixture.granted_pods(), Some(2));
        fixture.pods.unfinished = 0;
        let released = fixture.step();
        assert_eq!((fixture.granted_pods(), released.max_unfinished_pods), (None, Some(0)));
        assert_eq!(released.claim.unwrap().request.is_some(), replicas.is_some());
    }
}

#[test]
fn the_start_timeout_closes_the_grant_unless_the_pods_are_scheduled_or_deferred() {
    for scheduling in [Scheduling::Pending, Scheduling::Deferred, Scheduling::Complete] {
        let mut fixture = Fixture::admitted();
        fixture.pods.scheduling = scheduling;
        fixture.now += SignedDuration::from_secs(60);
        assert_eq!(fixture.step().may_start, scheduling != Scheduling::Pending);
    }
}

#[test]
fn a_missing_pod_that_does_not_fit_asks_for_a_larger_grant() {
    let mut fixture = Fixture { replicas: Some(3), ..Fixture::admitted() };
    fixture.pods.any_missing = true;
    assert!(fixture.step().wait.unwrap().message.starts_with("The job needs a larger grant."));
    assert_eq!(fixture.granted_pods(), Some(2));
    fixture.grant();
    assert_eq!(fixture.granted_pods(), Some(3));
}

#[test]
fn a_bypass_and_pods_that_already_run_need_no_decision() {
    let bypassed = Fixture::new(Some(json!({"bypass": ["uid"]}))).step();
    assert_eq!((reasons(&bypassed), bypassed.may_start), (vec!["Queued", "Bypassed"], true));

    let mut adopted = Fixture::new(Some(json!({})));
    adopted.pods.unfinished = 2;
    assert!(adopted.step().may_start && adopted.granted_pods() == Some(2));
}

#[test]
fn a_workload_under_no_queue_is_metered_from_its_first_pod_and_its_grant_shrinks() {
    let mut fixture = Fixture::new(None);
    assert!(fixture.step().may_start && fixture.claim.is_none());
    fixture.run(Some(Usage { creates_pods: true, max_pods: &|_| 2, finished_at: None }));
    assert_eq!(fixture.granted_pods(), Some(2));

    fixture.state = WorkloadState::Finished;
    let finished_at = Some(fixture.now);
    let usage = || Some(Usage { creates_pods: false, max_pods: &|_| 1, finished_at });
    fixture.now = fixture.run(usage()).requeue.unwrap();
    assert_eq!(fixture.granted_pods(), Some(2));
    fixture.run(usage());
    assert_eq!(fixture.granted_pods(), Some(1));
}
