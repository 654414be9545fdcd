//! Starts, deadlines, edits, schedules and clean-up.

use std::sync::Arc;

use jiff::SignedDuration;
use serde_json::json;
use slipway_resources::lifecycle::{Outcome, Phase};
use slipway_resources::quantity::Quantity;
use slipway_resources::ranges::MAX_REPLICAS;
use slipway_resources::status::JobStatus;

use super::{KUBEDL, KUBEFLOW, independent, running, world};
use crate::memory::RefusalKind;
use crate::observe::{ContainerState, PodPhase, QuotaView};
use crate::plan::Action;
use crate::plan::tests::world::{World, manifest};

#[test]
fn the_deadline_has_a_timer_and_starts_afresh_on_resuming() {
    let mut world = running("Never", json!({"activeDeadlineSeconds": 100}));
    assert_eq!(world.settle(), Some(world.now + SignedDuration::from_secs(40)));
    world.edit(|job| job["spec"]["runPolicy"]["suspend"] = json!(true));
    world.wait_and_settle(5);
    world.terminate_all();
    world.wait_and_settle(1000);
    assert!(world.pods.is_empty() && world.others.services.is_empty());
    let suspended = ["Running=False JAXJobSuspended", "Suspended=True JAXJobSuspended"];
    assert_eq!(world.conditions()[1..], suspended);

    world.edit(|job| job["spec"]["runPolicy"]["suspend"] = json!(false));
    world.start_all();
    assert_eq!(
        world.conditions()[1..],
        ["Suspended=False JAXJobResumed", "Running=True JAXJobRunning"]
    );
    world.wait_and_settle(99);
    assert_eq!((world.phase(), world.record().retries), (Phase::Running, 0));
    world.wait_and_settle(1);
    assert_eq!(world.record().reason, "DeadlineExceeded");
}

#[test]
fn pods_wait_for_history_up_to_the_bound_and_the_job_until_it_is_there() {
    let mut world =
        running("Never", json!({"cleanPodPolicy": "All", "ttlSecondsAfterFinished": 0}));
    world.stored = false;
    world.exit("j-worker-0", 1);
    world.wait_and_settle(5);
    world.terminate_all();
    world.wait_and_settle(800);
    assert!(world.pods.keys().eq(["j-worker-0"]) && !world.is_deleted);
    world.wait_and_settle(1_000_000);
    assert!(world.pods.is_empty() && !world.is_deleted);
    assert_eq!(world.waiting().unwrap().0, "WaitingForHistory");
    world.stored = true;
    world.settle();
    assert!(world.is_deleted);
}

#[test]
fn an_install_with_no_history_keeps_its_times_to_live() {
    let mut world = running("Never", json!({"ttlSecondsAfterFinished": 0}));
    world.stored = false;
    world.rules.history_wait = jiff::SignedDuration::ZERO;
    world.exit("j-worker-0", 1);
    world.wait_and_settle(5);
    assert!(world.is_deleted);
}

#[test]
fn nothing_is_decided_from_a_pod_that_cannot_be_read() {
    let mut world = running("Never", json!({}));
    world.exit("j-worker-0", 1);
    world.pods.get_mut("j-worker-0").unwrap().meta.unreadable = Some("status: odd".into());
    world.wait_and_settle(60);
    assert_eq!((world.waiting().unwrap().0, world.outcomes()), ("PodUnreadable", vec![]));
}

#[test]
fn a_late_pod_for_a_finished_replica_is_deleted_and_not_counted() {
    let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({}));
    let first = world.plan_from(&world.view, &world.pods).actions;
    world.start_all();
    world.exit("j-worker-0", 0);
    world.settle();
    world.delete_pod("j-worker-0", 30);
    first
        .into_iter()
        .filter(|a| matches!(a, Action::CreatePod { .. }))
        .for_each(|late| world.act(late));
    world.start("j-worker-0");
    world.settle();
    assert!(world.pods["j-worker-0"].meta.deleting);
    assert_eq!(world.outcomes(), [(0, Outcome::Succeeded)]);
}

