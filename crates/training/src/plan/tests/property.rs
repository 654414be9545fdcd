//! Random failures, deletions, stale caches and restarts, for every kind, under a queue or not.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};

use fastrand::Rng;
use serde_json::json;
use slipway_frameworks::{Network, Progress, RoleProgress};
use slipway_messages::internal::{Decision, Verdict};
use slipway_resources::claim::{Claim, Grant};
use slipway_resources::kinds::{Group, JOB_KINDS, JobKind, annotation};
use slipway_resources::lifecycle::{EventName, Outcome, Phase};
use slipway_resources::status::JobStatus;

use super::kubelet::{KillReason, Release, Reports};
use super::world::{World, attach_runtime, manifest, run_policy};
use crate::observe::{JobView, PodView, QuotaView};
use crate::plan::Action;

/// For each kind. SLIPWAY_TEST_SEEDS asks for a deeper search.
const SEEDS: u64 = 40;
const STEPS: usize = 120;
/// How many steps a cache may be behind.
const MAX_LAG: usize = 6;
/// The search must be wide enough to meet each of these.
const RARE_REASONS: [&str; 10] = [
    "HardwareFault",
    "Preempted",
    "StartTimeout",
    "TerminationByKubelet",
    "Evicted",
    "Unhealthy",
    "Unknown",
    "NodeUnreachable",
    "PeerDisrupted",
    "OutOfcpu",
];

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
    /// The pods that exited 0 only because a peer was stopped, with their attempts.
    gave_up: BTreeSet<(String, u32)>,
    /// The attempt in which a job that restarts whole did its work, in one unbroken run.
    done_in: Option<u32>,
    /// All that admission has said, if a queue covers the job.
    decisions: Option<Vec<Decision>>,
    /// The numbers that the job has closed, or has stopped naming.
    closed: HashSet<u64>,
}

#[test]
fn every_kind_keeps_its_promises_under_random_faults() {
    let (mut outcomes, mut reasons) = (HashSet::new(), HashSet::new());
    let seeds = std::env::var("SLIPWAY_TEST_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    for (position, kind) in (0..).zip(&JOB_KINDS) {
        for nth in 0..3 * seeds {
            // Some kinds seldom fail, so the search goes on until they have.
            let has_both = outcomes.iter().filter(|(it, _)| *it == kind).count() == 2;
            if nth >= seeds && has_both {
                break;
            }
            let seed = nth * 100 + position;
            println!("{kind}, seed {seed}");
            let mut run = Run::new(kind, seed);
            for _ in 0..STEPS {
                run.step();
                run.check();
            }
            run.wind_down();
            outcomes.insert((kind, run.world.phase()));
            reasons.extend(run.world.record().transitions.iter().map(|it| it.reason.clone()));
            reasons.extend(run.world.attempts.iter().map(|it| it.reason.clone()));
        }
    }
    assert_eq!(outcomes.len(), 2 * JOB_KINDS.len(), "each kind both succeeds and fails");
    assert!(RARE_REASONS.iter().all(|it| reasons.contains(*it)), "{reasons:?}");
}

impl Run {
    fn new(kind: &'static JobKind, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let restart = random.choice(["Never", "OnFailure", "ExitCode"]).unwrap();
        let (mut job, limit) = (manifest(kind, restart), random.u32(0..4));
        if kind.group == Group::Trainer {
            attach_runtime(&mut job, limit);
        } else {
            let policy = run_policy(kind, &mut job);
            policy["backoffLimit"] = json!(limit);
            policy["cleanPodPolicy"] = json!(random.choice(["All", "Running", "None"]));
            policy["ttlSecondsAfterFinished"] = json!(1_000_000);
        }
        job["metadata"]["annotations"][annotation::RESTART_SCOPE] =
            json!(random.choice([Some("job"), Some("replica"), None]));
        job["metadata"]["annotations"].as_object_mut().unwrap().retain(|_, it| !it.is_null());
        let mut world = World::new(kind, job);
        world.kubelets.release =
            random.choice([Release::V1_30, Release::V1_33, Release::V1_34]).unwrap();
        world.nodes.one_per_pod = random.u8(0..4) > 0;
        if seed / 100 % 2 == 1 {
            world.rules.options.network = Network::Shared;
            world.edit(|_| {});
        }
        world.others.quotas.extend(random.bool().then(|| QuotaView::default().into()));
        let programs_fail = random.u8(0..3) > 0;
        let decisions = random.bool().then(Vec::new);
        let timeout = random.choice([40, 600]);
        world.set_queue(decisions.as_ref().map(|_| json!({"startTimeoutSeconds": timeout})));
        let (past, in_flight, closed, retries, outcome) = Default::default();
        Self {
            world,
            random,
            programs_fail,
            limit,
            past,
            in_flight,
            retries,
            outcome,
            gave_up: BTreeSet::new(),
            done_in: None,
            decisions,
            closed,
        }
    }

