//! Jobs whose pods all restart together, and finished replicas in other jobs.

use serde_json::json;
use slipway_resources::kinds::annotation;
use slipway_resources::lifecycle::{Outcome, Phase};
use slipway_resources::status::JobStatus;

use super::{KUBEFLOW, independent, running, world};
use crate::plan::Action;
use crate::plan::tests::world::World;

impl World {
    fn restart_fully(&mut self) {
        self.settle();
        self.terminate_all();
        self.follow_timers(10);
        self.start_all();
    }
}

#[test]
fn a_deleted_rank_stops_its_peers_at_once_and_uses_no_retry() {
    let mut world = running("Never", json!({"backoffLimit": 0}));
    world.delete_pod("j-worker-1", 30);
    world.settle();
    assert!(world.pods.values().all(|pod| pod.meta.deleting));
    world.restart_fully();
    assert_eq!((world.phase(), world.record().retries), (Phase::Running, 0));
    assert_eq!(world.attempt_numbers(), [2, 2, 2]);
    assert_eq!(
        world.outcomes(),
        [(0, Outcome::Stopped), (1, Outcome::Disrupted), (2, Outcome::Stopped)]
    );
}

#[test]
fn a_crash_stops_its_peers_at_once_and_costs_one_retry() {
    let mut world = running("OnFailure", json!({"backoffLimit": 1}));
    world.exit("j-worker-1", 1);
    world.exit("j-worker-2", 1);
    world.settle();
    assert!(world.pods["j-worker-0"].meta.deleting);
    assert!(!world.pods["j-worker-1"].meta.deleting, "its log has yet to be read");
    world.restart_fully();
    assert_eq!((world.phase(), world.record().retries), (Phase::Running, 1));
    assert_eq!(world.attempt_numbers(), [2, 2, 2]);
    assert_eq!(
        world.outcomes(),
        [(1, Outcome::Failed), (2, Outcome::Failed), (0, Outcome::Stopped)]
    );
}

#[test]
fn never_is_retried_only_if_whole_restarts_are_asked_for_by_name() {
    for (scope, phase) in [(None, Phase::Failed), (Some("job"), Phase::Restarting)] {
        let mut world = running("Never", json!({"backoffLimit": 3}));
        if let Some(scope) = scope {
            world.edit(|job| {
                job["metadata"]["annotations"][annotation::RESTART_SCOPE] = json!(scope)
            });
        }
        world.exit("j-worker-1", 1);
        world.follow_timers(5);
        assert_eq!(world.phase(), phase);
    }
}

#[test]
fn a_rank_that_had_exited_0_runs_again_with_the_rest() {
    let interruptions: [fn(&mut World); 3] = [
        |world| {
            world.evict("j-worker-1");
            world.restart_fully();
        },
        |world| {
            world.edit(|job| job["spec"]["runPolicy"]["suspend"] = json!(true));
            world.settle();
            world.terminate_all();
            world.settle();
            world.edit(|job| job["spec"]["runPolicy"]["suspend"] = json!(false));
            world.admit();
        },
        |world| {
            world.revoke();
            world.settle();
            world.terminate_all();
            world.admit();
        },
    ];
    for interrupt in interruptions {
        let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({}));
        world.set_queue(Some(json!({})));
        world.admit();
        world.exit("j-worker-0", 0);
        world.settle();
        interrupt(&mut world);
        assert_eq!((world.phase(), world.attempt_numbers()), (Phase::Running, vec![2, 2, 2]));
    }
}

#[test]
fn an_evaluator_comes_back_alone() {
    let mut world = world(KUBEFLOW, "TFJob", "Never", json!({}));
    world.edit(|job| {
        let roles = job["spec"]["tfReplicaSpecs"].as_object_mut().unwrap();
        let evaluator = roles.remove("PS").unwrap();
        roles.insert("Evaluator".into(), evaluator);
    });
    world.start_all();
    world.evict("j-evaluator-0");
    world.restart_fully();
    assert_eq!(world.attempt_numbers(), [2, 1, 1]);
}

#[test]
fn a_late_pod_that_runs_to_its_end_has_done_its_replicas_work() {
    let first = world(KUBEFLOW, "JAXJob", "Never", json!({})).with_replica_scope();
    let creates = first.plan_from(&first.view, &first.pods).actions;
    let mut world = independent("Never", json!({}));
    world.delete_pod("j-worker-0", 30);
    world.terminate("j-worker-0", 143);
    world.settle();
    for late in creates.into_iter().filter(|it| matches!(it, Action::CreatePod { .. })) {
        world.act(late);
    }
    world.start("j-worker-0");
    world.exit("j-worker-0", 0);
    let made = world.created.len();
    world.follow_timers(60);
    assert_eq!(world.outcomes(), [(0, Outcome::Disrupted), (0, Outcome::Succeeded)]);
    assert_eq!(world.created.len(), made);
}

#[test]
fn a_pod_whose_labels_were_changed_gets_them_back_and_runs_on() {
    let mut world = running("Never", json!({}));
    let pod = world.pod("j-worker-2");
    pod.role = String::new();
    pod.index = 0;
    pod.has_job_label = false;
    world.settle();
    let pod = &world.pods["j-worker-2"];
    assert_eq!(
        (&*pod.role, pod.index, pod.has_job_label, pod.meta.deleting),
        ("worker", 2, true, false)
    );
}

#[test]
fn a_worker_that_crashes_as_its_master_finishes_does_not_undo_the_job() {
    for (seconds_later, phase) in [(0, Phase::Succeeded), (1, Phase::Restarting)] {
        let mut world = world(KUBEFLOW, "PyTorchJob", "OnFailure", json!({})).started();
        world.exit("j-worker-0", 1);
        world.pass_time(-1);
        world.settle();
        world.pass_time(seconds_later);
        world.exit("j-master-0", 0);
        world.follow_timers(5);
        assert_eq!(world.phase(), phase);
    }
}

#[test]
fn taking_over_a_job_whose_rank_once_restarted_stops_no_pod() {
    let mut world = running("OnFailure", json!({}));
    let pod = world.pod("j-worker-1");
    pod.restarts_on_failure = true;
    pod.containers[0].restarts = 2;
    world.write_status(JobStatus { slipway: None, ..(*world.view.status).clone() });
    world.view.remembered = None;
    world.follow_timers(60);
    assert!(world.pods.values().all(|pod| !pod.meta.deleting));
    assert_eq!((world.phase(), world.record().retries), (Phase::Running, 2));
}
