use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_messages::internal::{Decision, Verdict};
use slipway_reconcile::after::{Gate, GateState};
use slipway_reconcile::claim::QueueSnapshot;
use slipway_reconcile::{Coverage, Meta, Owner, QueueView, View};
use slipway_resources::after::Predecessor;
use slipway_resources::bento::{self, BentoSpec, BuildRecord, annotation};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::lifecycle::{EventName, Phase};

use super::observe::{BentoView, RequestView};
use super::plan::{Action, Observed, Plan, plan, spec_digest};
use crate::error::permanent;
use crate::pod::PodView;
use crate::progress::{BuildOutput, BuildProgress, BuildStage, PodNeed, StageError};

#[derive(Default)]
struct World {
    request: RequestView,
    progress: Option<BuildProgress>,
    pods: Vec<Arc<PodView>>,
    bento: Option<BentoView>,
    gate: Option<Gate>,
    queues: QueueSnapshot,
    now: Timestamp,
}

fn owned() -> Meta {
    Meta { owner: Some(Owner { uid: "u".into(), ..Owner::default() }), ..Meta::default() }
}

impl World {
    fn new(spec: Value) -> Self {
        let meta = Meta { name: "iris".into(), uid: "u".into(), ..Meta::default() };
        let request = RequestView { meta, spec, annotations: json!({}), ..RequestView::default() };
        Self { request, ..Self::default() }
    }

    fn plan(&self) -> Plan {
        let (spec, problems) = bento::check_request(&self.request.manifest());
        plan(&Observed {
            request: &self.request,
            spec: spec.as_ref(),
            problems: &problems,
            progress: self.progress.as_ref(),
            pods: &self.pods,
            bento: self.bento.as_ref(),
            bento_write_error: None,
            gate: self.gate.as_ref(),
            queues: &self.queues,
            now: self.now,
        })
    }

    /// Applies a plan as the controller would, and checks that the next one is empty.
    fn reconcile(&mut self) -> BuildRecord {
        for action in self.plan().actions {
            let Action::WriteBento(spec) = action else { continue };
            let spec_digest = spec_digest(&spec);
            self.bento =
                Some(BentoView { meta: owned(), spec: json!(spec), spec_digest, is_ready: true });
        }
        let next = self.plan();
        self.pods.retain(|pod| !next.actions.contains(&Action::DeletePod(pod.meta.clone())));
        self.request.status = serde_json::from_value(json!(next.status)).unwrap();
        let mut again = self.plan();
        // Each test plays the build itself, by setting `progress`.
        again.actions.retain(|it| !matches!(it, Action::StartBuild(_) | Action::StopBuild));
        assert_eq!((&again.status, again.actions), (&self.request.status, vec![]));
        next.status.slipway.unwrap()
    }

    fn available(&self) -> &str {
        &self
            .request
            .status
            .conditions
            .iter()
            .find(|it| it.type_ == "BentoAvailable")
            .unwrap()
            .status
    }

    fn finish(&mut self, image: &str) {
        let output = BuildOutput {
            bento: BentoSpec { image: image.into(), ..BentoSpec::default() },
            ..BuildOutput::default()
        };
        self.progress =
            Some(BuildProgress { outcome: Some(Ok(output)), ..BuildProgress::default() });
    }

    /// Another client writes the status, without our block and perhaps without the conditions.
    fn erase(&mut self, with_conditions: bool) {
        let previous = self.request.clone();
        self.request.status.slipway = None;
        self.request.status_before_erasure = None;
        self.request.status.conditions.retain(|_| !with_conditions);
        self.request.inherit(&previous);
    }

    fn add_pod(&mut self) {
        let status = serde_json::from_value(json!({"phase": "Running"})).unwrap();
        self.pods.push(Arc::new(PodView {
            meta: owned(),
            revision: self.request.revision(),
            status,
            ..PodView::default()
        }));
    }

    fn under_queue(spec: Value) -> Self {
        let queue = json!({"metadata": {"name": "q"}, "spec": {"namespaces": ["ns"]}});
        let queue = QueueView::read(serde_json::from_value(queue).unwrap()).unwrap().1;
        let mut world = Self::new(spec);
        world.queues.coverage = Coverage::new(&[queue.into()], "ns", &Default::default());
        world
    }