    /// Grants or revokes, or repeats something that is long out of date.
    fn play_admission(&mut self) {
        let Some(decisions) = &mut self.decisions else { return };
        match self.random.u8(0..40) {
            0..12 => self.world.grant(),
            12 => self.world.revoke(),
            13..16 => {
                self.world.others.queueing.decision = self.random.choice(&*decisions).cloned();
            }
            _ => return,
        }
        decisions.extend(self.world.others.queueing.decision.clone());
    }

    fn step(&mut self) {
        self.play_admission();
        let pod = self.random.choice(self.world.pods.keys()).cloned();
        let (world, code) = (&mut self.world, self.random.choice([0, 1, 137, 143]).unwrap());
        world.kubelets.reports = self
            .random
            .choice([Reports::Both, Reports::Merged, Reports::Apart, Reports::Removed])
            .unwrap();
        match (self.random.u8(0..100), &pod) {
            (0..35, _) => self.reconcile(),
            (35..55, Some(pod)) => world.start(pod),
            (55..58, Some(pod)) => self.exit_0(pod),
            (58..62, Some(pod)) if self.programs_fail && code == 0 => {
                world.crash(pod, "GPU is lost")
            }
            (58..62, Some(pod)) if self.programs_fail => world.exit(pod, code),
            (62, Some(pod)) if self.programs_fail => {
                world.kill(
                    pod,
                    self.random
                        .choice([
                            KillReason::StorageLimit,
                            KillReason::Probe,
                            KillReason::ProbeBesideSidecar,
                        ])
                        .unwrap(),
                );
            }
            (63..68, Some(pod)) => self.take_away(pod),
            (68, Some(pod)) => world.mark_for_eviction(pod),
            (69, Some(pod)) => world.reject(pod),
            (70..81, Some(pod)) => world.terminate(pod, code),
            (81, _) => world.restore_nodes(true),
            (82..84, _) => {
                world.restart_reconciler();
                self.past.clear();
            }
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

    fn exit_0(&mut self, pod: &str) {
        let Some(attempt) = self.world.pods.get(pod).and_then(|pod| pod.attempt) else { return };
        let is_wanted = self.world.view.record().is_some_and(|record| {
            !record.draining
                && matches!(record.phase, Phase::Starting | Phase::Running | Phase::Restarting)
        });
        self.world.exit(pod, 0);
        let is_whole = is_wanted && !self.world.kubelets.broken_runs.contains(&attempt);
        if is_whole && self.has_truly_succeeded(|it| it == attempt) {
            self.done_in.get_or_insert(attempt);
        }
    }

    /// Whether the programs that exited 0 by themselves, in these attempts, did the job's work.
    fn has_truly_succeeded(&self, counts: impl Fn(u32) -> bool) -> bool {
        let (job, truth) = (self.world.job(), &self.world.kubelets.really_succeeded);
        let done = truth.difference(&self.gave_up).filter(|(_, attempt)| counts(*attempt));
        let done: HashSet<&String> = done.map(|(pod, _)| pod).collect();
        let roles = job.roles.iter().map(|role| {
            let is_done = |index: &u32| done.contains(&job.pod_name(role.replica(*index)));
            let (replicas, first_succeeded) = (role.replicas, is_done(&0));
            let succeeded = (0..replicas).filter(is_done).count() as u32;
            (
                role.name.as_str(),
                RoleProgress { replicas, succeeded, first_succeeded, ..Default::default() },
            )
        });
        job.has_succeeded(&Progress(roles.collect()))
    }

    /// A pod is lost for no fault of its own. A peer may notice at once, long before Kubernetes.
    fn take_away(&mut self, pod: &str) {
        let world = &mut self.world;
        let was_well = |world: &World, name: &str| {
            world.is_up(name) && world.has_kubelet(name) && !world.is_told_to_stop(name)
        };
        let (is_missed, attempt, how) =
            (was_well(world, pod), world.pods[pod].attempt, self.random.u8(0..6));
        match how {
            0 => world.evict(pod),
            1 => world.delete_pod(pod, 30),
            2 | 3 => world.kill(pod, KillReason::ForNode),
            4 => world.kill(pod, KillReason::SandboxDied),
            _ => world.lose_node_of(pod),
        }
        if !is_missed
            || !world.pods.contains_key(pod)
            || was_well(world, pod)
            || !world.is_counted(pod)
        {
            return;
        }
        let peers =
            world.pods.keys().filter(|peer| was_well(world, peer) && world.is_counted(peer));
        let Some(peer) = self.random.choice(Vec::from_iter(peers.cloned())) else { return };
        match self.random.u8(0..4) {
            0 | 1 if !world.pods[&peer].restarts_on_failure => world.exit(&peer, 1),
            // Ranks that agree to save and leave when any of them is signalled.
            2 if how < 5
                && world.job().restarts_whole()
                && world.pods[&peer].attempt == attempt =>
            {
                self.gave_up.insert((peer.clone(), attempt.unwrap()));
                world.exit(&peer, 0);
            }
            _ => {}
        }
    }

    /// One pass, perhaps from stale caches, and perhaps killed or deposed midway.
    fn reconcile(&mut self) {
        let mut stale = || self.random.choice(&self.past).filter(|_| self.random.u8(0..3) == 0);
        let view = stale().map_or(&self.world.view, |(view, _)| view).clone();
        let stale_pods = stale().map(|(_, pods)| pods.clone());
        let is_stale = stale_pods.is_some();
        let pods = stale_pods.unwrap_or_else(|| self.world.pods.clone());
        let made = self.world.created.len();
        let before = self.world.claim();
        self.world.reconcile_from(view, &pods, |actions| {
            self.random.shuffle(actions);
            if self.random.u8(0..4) == 0 {
                let unsent = actions.split_off(self.random.usize(0..3).min(actions.len()));
                let creates =
                    unsent.into_iter().filter(|it| matches!(it, Action::CreatePod { .. }));
                self.in_flight.extend(creates);
            }
        });
        // A cache that has gone back in time may end a drain whose pods are still there.
        if is_stale && self.world.view.record().is_none_or(|it| !it.draining) {
            self.world.stopped.clear();
        }
        self.check_claim(&before, self.world.created.len() > made);
        self.check_created(made, is_stale);
    }

    /// Finished work runs again only if its process group had not finished. A stale pod cache may
    /// not show yet that it has, and the rest of that same attempt may then be created.
    fn check_created(&self, from: usize, is_stale: bool) {
        let (world, job) = (&self.world, self.world.job());
        let is_collective = job.restarts_whole() && job.total_replicas() > 1;
        for (name, attempt) in &world.created[from..] {
            // An initializer belongs to no process group.
            let may_repeat = !(name.contains("initializer") && self.has_recorded_success(name))
                && is_collective
                && self.done_in.is_none_or(|done| is_stale && done == *attempt);
            let had_finished = world.kubelets.really_succeeded.iter().any(|(pod, _)| pod == name);
            assert!(!had_finished || may_repeat, "{name} had finished, and runs again");
        }
    }

    fn has_recorded_success(&self, pod: &str) -> bool {
        self.world.attempts.iter().any(|it| it.pod == pod && it.outcome == Outcome::Succeeded)
    }

    /// After one pass, which may have created pods.
    fn check_claim(&mut self, before: &Claim, has_created: bool) {
        let (world, claim) = (&self.world, self.world.claim());
        assert!(!has_created || claim.open_grant().is_some(), "a pod with no grant: {claim:#?}");
        let Some(decisions) = &self.decisions else { return };
        let open = |claim: &Claim| {
            let request = claim.request.as_ref().map(|request| request.number);
            Vec::from_iter(claim.open_grant().map(|it| it.number).into_iter().chain(request))
        };
        assert!(open(&claim).iter().all(|it| !self.closed.contains(it)), "reopened: {claim:#?}");
        self.closed.extend(open(before).into_iter().filter(|it| !open(&claim).contains(it)));

        let size = |grant: &Option<Grant>| {
            grant.iter().flat_map(|it| it.pods.0.values()).map(|it| it.count as usize).sum()
        };
        let (held, held_before): (usize, usize) = (size(&claim.grant), size(&before.grant));
        let unfinished = world.pods.values().filter(|pod| !pod.is_terminal()).count();
        if held < held_before {
            assert!(unfinished <= held, "quota was freed under a pod: {claim:#?}");
        } else if held > held_before {
            let asked = before.request.as_ref().map(|request| request.number);
            let grants = |it: &Decision| {
                Some(it.number) == asked && matches!(it.verdict, Verdict::Grant { .. })
            };
            assert!(decisions.iter().any(grants), "nobody granted {claim:#?}");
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
        assert!(record.hardware_faults.len() <= self.world.rules.max_hardware_restarts.into());
        assert!(self.outcome.is_none_or(|outcome| outcome == record.phase), "the outcome changed");
        assert!(record.transitions.is_sorted_by(|a, b| a.number + 1 == b.number));
        let is_final = |event| matches!(event, EventName::Succeeded | EventName::Failed);
        assert!(!record.transitions.iter().rev().skip(1).any(|step| is_final(step.event)));
        let attempts = &self.world.attempts;
        let distinct: HashSet<_> = attempts.iter().map(|a| (&a.role, a.index, a.number)).collect();
        assert_eq!(distinct.len(), attempts.len(), "an attempt was counted twice: {attempts:#?}");
        for it in attempts.iter().filter(|it| it.outcome == Outcome::Succeeded) {
            let is_true =
                self.world.kubelets.really_succeeded.iter().any(|(pod, _)| *pod == it.pod);
            assert!(is_true, "a pod that was stopped counts as a success: {it:#?}");
        }
        // No pod here has a deadline of its own.
        assert!(attempts.iter().all(|it| it.reason != "DeadlineExceeded"), "{attempts:#?}");
        let is_true = record.phase != Phase::Succeeded || self.has_truly_succeeded(|_| true);
        assert!(is_true, "the job's work is not done: {record:#?}");
        self.retries = record.retries;
        self.outcome = Some(record.phase).filter(|phase| phase.is_finished());
    }

    /// With no more faults, and programs that succeed, the job ends and the plan becomes empty.
    fn wind_down(&mut self) {
        self.world.edit(|job| job["metadata"]["annotations"][annotation::SUSPEND] = json!("false"));
        self.world.kubelets.reports = Reports::Both;
        for round in 0..8 {
            let made = self.world.created.len();
            if round == 2 {
                self.world.restore_nodes(true);
            }
            self.world.terminate_all();
            self.world.pass_time(400);
            self.world.admit();
            self.check_created(made, false);
            self.world.pods.clone().keys().for_each(|pod| self.exit_0(pod));
            self.world.settle();
            self.check();
        }
        let world = &self.world;
        assert!(world.phase().is_finished(), "{:#?}\n{:#?}", world.record(), world.pods);
        assert!(
            world.pods.values().all(|pod| !pod.has_finalizer),
            "a finalizer is left: {:#?}",
            world.pods
        );
        let claim = world.claim();
        assert_eq!((claim.request, claim.grant), (None, None), "quota has leaked");
        let last = world.view.status.conditions.last().unwrap();
        assert_eq!(
            (&*last.type_.replace("Complete", "Succeeded"), &*last.status),
            (world.phase().as_str(), "True")
        );
    }
}
