//! Random failures, deletions, stale caches and restarts, for every kind.

use std::collections::{BTreeMap, HashSet, VecDeque};

use fastrand::Rng;
use serde_json::json;
use slipway_resources::kinds::{JOB_KINDS, JobKind, annotation};
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::status::JobStatus;

use super::world::{World, manifest, run_policy};
use crate::memory::Memory;
use crate::observe::{JobView, PodView, QuotaView};
use crate::plan::{Action, Edit};

/// For each kind. SLIPWAY_TEST_SEEDS asks for a deeper search.
const SEEDS: u64 = 30;
const STEPS: usize = 120;
/// How many steps a cache may be behind.
const MAX_LAG: usize = 6;

struct Run {
    world: World,
    random: Rng,
    /// Programs fail by themselves too, and are not only disrupted.
    programs_fail: bool,
    limit: u32,
    past: VecDeque<(JobView, BTreeMap<String, PodView>)>,
    /// Creates that a deposed leader has confirmed and not yet sent.
    in_flight: Vec<Action>,
    retries: u32,
    outcome: Option<Phase>,
}

#[test]
fn every_kind_keeps_its_promises_under_random_faults() {
    let mut outcomes = HashSet::new();
    let seeds = std::env::var("SLIPWAY_TEST_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    for (position, kind) in (0..).zip(&JOB_KINDS) {
        for seed in (0..seeds).map(|nth| nth * 100 + position) {
            println!("{kind}, seed {seed}");
            let mut run = Run::new(kind, seed);
            for _ in 0..STEPS {
                run.step();
                run.check();
            }
            run.wind_down();
            outcomes.insert((kind, run.world.phase()));
        }
    }
    assert_eq!(outcomes.len(), 2 * JOB_KINDS.len(), "each kind both succeeds and fails");
}

impl Run {
    fn new(kind: &'static JobKind, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let restart = random.choice(["Never", "OnFailure", "ExitCode"]).unwrap();
        let (mut job, limit) = (manifest(kind, restart), random.u32(0..4));
        let policy = run_policy(kind, &mut job);
        policy["backoffLimit"] = json!(limit);
        policy["cleanPodPolicy"] = json!(random.choice(["All", "Running", "None"]));
        policy["ttlSecondsAfterFinished"] = json!(1_000_000);
        job["metadata"]["annotations"][annotation::RESTART_SCOPE] =
            json!(random.choice(["job", "replica"]));
        let mut world = World::new(kind, job);
        world.others.quotas.extend(random.bool().then(|| QuotaView::default().into()));
        let programs_fail = random.u8(0..3) > 0;
        let (past, in_flight) = Default::default();
        Self { world, random, programs_fail, limit, past, in_flight, retries: 0, outcome: None }
    }

    fn step(&mut self) {
        let pod = self.random.choice(self.world.pods.keys()).cloned();
        let (world, code) = (&mut self.world, self.random.choice([0, 1, 137, 143]).unwrap());
        match (self.random.u8(0..100), &pod) {
            (0..35, _) => self.reconcile(),
            (35..55, Some(pod)) => world.start(pod),
            (55..58, Some(pod)) => world.exit(pod, 0),
            (58..63, Some(pod)) if self.programs_fail => world.exit(pod, code.max(1)),
            (63..66, Some(pod)) => world.evict(pod),
            (66..69, Some(pod)) => world.delete_pod(pod, 30),
            (69..70, Some(pod)) => world.reject(pod),
            (70..82, Some(pod)) => world.terminate(pod, code),
            (82..84, _) => world.memory = Memory::default(),
            (84..86, _) => {
                let suspend = json!((self.random.u8(0..3) == 0).to_string());
                world.edit(|job| job["metadata"]["annotations"][annotation::SUSPEND] = suspend);
            }
            (86..87, _) => {
                world.write_status(JobStatus { slipway: None, ..(*world.view.status).clone() })
            }
            (87..89, _) => self.in_flight.drain(..).for_each(|late| world.act(late)),
            _ => world.pass_time(self.random.i64(1..8)),
        }
        self.past.push_back((self.world.view.clone(), self.world.pods.clone()));
        self.past.drain(..self.past.len().saturating_sub(MAX_LAG));
    }