    /// Runs passes until one changes nothing, and plays the build's side of each action. A pod that
    /// is deleted stays.
    fn settle(&mut self) -> BuildRecord {
        for _ in 0..10 {
            let plan = self.plan();
            if plan.status == self.request.status && plan.actions.is_empty() {
                return plan.status.slipway.unwrap();
            }
            self.request.status = serde_json::from_value(json!(plan.status)).unwrap();
            for action in plan.actions {
                match action {
                    Action::StartBuild(_) => self.progress = Some(BuildProgress::default()),
                    Action::StopBuild => self.progress = None,
                    Action::PermitPod(it) => self.progress.as_mut().unwrap().permit = Some(it),
                    Action::DeletePod(_) => Arc::make_mut(&mut self.pods[0]).meta.deleting = true,
                    Action::WriteBento(spec) => {
                        let spec_digest = spec_digest(&spec);
                        let bento = BentoView { meta: owned(), spec_digest, ..Default::default() };
                        self.bento = Some(bento);
                    }
                }
            }
        }
        panic!("the plans never end: {:#?}", self.request.status);
    }

    fn need_pod(&mut self) -> BuildRecord {
        let spec = json!({"containers": [{"resources": {"limits": {"cpu": "2"}}}]});
        self.progress.get_or_insert_default().pod = PodNeed::Wanted(spec.into());
        self.settle()
    }

    fn decide(&mut self, verdict: Verdict) -> BuildRecord {
        let number = self.settle().claim.unwrap().last;
        self.queues.decision = Some(Decision { object: Default::default(), number, verdict });
        self.settle()
    }

    fn may_create_pod(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.permit.is_some())
    }
}

#[test]
fn a_timeout_fails_the_build_and_ends_its_pod() {
    let mut world = World::new(json!({"bentoTag": "a:1", "imageBuildTimeout": 5_000_000_000_i64}));
    world.add_pod();
    world.reconcile();
    world.now = world.plan().requeue.unwrap();
    assert_eq!(world.now.as_second(), 5);
    assert_eq!((&*world.reconcile().reason, world.available()), ("Timeout", "False"));
    assert!(world.pods.is_empty());
}

