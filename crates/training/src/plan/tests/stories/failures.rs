//! How a pod's end is classified, and whether it uses a retry.

use jiff::SignedDuration;
use serde_json::json;
use slipway_resources::lifecycle::{Outcome, Phase};

use super::{KUBEDL, KUBEFLOW, independent, running, world};
use crate::observe::{ContainerState, PodPhase};
use crate::plan::Action;

#[test]
fn exiting_0_when_told_to_stop_is_no_success_even_if_nobody_saw_the_request() {
    let mut world = independent("Never", json!({"backoffLimit": 0}));
    world.delete_pod("j-worker-0", 30);
    world.terminate("j-worker-0", 0);
    world.wait_and_settle(10);
    assert_eq!(world.outcomes(), [(0, Outcome::Disrupted)]);
    assert_eq!(world.created.last(), Some(&("j-worker-0".into(), 2)));
}

#[test]
fn peers_that_fail_with_an_evicted_pod_cost_one_whole_restart_and_no_retry() {
    let mut world = independent("Never", json!({"backoffLimit": 0}));
    world.evict("j-worker-1");
    world.terminate("j-worker-1", 143);
    world.wait_and_settle(100);
    world.exit("j-worker-0", 1);
    world.wait_and_settle(100);
    assert!(world.pods.keys().eq(["j-worker-2"]), "nothing starts beside an old pod");
    world.terminate_all();
    world.start_all();
    assert_eq!((world.phase(), world.record().retries), (Phase::Running, 0));
    assert_eq!(
        world.outcomes(),
        [(1, Outcome::Disrupted), (0, Outcome::Disrupted), (2, Outcome::Stopped)]
    );

    world.exit("j-worker-0", 1);
    world.wait_and_settle(5);
    assert_eq!(world.phase(), Phase::Failed, "the disruption is shared only once");
}

#[test]
fn a_crash_reported_just_before_its_cause_still_shares_it() {
    let mut world = running("Never", json!({"backoffLimit": 0}));
    world.exit("j-worker-0", 1);
    world.settle();
    world.evict("j-worker-1");
    world.wait_and_settle(5);
    assert_eq!((world.phase(), world.record().draining), (Phase::Restarting, true));
}

#[test]
fn a_crash_reported_late_still_waits_for_the_peer_that_caused_it() {
    for cause_was_seen_running in [true, false] {
        let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({"cleanPodPolicy": "All"}));
        world.settle();
        world.start("j-worker-0");
        world.start("j-worker-2");
        world.pod("j-worker-1").node = Some("node".into());
        if cause_was_seen_running {
            world.start("j-worker-1");
        }
        world.settle();
        world.exit("j-worker-0", 1);
        world.exit("j-worker-2", 1);
        world.pass_time(30);
        world.settle();
        world.wait_and_settle(2);
        assert_ne!(world.phase(), Phase::Failed);
        world.start("j-worker-1");
        world.exit("j-worker-1", 137);
        world.settle();
        assert_eq!((world.phase(), world.record().settling_since), (Phase::Failed, None));
        assert!(world.outcomes().contains(&(1, Outcome::Failed)), "{:?}", world.outcomes());
    }
}

#[test]
fn a_failure_during_an_outage_is_not_hidden_by_a_later_deadline_or_suspension() {
    let mut overdue = running("Never", json!({"activeDeadlineSeconds": 100}));
    overdue.exit("j-worker-0", 1);
    overdue.pass_time(100);
    let mut suspended = running("Never", json!({}));
    suspended.exit("j-worker-0", 1);
    suspended.edit(|job| job["spec"]["runPolicy"]["suspend"] = true.into());
    for mut world in [overdue, suspended] {
        world.wait_and_settle(3);
        assert_eq!((world.phase(), &*world.record().reason), (Phase::Failed, "ReplicaFailed"));
    }
}