#[test]
fn an_erased_record_is_rebuilt_without_running_finished_work_again() {
    let mut world = independent("ExitCode", json!({}));
    world.exit("j-worker-0", 0);
    world.exit("j-worker-1", 137);
    world.wait_and_settle(5);
    world.pass_time(5);
    world.start_all();
    world.delete_pod("j-worker-0", 30);
    let made = world.created.len();
    let roles = world.record().roles.clone();

    world.write_status(JobStatus { slipway: None, ..(*world.view.status).clone() });
    world.view.remembered = None;
    world.settle();
    assert_eq!((world.created.len(), &world.record().roles), (made, &roles));
    assert_eq!((world.phase(), world.record().retries), (Phase::Running, 1));
}

#[test]
fn a_running_job_that_kubedl_queued_again_shows_as_running() {
    let mut world = world(KUBEDL, "TFJob", "Never", json!({})).started();
    let left = [("Running", "JobRunning"), ("Created", "JobCreated"), ("Queuing", "JobDequeued")];
    let left = left.map(|(name, reason)| json!({"type": name, "status": "True", "reason": reason}));
    world.write_status(serde_json::from_value(json!({"conditions": left})).unwrap());
    world.view.remembered = None;
    world.settle();
    assert_eq!(
        world.conditions(),
        ["Created=True JobCreated", "Queuing=True JobDequeued", "Running=True JobRunning"]
    );
}

#[test]
fn a_bad_edit_holds_a_running_job_and_kills_nothing() {
    let mut world = running("Never", json!({}));
    world.edit(|job| job["spec"]["runPolicy"]["cleanPodPolicy"] = json!("Al"));
    world.exit("j-worker-0", 0);
    world.settle();
    assert_eq!((world.phase(), &*world.record().reason), (Phase::Running, "InvalidSpec"));
    world.edit(|job| job["spec"]["runPolicy"]["cleanPodPolicy"] = json!("All"));
    world.settle();
    assert_eq!((world.outcomes(), world.created.len()), (vec![(0, Outcome::Succeeded)], 3));
}

#[test]
fn a_job_that_another_controller_manages_is_left_alone() {
    let mut world =
        world(KUBEFLOW, "JAXJob", "Never", json!({"managedBy": "kueue.x-k8s.io/multikueue"}));
    world.settle();
    assert!(*world.view.status == JobStatus::default() && world.pods.is_empty());
}

#[test]
fn under_a_quota_no_pod_is_scheduled_until_all_exist_and_then_in_order() {
    let mut world = world(KUBEDL, "PyTorchJob", "Never", json!({}));
    let quota = |pods| {
        let hard = [("pods".to_owned(), Quantity::from_units(pods))].into();
        vec![Arc::new(QuotaView { hard, ..QuotaView::default() })]
    };
    world.others.quotas = quota(2);
    world.settle();
    assert!(world.pods.is_empty() && world.view.status.start_time.is_none());
    assert_eq!(world.conditions().last().unwrap(), "Queuing=True JobEnqueued");

    world.others.quotas = quota(3);
    world.settle();
    let gated: Vec<bool> = world.pods.values().map(|pod| pod.gated).collect();
    assert_eq!(gated, [false, true, true]);
    world.start_all();
    assert_eq!(world.conditions()[1..], ["Queuing=True JobDequeued", "Running=True JobRunning"]);
}

#[test]
fn a_refused_pod_rolls_back_a_launch_but_not_a_launched_job() {
    let mut starting = world(KUBEFLOW, "JAXJob", "Never", json!({}));
    starting.settle();
    starting.pods.remove("j-worker-2");
    starting.write_status(JobStatus {
        slipway: starting.view.status.slipway.clone().map(|mut record| {
            record.launched = false;
            record
        }),
        ..(*starting.view.status).clone()
    });
    starting.refuse_pod("j-worker-2", RefusalKind::Forbidden);
    starting.pod("j-worker-0").node = Some("node".into());
    starting.settle();
    assert_eq!((starting.record().draining, &*starting.record().reason), (true, "CreateRefused"));
    starting.pod("j-worker-0").node = None;
    starting.delete_pod("j-worker-0", 0);
    starting.settle();
    assert!(starting.pods.is_empty() && starting.attempts.is_empty());
    assert_eq!(starting.record().reason, "CreateRefused");
    starting.wait_and_settle(20);
    assert_eq!(starting.pods.len(), 3);

    let mut launched = running("Never", json!({}));
    launched.delete_pod("j-worker-2", 0);
    launched.settle();
    launched.pass_time(10);
    launched.refuse_pod("j-worker-2", RefusalKind::Invalid);
    launched.settle();
    assert_eq!((launched.pods.len(), &*launched.record().reason), (2, "CreateRefused"));
}