#[test]
fn a_hand_written_bento_is_waited_for_and_upstreams_is_kept() {
    let mut world = World::new(json!({"bentoTag": "a:1"}));
    world.bento = Some(BentoView { spec: json!({"image": "theirs"}), ..BentoView::default() });
    world.finish("ours");
    assert_eq!((&*world.reconcile().reason, world.available()), ("Publishing", "Unknown"));

    let mut world = World::new(json!({"bentoTag": "a:1"}));
    world.bento =
        Some(BentoView { meta: owned(), spec: json!({"image": "old"}), ..BentoView::default() });
    let conditions = json!([{"type": "BentoAvailable", "status": "True", "reason": "Reconciling", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]);
    world.request.status = serde_json::from_value(json!({"conditions": conditions})).unwrap();
    assert_eq!((world.reconcile().bento.unwrap().image, world.available()), ("old".into(), "True"));
}

#[test]
fn an_outcome_that_was_erased_while_no_builder_ran_is_rebuilt_and_not_run_again() {
    for fails in [false, true] {
        let mut world = World::new(json!({"bentoTag": "a:1"}));
        world.reconcile();
        world.finish("ours");
        if fails {
            world.progress.as_mut().unwrap().outcome = Some(Err(permanent!("no")));
        }
        let before = world.reconcile();
        world.request.status.slipway = None;
        world.progress = None;
        let after = world.reconcile();
        assert_eq!((after.phase, &after.bento), (before.phase, &before.bento));
        assert!(after.warnings[0].contains("was erased"), "{after:?}");
    }
}

#[test]
fn whatever_happens_each_edit_ends_at_most_once_and_true_means_its_own_bento() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new(json!({"bentoTag": "a:1"}));
        for _ in 0..30 {
            let before = world.reconcile();
            world.now += SignedDuration::from_secs(random.i64(0..40));
            match random.u8(..9) {
                0 => {
                    world.request.generation += 1;
                    world.progress = None;
                }
                1 => {
                    world.request.annotations[annotation::RETRY] =
                        random.u64(..).to_string().into();
                    world.progress = None;
                }
                2 => world.progress = None,
                3 => world.bento = None,
                4 => world.finish(&before.revision),
                5 => {
                    world.progress = Some(BuildProgress {
                        outcome: Some(Err(permanent!("no"))),
                        ..BuildProgress::default()
                    })
                }
                6 => {
                    world.progress = Some(BuildProgress {
                        last_error: Some(StageError {
                            stage: BuildStage::Pushing,
                            message: "503".into(),
                        }),
                        ..BuildProgress::default()
                    })
                }
                7 => world.erase(random.bool()),
                _ if world.pods.is_empty() => world.add_pod(),
                _ => {}
            }
            let after = world.reconcile();
            assert!(after.transitions.starts_with(&before.transitions), "seed {seed}");
            if before.phase.is_finished() && before.revision == after.revision {
                assert_eq!(before, after, "seed {seed}");
            }
            let expected =
                [(Phase::Running, "Unknown"), (Phase::Succeeded, "True"), (Phase::Failed, "False")];
            assert!(expected.contains(&(after.phase, world.available())), "seed {seed}");
            if after.phase == Phase::Succeeded {
                assert_eq!(
                    world.bento.as_ref().unwrap().spec["image"],
                    after.revision,
                    "seed {seed}"
                );
            }
            assert!(world.pods.iter().all(|pod| pod.revision == after.revision), "seed {seed}");
            let is_valid =
                |pair: &[_]| matches!(pair, [EventName::Running, _] | [_, EventName::Running]);
            let events = after.transitions.iter().map(|step| step.event);
            let events = Vec::from_iter(events.filter(|event| *event != EventName::Waiting));
            assert!(events.windows(2).all(is_valid), "seed {seed}: {events:?}");
        }
    }
}

#[test]
fn a_build_under_way_that_a_new_limit_refuses_fails() {
    let mut world = World::new(json!({"bentoTag": "iris:1", "downloadUrl": "https://a/b"}));
    assert_eq!(world.reconcile().phase, Phase::Running);
    world.request.spec["imageBuilderExtraContainerEnv"] = json!(vec![json!({"name": "A"}); 201]);
    let record = world.reconcile();
    assert_eq!((record.phase, &*record.reason), (Phase::Failed, "Invalid"));
}

fn events(record: &BuildRecord) -> String {
    Vec::from_iter(record.transitions.iter().map(|step| step.event.as_str())).join(" ")
}

#[test]
fn a_build_that_needs_no_pod_never_asks_its_queue() {
    let mut world = World::under_queue(json!({"bentoTag": "a:1"}));
    world.settle();
    world.finish("ours");
    let record = world.settle();
    assert_eq!((&*events(&record), record.claim), ("created running succeeded", None));
}

