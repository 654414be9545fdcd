//! Long waits for which Kubernetes reports no error.

use std::sync::Arc;

use serde_json::json;
use slipway_frameworks::ExtraKind;
use slipway_resources::lifecycle::Phase;

use super::{KUBEDL, KUBEFLOW, world};
use crate::observe::{ContainerKind, ContainerState, ContainerView};
use crate::plan::Action;
use crate::plan::tests::world::World;

/// A master that runs, and a worker that is on a node and has not started.
fn worker_pending() -> World {
    let mut world = world(KUBEFLOW, "PyTorchJob", "Never", json!({}));
    world.settle();
    world.start("j-master-0");
    world.start("j-worker-0");
    world.pod("j-worker-1").node = Some("node".into());
    world
}

#[track_caller]
fn assert_waits_after_30s(mut world: World, reason: &str, words: &str) {
    world.follow_timers(29);
    assert_eq!(world.waiting(), None);
    world.follow_timers(1);
    let waiting = world.waiting().unwrap();
    assert!(waiting.0 == reason && waiting.1.contains(words), "{waiting:?}");
}

#[test]
fn a_worker_behind_a_running_master_says_why_it_is_pending() {
    assert_waits_after_30s(worker_pending(), "SlowStart", "j-worker-1");

    let mut initializing = worker_pending();
    let state = ContainerState::Running { since: Some(initializing.now) };
    let init = ContainerView {
        name: "fetch".into(),
        kind: ContainerKind::Init,
        state,
        ..Default::default()
    };
    initializing.pod("j-worker-1").containers.push(init);
    assert_waits_after_30s(initializing, "Initializing", "init container fetch");

    let mut unready = worker_pending();
    unready.pod("j-master-0").ready = false;
    assert_waits_after_30s(unready, "PodNotReady", "j-master-0");

    let mut unscheduled = worker_pending();
    unscheduled.pod("j-worker-1").node = None;
    unscheduled.pod("j-worker-1").scheduler = Some("volcano".into());
    assert_waits_after_30s(unscheduled, "Unschedulable", "volcano");
}

#[test]
fn a_running_job_with_a_stuck_worker_says_what_to_do_and_traces_it_once() {
    let mut world = worker_pending();
    world.settle();
    world.pod("j-worker-1").node = None;
    for why in [Some("0/3 nodes are available"), None].repeat(10) {
        world.pod("j-worker-1").unschedulable = why.map(Into::into);
        world.follow_timers(11);
    }
    let steps = &world.record().transitions;
    let [_, _, wait] = &steps[..] else { panic!("{steps:#?}") };
    assert_eq!((wait.event.as_str(), wait.phase), ("waiting", Phase::Running));
    let told = "Pod j-worker-1 cannot be scheduled: 0/3 nodes are available. Compare its requests";
    assert!(wait.message.starts_with(told), "{wait:?}");
    world.start("j-worker-1");
    world.settle();
    assert_eq!((&*world.record().reason, world.record().blocked_since), ("Running", None));
}

#[test]
fn a_launcher_says_which_worker_is_not_ready() {
    let mut world = world(KUBEFLOW, "MPIJob", "Never", json!({}));
    world.settle();
    world.start("j-worker-0");
    world.start("j-worker-1");
    world.pod("j-worker-1").ready = false;
    assert_waits_after_30s(world, "PodNotReady", "j-worker-1");
}

/// The seconds between the kubelet's rejections, when it rejects every pod of worker 0.
fn delays(world: &mut World) -> Vec<i64> {
    let mut times = Vec::new();
    while times.len() < 10 {
        world.grant();
        let requeue = world.settle();
        if world.pods.contains_key("j-worker-0") {
            times.push(world.now);
            world.reject("j-worker-0");
            world.settle();
            assert_eq!(world.waiting().unwrap().0, "PodRejected");
            assert!(world.waiting().unwrap().1.contains("OutOfcpu"));
        } else if world.claim().request.is_none() {
            world.now = requeue.unwrap();
        }
    }
    times.windows(2).map(|pair| pair[1].duration_since(pair[0]).as_secs()).collect()
}

#[test]
fn a_pod_that_is_always_rejected_is_created_with_a_growing_backoff() {
    let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({"backoffLimit": 0}));
    assert_eq!(delays(&mut world), [2, 4, 8, 16, 32, 64, 128, 256, 300]);
    world.follow_timers(300);
    world.start_all();
    assert_eq!(
        (world.phase(), world.waiting(), &world.record().rejection),
        (Phase::Running, None, &None)
    );
}

#[test]
fn a_job_whose_pod_is_always_rejected_backs_off_without_its_quota() {
    let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({}));
    world.set_queue(Some(json!({})));
    assert_eq!(delays(&mut world), [2, 4, 10, 20, 40, 80, 160, 320, 640]);
    assert_eq!((world.phase(), world.claim().grant), (Phase::Queued, None));
}

#[test]
fn a_tensorboard_that_keeps_dying_is_recreated_with_a_growing_backoff() {
    let mut world = world(KUBEDL, "TFJob", "Never", json!({}));
    let config = json!({"logDir": "/logs"}).to_string();
    world
        .edit(|job| job["metadata"]["annotations"]["kubedl.io/tensorboard-config"] = json!(config));
    world.start_all();
    for delay in [2, 4, 8, 16] {
        let board = world.others.extras.iter_mut().find(|(kind, _)| *kind == ExtraKind::POD);
        Arc::make_mut(&mut board.unwrap().1).phase = Some("Failed".into());
        let again = world.settle().unwrap();
        assert_eq!(again.duration_since(world.now).as_secs(), delay);
        assert!(world.record().warnings.iter().any(|it| it.contains("is made again")));
        world.follow_timers(delay);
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