#[test]
fn a_schedule_starts_each_run_once_and_keeps_only_the_latest() {
    let cron = json!({"schedule": "*/5 * * * *", "concurrencyPolicy": "Forbid", "historyLimit": 1});
    let policy = json!({"cronPolicy": cron, "ttlSecondsAfterFinished": 0});
    let mut world = world(KUBEDL, "ElasticDLJob", "Never", policy);
    let start = world.now.as_second();
    let runs = |world: &World| -> Vec<i64> {
        let names = world.others.runs.iter().map(|(run, _)| &run.meta.name[2..]);
        names.map(|time| (time.parse::<i64>().unwrap() - start) / 60).collect()
    };
    let finish_runs = |world: &mut World| {
        let done = world.view.status.clone();
        world.others.runs.iter_mut().for_each(|(run, _)| Arc::make_mut(run).status = done.clone());
    };
    world.start_all();
    world.wait_and_settle(300);
    assert!(runs(&world).is_empty(), "the job's own run has not finished");
    world.exit("elasticdl-j-master", 0);
    world.wait_and_settle(300);
    world.wait_and_settle(300);
    assert_eq!(runs(&world), [10]);
    finish_runs(&mut world);
    world.wait_and_settle(900);
    assert_eq!(runs(&world), [10, 30], "of the times missed, only the latest runs");
    finish_runs(&mut world);
    world.settle();
    assert_eq!((runs(&world), world.is_deleted), (vec![30], false));
}

#[test]
fn status_stays_small_for_the_largest_job_at_its_worst() {
    let mut world = independent("OnFailure", json!({}));
    for _ in 0..150 {
        world.exit("j-worker-0", 1);
        if let ContainerState::Ended(exit) = &mut world.pod("j-worker-0").containers[0].state {
            exit.message = "\"".repeat(1024);
        }
        world.start_all();
    }
    assert_eq!(world.pods["j-worker-0"].phase, PodPhase::Running);
    let mut status = (*world.view.status).clone();
    let record = status.slipway.as_mut().unwrap();
    assert_eq!(record.attempts[0].number, 1, "the first failure is kept");
    let workers = record.roles.get_mut("Worker").unwrap();
    for index in 0..MAX_REPLICAS {
        [&mut workers.succeeded, &mut workers.failed, &mut workers.stopping][index as usize % 3]
            .insert(index);
        workers.past_attempts.set(index, 1000 + index % 9000);
        workers.counted_restarts.set(index, 1000 + index % 9000);
    }
    assert!(json!(status).to_string().len() < 256 * 1024);
}

#[test]
fn a_deletion_that_was_cut_off_halfway_is_finished() {
    let kind = &slipway_resources::kinds::JOB_KINDS[0];
    let mut world = World::new(kind, manifest(kind, "Never"));
    world.settle();
    let name = world.pods.keys().next().unwrap().clone();
    let deadline = world.now;
    let pod = world.pod(&name);
    let grace = jiff::SignedDuration::ZERO;
    pod.deletion = Some(crate::observe::Deletion {
        deadline,
        grace,
        requested_at: None,
        known_to_kubelet: None,
    });
    pod.has_finalizer = false;
    pod.meta.deleting = true;
    let uid = pod.meta.uid.clone();
    world.pass_time(11);
    world.settle();
    assert!(world.pods.values().all(|pod| pod.meta.uid != uid));
}