#[test]
fn a_build_pod_waits_for_a_grant_gives_way_without_a_retry_and_frees_its_quota() {
    let timeout = 100_000_000_000_i64;
    let mut world = World::under_queue(json!({"bentoTag": "a:1", "imageBuildTimeout": timeout}));
    world.settle();
    let request = world.need_pod().claim.unwrap().request.unwrap();
    assert_eq!(json!(request.pods.total()), json!({"cpu": "2", "pods": "1"}));
    world.decide(Verdict::Wait(Cause::new(QueueReason::WaitingForQuota, "Full.")));

    // Neither the timeout nor a new leader costs it its place.
    world.now += SignedDuration::from_secs(500);
    world.progress = None;
    let record = world.settle();
    assert_eq!((record.phase, &*record.reason), (Phase::Queued, "WaitingForQuota"));
    assert_eq!(world.need_pod().claim.unwrap().request.unwrap().number, request.number);
    assert!(!world.may_create_pod());

    let flavor = serde_json::from_value(json!({"name": "spot"})).ok();
    let record =
        world.decide(Verdict::Grant { flavor: flavor.clone(), roles: [].into(), since: world.now });
    let permit = world.progress.clone().unwrap().permit.unwrap();
    assert_eq!((record.phase, permit.flavor), (Phase::Running, flavor));
    world.add_pod();
    world.decide(Verdict::Revoke(Cause::new(QueueReason::Preempted, "Gave way.")));
    let record = world.need_pod();
    assert!(world.pods[0].meta.deleting && !world.may_create_pod());
    assert_eq!(record.message, "Gave way. Waiting for its pod to stop.");
    assert!(record.claim.unwrap().grant.is_some());

    world.pods.clear();
    world.decide(Verdict::Grant { flavor: None, roles: [].into(), since: world.now });
    assert!(world.may_create_pod());
    world.add_pod();
    world.finish("ours");
    let record = world.settle();
    assert_eq!(events(&record), "created running queued admitted preempted admitted succeeded");
    assert!(record.retries == 0 && record.claim.unwrap().grant.is_some());
    world.pods.clear();
    assert_eq!(world.settle().claim.unwrap().grant, None);
}

#[test]
fn a_build_pod_that_runs_already_is_adopted_and_one_under_no_queue_does_not_wait() {
    let mut adopted = World::under_queue(json!({"bentoTag": "a:1"}));
    adopted.add_pod();
    for (mut world, queue) in [(adopted, Some("q")), (World::new(json!({"bentoTag": "a:1"})), None)]
    {
        world.settle();
        let record = world.need_pod();
        assert!(world.may_create_pod() && world.pods.iter().all(|pod| !pod.meta.deleting));
        assert_eq!((&*events(&record), record.claim.unwrap().queue()), ("created running", queue));
    }
}

#[test]
fn a_build_whose_pod_finds_no_node_gives_its_grant_back() {
    let mut world = World::under_queue(json!({"bentoTag": "a:1"}));
    world.need_pod();
    world.decide(Verdict::Grant { flavor: None, roles: [].into(), since: world.now });
    world.add_pod();
    world.now += SignedDuration::from_secs(600);
    let record = world.settle();
    assert_eq!((record.phase, &*record.reason), (Phase::Queued, "StartTimeout"));
    assert!(world.pods[0].meta.deleting && !world.may_create_pod());
}

#[test]
fn a_build_starts_when_its_predecessor_has_succeeded_and_only_then_does_its_timeout_count() {
    let mut world = World::new(json!({"bentoTag": "a:1", "imageBuildTimeout": 60_000_000_000_i64}));
    let predecessor = Some(Predecessor { uid: "job".into(), ..Predecessor::default() });
    world.gate = Some(Gate {
        predecessor: predecessor.clone(),
        state: GateState::Waiting("Not yet.".into()),
    });
    world.reconcile();
    world.now += SignedDuration::from_hours(1);
    let waiting = world.reconcile();
    assert_eq!(
        (waiting.phase, &*waiting.message, waiting.claim),
        (Phase::Pending, "Not yet.", None)
    );
    assert_eq!(world.plan().actions, []);

    world.gate = Some(Gate { predecessor: predecessor.clone(), state: GateState::Open });
    let started = world.reconcile();
    assert_eq!((started.phase, started.after), (Phase::Running, predecessor));
    assert!(matches!(world.plan().actions[..], [Action::StartBuild(_)]));
}

#[test]
fn an_edit_keeps_the_run_before_it() {
    let mut world = World::new(json!({"bentoTag": "a:1"}));
    for image in ["a@sha256:1", "a@sha256:2"] {
        world.request.generation += 1;
        world.now += SignedDuration::from_secs(1);
        world.progress = None;
        world.reconcile();
        world.finish(image);
        world.reconcile();
    }
    let record = world.reconcile();
    let images = Vec::from_iter(record.runs.iter().filter_map(|run| run.image.as_deref()));
    assert_eq!(images, ["a@sha256:1", "a@sha256:2"]);
    assert_eq!(record.runs[1].finished_at, record.transitions.last().unwrap().time);
}