#[test]
fn a_node_whose_clock_is_ahead_cannot_hold_a_failure_for_long() {
    let mut world = running("Never", json!({}));
    world.pass_time(3600);
    world.exit("j-worker-0", 1);
    world.pass_time(-3600);
    assert_eq!(world.settle(), Some(world.now + SignedDuration::from_secs(3)));
    world.wait_and_settle(3);
    assert_eq!(world.phase(), Phase::Failed);
}

#[test]
fn a_failure_after_the_window_or_for_lack_of_memory_is_the_pods_own() {
    for (wait, reason) in [(130, "Error"), (5, "OOMKilled")] {
        let mut world = independent("Never", json!({}));
        world.evict("j-worker-1");
        world.terminate("j-worker-1", 143);
        world.wait_and_settle(wait);
        world.exit("j-worker-0", 137);
        if let ContainerState::Ended(exit) = &mut world.pod("j-worker-0").containers[0].state {
            exit.reason = reason.into();
        }
        world.wait_and_settle(5);
        assert_eq!(world.phase(), Phase::Failed, "{reason}");
    }
}

#[test]
fn peers_of_a_pod_on_a_silent_node_share_its_loss() {
    let mut world = independent("Never", json!({"backoffLimit": 0}));
    world.pod("j-worker-1").unreachable_since = Some(world.now);
    world.wait_and_settle(200);
    assert_eq!(world.record().reason, "NodeUnreachable");
    world.exit("j-worker-0", 1);
    world.wait_and_settle(5);
    assert_eq!(world.phase(), Phase::Restarting);
}

#[test]
fn restarts_in_place_use_retries_and_the_limit_halts_the_pods() {
    let mut world = independent("OnFailure", json!({"backoffLimit": 2}));
    for _ in 0..3 {
        world.start_all();
        world.exit("j-worker-2", 1);
        world.settle();
    }
    assert_eq!(world.attempts.iter().map(|a| a.number).collect::<Vec<_>>(), [1, 2, 3]);
    assert_eq!((&*world.record().reason, world.record().retries), ("BackoffLimitExceeded", 2));
    assert!(
        world.pods.len() == 3 && world.pods.values().all(|pod| pod.halted && !pod.meta.deleting)
    );
}

#[test]
fn retries_back_off_and_prefer_another_node() {
    let mut world = independent("ExitCode", json!({}));
    let mut delays = Vec::new();
    for _ in 0..4 {
        world.exit("j-worker-0", 137);
        world.wait_and_settle(3);
        let requeue = world.settle().unwrap();
        delays.push(requeue.duration_since(std::mem::replace(&mut world.now, requeue)).as_secs());
        let plan = world.plan_from(&world.view, &world.pods);
        assert!(
            matches!(&plan.actions[..], [Action::CreatePod { launch, .. }] if launch.avoid_nodes == ["node"])
        );
        world.start_all();
    }
    assert_eq!(delays, [2, 4, 8, 16]);
}

#[test]
fn the_groups_differ_on_which_exit_codes_are_retried() {
    for (group, phase) in [(KUBEFLOW, Phase::Restarting), (KUBEDL, Phase::Failed)] {
        let mut world = world(group, "PyTorchJob", "ExitCode", json!({}));
        world.start_all();
        world.exit("j-master-0", 139);
        world.wait_and_settle(5);
        assert_eq!(world.phase(), phase, "{group}");
    }
}

#[test]
fn an_eviction_that_is_only_announced_changes_no_outcome() {
    for (code, outcome) in [(0, Outcome::Succeeded), (1, Outcome::Failed)] {
        let mut world = running("Never", json!({}));
        world.mark_for_eviction("j-worker-2");
        world.exit("j-worker-2", code);
        world.wait_and_settle(3);
        assert_eq!(world.outcomes()[0], (2, outcome));
    }
}

#[test]
fn a_pod_that_is_declared_failed_with_its_node_is_disrupted_before_it_is_deleted() {
    let mut world = running("Never", json!({}));
    world.mark_for_eviction("j-worker-2");
    world.pod("j-worker-2").phase = PodPhase::Failed;
    world.settle();
    assert_eq!(world.outcomes(), [(2, Outcome::Disrupted)]);
}
