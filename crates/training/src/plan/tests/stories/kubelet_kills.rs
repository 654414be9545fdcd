//! Each way in which a kubelet ends a pod whose program then exits 0.

use serde_json::json;
use slipway_resources::lifecycle::{Outcome, Phase};

use super::{KUBEFLOW, independent, running, world};
use crate::plan::tests::kubelet::{KillReason, Release, Reports};

const RELEASES: [Release; 3] = [Release::V1_30, Release::V1_33, Release::V1_34];

#[test]
fn a_kill_is_never_a_success_whatever_the_program_exits_with() {
    let kills = [
        (KillReason::ForNode, Outcome::Disrupted),
        (KillReason::SandboxDied, Outcome::Disrupted),
        (KillReason::StorageLimit, Outcome::Failed),
        (KillReason::Probe, Outcome::Failed),
        (KillReason::ProbeBesideSidecar, Outcome::Failed),
    ];
    for ((why, outcome), code) in kills.into_iter().flat_map(|it| [(it, 0), (it, 143)]) {
        let mut world = independent("Never", json!({}));
        world.kubelets.reports = Reports::Apart;
        world.kill("j-worker-1", why);
        for _ in 0..2 {
            world.terminate("j-worker-1", code);
            world.follow_timers(10);
        }
        assert_eq!(world.outcomes(), [(1, outcome)], "{why:?} {code}");
        assert_eq!(world.phase() == Phase::Failed, outcome == Outcome::Failed, "{why:?} {code}");
    }
}

#[test]
fn an_eviction_that_removes_the_container_ends_one_attempt_and_is_no_rejection() {
    let kills =
        [(KillReason::ForNode, Outcome::Disrupted), (KillReason::StorageLimit, Outcome::Failed)];
    for ((why, outcome), policy) in
        kills.into_iter().flat_map(|it| [(it, "Never"), (it, "OnFailure")])
    {
        let mut world = independent(policy, json!({}));
        world.kubelets.reports = Reports::Removed;
        world.kill("j-worker-1", why);
        world.terminate("j-worker-1", 0);
        world.follow_timers(10);
        assert_eq!(world.outcomes(), [(1, outcome)], "{why:?} {policy}");
        assert_eq!(world.record().rejection, None, "{why:?} {policy}");
    }
}

#[test]
fn a_deletion_that_nobody_saw_is_distinguished_from_an_exit_before_it_on_every_release() {
    for (release, was_first) in RELEASES.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let mut world = independent("Never", json!({}));
        world.kubelets.release = release;
        if was_first {
            world.exit("j-worker-1", 0);
        }
        world.evict("j-worker-1");
        world.terminate("j-worker-1", 0);
        world.restart_reconciler();
        world.follow_timers(10);
        let outcome = if was_first { Outcome::Succeeded } else { Outcome::Disrupted };
        assert_eq!(world.outcomes(), [(1, outcome)], "{release:?}");
    }
}

#[test]
fn a_pod_that_is_evicted_in_the_second_that_it_succeeded_does_not_run_again() {
    for (release, reports) in RELEASES.into_iter().flat_map(|it| {
        [Reports::Both, Reports::Merged, Reports::Apart].map(|reports| (it, reports))
    }) {
        let mut world = independent("Never", json!({}));
        world.kubelets.release = release;
        world.kubelets.reports = reports;
        let ended_at = world.now;
        world.exit("j-worker-2", 0);
        world.now = ended_at;
        world.evict("j-worker-2");
        world.terminate("j-worker-2", 0);
        world.follow_timers(20);
        assert_eq!(world.outcomes(), [(2, Outcome::Succeeded)], "{release:?} {reports:?}");
        assert!(!world.pods.contains_key("j-worker-2"));
    }
}

#[test]
fn an_exit_that_was_seen_beside_a_live_sandbox_needs_no_events() {
    let mut world = running("Never", json!({}));
    world.pods.clone().keys().for_each(|pod| world.exit(pod, 0));
    world.settle();
    assert!(world.phase() == Phase::Succeeded && world.memory.kills.is_empty());
}

#[test]
fn a_crash_waits_for_a_peer_that_its_kubelet_is_still_stopping() {
    let mut world = running("Never", json!({}));
    world.kill("j-worker-1", KillReason::ForNode);
    world.exit("j-worker-0", 1);
    world.follow_timers(25);
    assert_eq!((world.phase(), &*world.record().reason), (Phase::Running, "ConfirmingOutcome"));
    world.terminate("j-worker-1", 0);
    world.settle();
    assert_eq!((world.phase(), world.record().retries), (Phase::Restarting, 0));
}

#[test]
fn a_master_that_saves_and_leaves_because_a_worker_was_signalled_has_not_succeeded() {
    let cases = [
        (None, Phase::Succeeded),
        (Some(KillReason::ForNode), Phase::Restarting),
        (Some(KillReason::StorageLimit), Phase::Failed),
        (Some(KillReason::Probe), Phase::Failed),
    ];
    for ((why, phase), seconds) in cases.into_iter().flat_map(|it| [(it, 0), (it, 10)]) {
        let mut world = world(KUBEFLOW, "PyTorchJob", "Never", json!({})).started();
        why.into_iter().for_each(|why| world.kill("j-worker-1", why));
        world.exit("j-master-0", 0);
        if seconds > 0 {
            world.follow_timers(seconds);
        }
        world.terminate("j-worker-1", 0);
        world.follow_timers(10);
        assert_eq!(world.phase(), phase, "{why:?}, {seconds} s to stop");
    }
}
