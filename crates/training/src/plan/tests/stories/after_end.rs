//! Pods that outlive their job.

use serde_json::{Value, json};
use slipway_resources::kinds::annotation;
use slipway_resources::lifecycle::{Outcome, Phase};

use super::{KUBEFLOW, running, world};
use crate::plan::tests::world::World;

fn succeeded(kind: &str, leader: &str, policy: Value) -> World {
    let mut world = world(KUBEFLOW, kind, "Never", policy).started();
    world.exit(leader, 0);
    world.follow_timers(2);
    assert_eq!(world.phase(), Phase::Succeeded);
    world
}

fn halted(world: &World) -> Vec<&str> {
    world.pods.values().filter(|pod| pod.halted).map(|pod| &*pod.meta.name).collect()
}

#[test]
fn workers_get_two_minutes_and_are_then_stopped_and_kept() {
    let mut world = succeeded("PyTorchJob", "j-master-0", json!({}));
    world.exit("j-worker-0", 0);
    world.follow_timers(110);
    assert_eq!((world.waiting().unwrap().0, halted(&world).len()), ("PodsFinishing", 0));
    world.follow_timers(10);
    assert_eq!(halted(&world), ["j-worker-1"]);
    world.terminate_all();
    world.settle();
    assert_eq!((world.pods.len(), world.waiting(), world.claim().grant), (3, None, None));
    assert_eq!(world.outcomes()[1..], [(0, Outcome::Succeeded), (1, Outcome::Stopped)]);
}

#[test]
fn the_time_can_be_set_and_comes_before_a_deletion_too() {
    let mut world = succeeded("PyTorchJob", "j-master-0", json!({"cleanPodPolicy": "Running"}));
    world.edit(|job| job["metadata"]["annotations"][annotation::FINISH_GRACE] = json!("1h"));
    world.follow_timers(3590);
    assert!(world.pods.values().all(|pod| !pod.meta.deleting));
    world.follow_timers(10);
    assert!(world.pods["j-worker-0"].meta.deleting);
}

#[test]
fn servers_stop_as_soon_as_nobody_needs_them() {
    assert_eq!(halted(&succeeded("MPIJob", "j-launcher", json!({}))), ["j-worker-0", "j-worker-1"]);

    let mut world = succeeded("TFJob", "j-worker-0", json!({}));
    assert!(halted(&world).is_empty());
    world.exit("j-worker-1", 0);
    world.settle();
    assert_eq!(halted(&world), ["j-ps-0"]);
}

#[test]
fn the_peers_of_a_rank_that_failed_are_stopped_at_once() {
    let mut world = running("Never", json!({}));
    world.exit("j-worker-0", 1);
    world.follow_timers(3);
    assert_eq!(halted(&world), ["j-worker-1", "j-worker-2"]);
}

#[test]
fn a_manifest_that_says_none_keeps_its_pods_running_and_status_says_so() {
    let mut world = succeeded("PyTorchJob", "j-master-0", json!({"cleanPodPolicy": "None"}));
    world.follow_timers(100_000);
    assert_eq!((world.waiting().unwrap().0, halted(&world).len()), ("PodsLeftRunning", 0));
    assert_eq!(world.conditions().last().unwrap(), "Succeeded=True PyTorchJobSucceeded");
}