    /// One pass, perhaps from stale caches, and perhaps killed or deposed midway.
    fn reconcile(&mut self) {
        let mut stale = || self.random.choice(&self.past).filter(|_| self.random.u8(0..3) == 0);
        let view = stale().map_or(&self.world.view, |(view, _)| view);
        let pods = stale().map_or(&self.world.pods, |(_, pods)| pods);
        let mut plan = self.world.plan_from(view, pods);
        for action in &plan.actions {
            if let Action::CreatePod { slot: (role, index), .. } = action {
                let job = self.world.job();
                let name = job.pod_name(job.roles[*role].replica(*index));
                assert!(!pods.contains_key(&name), "a second pod for {name}");
            }
        }
        if view.meta.version != self.world.view.meta.version {
            // The conditional write or the uncached read fails. Only releases need neither.
            if plan.status.is_some()
                || !plan.actions.iter().all(|a| matches!(a, Action::Edit(_, Edit::Release)))
            {
                return;
            }
        }
        self.random.shuffle(&mut plan.actions);
        let taken = if self.random.u8(0..4) == 0 { self.random.usize(0..3) } else { usize::MAX };
        let unsent = plan.actions.iter().skip(taken);
        self.in_flight
            .extend(unsent.filter(|action| matches!(action, Action::CreatePod { .. })).cloned());

        let made = self.world.created.len();
        self.world.apply(plan, taken);
        for (name, _) in &self.world.created[made..] {
            assert!(
                !self.world.truly_succeeded.contains(name),
                "{name} had finished, and runs again"
            );
        }
    }

    fn check(&mut self) {
        let Some(record) = self.world.view.record() else { return };
        assert!((self.retries..=self.limit).contains(&record.retries), "retries: {record:#?}");
        assert!(
            self.programs_fail || record.retries == 0,
            "a disruption used a retry: {record:#?}"
        );
        assert!(
            self.programs_fail || record.phase != Phase::Failed,
            "a disruption was fatal: {record:#?}"
        );
        assert!(self.outcome.is_none_or(|outcome| outcome == record.phase), "the outcome changed");
        assert!(record.transitions.is_sorted_by(|a, b| a.number + 1 == b.number));
        let is_final = |event| matches!(event, EventName::Succeeded | EventName::Failed);
        assert!(!record.transitions.iter().rev().skip(1).any(|step| is_final(step.event)));
        let attempts = &self.world.attempts;
        let distinct: HashSet<_> = attempts.iter().map(|a| (&a.role, a.index, a.number)).collect();
        assert_eq!(distinct.len(), attempts.len(), "an attempt was counted twice: {attempts:#?}");
        self.retries = record.retries;
        self.outcome = Some(record.phase).filter(|phase| phase.is_finished());
    }

    /// With no more faults, and programs that succeed, the job ends and the plan comes to rest.
    fn wind_down(&mut self) {
        self.world.edit(|job| job["metadata"]["annotations"][annotation::SUSPEND] = json!("false"));
        for _ in 0..6 {
            self.world.terminate_all();
            self.world.pass_time(400);
            self.world.start_all();
            self.world.pods.clone().keys().for_each(|pod| self.world.exit(pod, 0));
            self.world.settle();
            self.check();
        }
        let world = &self.world;
        assert!(world.phase().is_finished(), "{:#?}\n{:#?}", world.record(), world.pods);
        assert!(world.pods.values().all(|pod| !pod.held), "a finalizer is left: {:#?}", world.pods);
        let last = world.view.status.conditions.last().unwrap();
        assert_eq!((&*last.type_, &*last.status), (world.phase().as_str(), "True"));
    }
}
