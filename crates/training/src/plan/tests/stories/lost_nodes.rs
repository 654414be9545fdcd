//! Crashes that a dead node caused, and jobs that go on without such a node.

use serde_json::{Value, json};
use slipway_resources::lifecycle::{Outcome, Phase};

use super::{KUBEFLOW, world};
use crate::plan::tests::world::World;

/// Three ranks, each on a node of its own.
fn on_separate_nodes(restart: &str, policy: Value) -> World {
    let mut world = world(KUBEFLOW, "JAXJob", restart, policy);
    world.nodes.one_per_pod = true;
    world.started()
}

#[test]
fn a_crash_is_the_jobs_own_once_every_peers_node_has_renewed_its_lease() {
    let mut world = on_separate_nodes("Never", json!({}));
    world.exit("j-worker-0", 1);
    world.follow_timers(4);
    assert_eq!((world.phase(), &*world.record().reason), (Phase::Running, "ConfirmingOutcome"));
    world.follow_timers(13);
    assert_eq!((world.phase(), &*world.record().reason), (Phase::Failed, "ReplicaFailed"));
}

#[test]
fn a_crash_beside_a_dead_node_costs_nothing_and_the_ranks_restart_without_it() {
    for (restart, limit) in [("Never", 0), ("OnFailure", 0), ("OnFailure", 5)] {
        let mut world = on_separate_nodes(restart, json!({"backoffLimit": limit}));
        world.lose_node_of("j-worker-1");
        world.exit("j-worker-0", 1);
        world.follow_timers(30);
        world.terminate_all();
        world.follow_timers(20);
        world.start_all();
        assert_eq!((world.phase(), world.record().retries), (Phase::Running, 0), "{restart}");
        assert_eq!(world.attempt_numbers(), [2, 2, 2]);
        let reasons = Vec::from_iter(world.attempts.iter().map(|it| &*it.reason));
        assert_eq!(reasons, ["PeerDisrupted", "JobRestarted", "NodeUnreachable"]);
    }
}

#[test]
fn a_node_that_is_back_before_kubernetes_notices_is_still_to_blame() {
    for (seconds, was_powered_off) in [(5, true), (16, false), (30, false)] {
        let mut world = on_separate_nodes("Never", json!({}));
        world.lose_node_of("j-worker-1");
        world.exit("j-worker-0", 1);
        world.follow_timers(seconds);
        world.restore_nodes(was_powered_off);
        world.follow_timers(20);
        assert_eq!(world.phase(), Phase::Restarting, "{seconds}");
    }
}

#[test]
fn peers_that_only_hang_are_restarted_once_the_node_is_tainted() {
    let mut world = on_separate_nodes("Never", json!({}));
    world.lose_node_of("j-worker-1");
    world.follow_timers(52);
    assert_eq!((world.phase(), world.waiting().unwrap().0), (Phase::Running, "NodeUnreachable"));
    world.follow_timers(3);
    assert_eq!(world.outcomes(), [(1, Outcome::Disrupted)]);
    assert!(!world.pods.contains_key("j-worker-1") && world.pods["j-worker-0"].meta.deleting);
}

#[test]
fn work_that_may_run_on_behind_a_partition_is_not_started_twice() {
    let all_on_one = world(KUBEFLOW, "JAXJob", "Never", json!({})).started();
    for mut world in [on_separate_nodes("Never", json!({})).with_replica_scope(), all_on_one] {
        world.lose_node_of("j-worker-1");
        world.follow_timers(350);
        world.evict("j-worker-1");
        world.follow_timers(3600);
        assert_eq!((world.created.len(), world.waiting().unwrap().0), (3, "PodStuck"));
    }
}

#[test]
fn an_independent_replica_that_crashes_beside_a_dead_node_restarts_alone_and_uses_no_retry() {
    for restart in ["Never", "OnFailure"] {
        let mut world =
            world(KUBEFLOW, "JAXJob", restart, json!({"backoffLimit": 0})).with_replica_scope();
        world.nodes.one_per_pod = true;
        let mut world = world.started();
        world.lose_node_of("j-worker-1");
        for _ in 0..3 {
            world.exit("j-worker-0", 1);
            world.follow_timers(2);
            world.start_all();
            world.follow_timers(5);
        }
        world.follow_timers(60);
        world.start_all();
        assert!(world.is_up("j-worker-0") && !world.pods["j-worker-2"].meta.deleting, "{restart}");
        assert_eq!((world.phase().is_finished(), world.record().retries), (false, 0));
    }
}

#[test]
fn a_rank_that_is_pinned_to_a_dead_node_waits_for_it() {
    let mut world = on_separate_nodes("Never", json!({}));
    let dead = world.pods["j-worker-1"].node.clone();
    world.lose_node_of("j-worker-1");
    world.follow_timers(60);
    world.terminate_all();
    world.settle();
    world.pod("j-worker-1").node = dead;
    world.follow_timers(200);
    assert_eq!((world.created.len(), world.waiting().unwrap().0), (6, "NodeUnreachable"));
}
