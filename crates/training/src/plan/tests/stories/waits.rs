//! Waits that last, with nothing to report an error.

use std::sync::Arc;

use serde_json::json;
use slipway_frameworks::ExtraKind;
use slipway_resources::lifecycle::Phase;

use super::{KUBEDL, KUBEFLOW, world};
use crate::observe::{ContainerKind, ContainerState, ContainerView};
use crate::plan::Action;
use crate::plan::tests::world::World;

/// A master that runs, and a worker that is on a node and has not started.
fn behind_master() -> World {
    let mut world = world(KUBEFLOW, "PyTorchJob", "Never", json!({}));
    world.settle();
    world.start("j-master-0");
    world.start("j-worker-0");
    world.pod("j-worker-1").node = Some("node".into());
    world
}

#[track_caller]
fn says(mut world: World, reason: &str, words: &str) {
    world.follow_timers(29);
    assert_eq!(world.waiting(), None);
    world.follow_timers(1);
    let waiting = world.waiting().unwrap();
    assert!(waiting.0 == reason && waiting.1.contains(words), "{waiting:?}");
}

#[test]
fn a_worker_behind_a_running_master_says_what_holds_it() {
    says(behind_master(), "SlowStart", "j-worker-1");

    let mut initializing = behind_master();
    let state = ContainerState::Running { since: Some(initializing.now) };
    let init = ContainerView {
        name: "fetch".into(),
        kind: ContainerKind::Init,
        state,
        ..Default::default()
    };
    initializing.pod("j-worker-1").containers.push(init);
    says(initializing, "Initializing", "init container fetch");

    let mut unready = behind_master();
    unready.pod("j-master-0").ready = false;
    says(unready, "PodNotReady", "j-master-0");

    let mut unheard = behind_master();
    (unheard.pod("j-worker-1").node, unheard.pod("j-worker-1").scheduler) =
        (None, Some("volcano".into()));
    says(unheard, "Unschedulable", "volcano");
}

#[test]
fn a_launcher_says_which_worker_is_not_ready() {
    let mut world = world(KUBEFLOW, "MPIJob", "Never", json!({}));
    world.settle();
    world.start("j-worker-0");
    world.start("j-worker-1");
    world.pod("j-worker-1").ready = false;
    says(world, "PodNotReady", "j-worker-1");
}

/// The seconds between the kubelet's rejections, when it makes one of every first worker.
fn pauses(world: &mut World) -> Vec<i64> {
    let mut times = Vec::new();
    while times.len() < 10 {
        world.grant();
        let wake = world.settle();
        if world.pods.contains_key("j-worker-0") {
            times.push(world.now);
            world.reject("j-worker-0");
            world.settle();
            assert_eq!(world.waiting().unwrap().0, "PodRejected");
            assert!(world.waiting().unwrap().1.contains("OutOfcpu"));
        } else if world.claim().request.is_none() {
            world.now = wake.unwrap();
        }
    }
    times.windows(2).map(|pair| pair[1].duration_since(pair[0]).as_secs()).collect()
}

#[test]
fn a_pod_that_is_always_rejected_is_made_at_a_growing_pause() {
    let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({"backoffLimit": 0}));
    assert_eq!(pauses(&mut world), [2, 4, 8, 16, 32, 64, 128, 256, 300]);
    world.follow_timers(300);
    world.start_all();
    assert_eq!(
        (world.phase(), world.waiting(), &world.record().rejection),
        (Phase::Running, None, &None)
    );
}

#[test]
fn a_job_whose_pod_is_always_rejected_pauses_without_its_quota() {
    let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({}));
    world.cover(Some(json!({})));
    assert_eq!(pauses(&mut world), [2, 4, 10, 20, 40, 80, 160, 320, 640]);
    assert_eq!((world.phase(), world.claim().grant), (Phase::Queued, None));
}

#[test]
fn a_tensorboard_that_keeps_dying_is_made_again_at_a_growing_pause() {
    let mut world = world(KUBEDL, "TFJob", "Never", json!({}));
    let config = json!({"logDir": "/logs"}).to_string();
    world
        .edit(|job| job["metadata"]["annotations"]["kubedl.io/tensorboard-config"] = json!(config));
    world.start_all();
    for pause in [2, 4, 8, 16] {
        let board = world.others.extras.iter_mut().find(|(kind, _)| *kind == ExtraKind::POD);
        Arc::make_mut(&mut board.unwrap().1).phase = Some("Failed".into());
        let again = world.settle().unwrap();
        assert_eq!(again.duration_since(world.now).as_secs(), pause);
        assert!(world.record().warnings.iter().any(|it| it.contains("is made again")));
        world.follow_timers(pause);
    }
}

#[test]
fn a_launchers_role_is_made_before_its_binding() {
    let mut world = world(KUBEFLOW, "MPIJob", "Never", json!({}));
    let mut passes = Vec::new();
    for _ in 0..4 {
        let plan = world.plan_from(&world.view, &world.pods);
        passes.push(Vec::from_iter(plan.actions.iter().filter_map(|action| match action {
            Action::CreateExtra(extra) => Some(extra.kind.kind),
            _ => None,
        })));
        world.reconcile();
    }
    let pass_of = |kind| passes.iter().position(|kinds| kinds.contains(&kind)).unwrap();
    assert!(pass_of("Role") < pass_of("RoleBinding"), "{passes:?}");
}
