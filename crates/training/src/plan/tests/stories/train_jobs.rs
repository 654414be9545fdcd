//! TrainJobs, and jobs that the MPI Operator or Kubeflow Trainer started.

use serde_json::{Value, json};
use slipway_frameworks::trainer::{attach_runtime, attached_runtime};
use slipway_reconcile::Meta;
use slipway_resources::lifecycle::Phase;

use super::world;
use crate::observe::Runner;
use crate::plan::tests::world::World;

const DOWNLOAD: &str = "j-model-initializer-0-0";

fn train_job() -> World {
    world("trainer.kubeflow.org/v1alpha1", "TrainJob", "", json!({}))
}

fn training() -> World {
    let mut world = train_job().started();
    world.exit(DOWNLOAD, 0);
    world.started()
}

impl World {
    /// Each job's name, and the counts that are 1.
    fn jobs_status(&self) -> Vec<String> {
        let describe = |job: &slipway_resources::training::trainer::ReplicatedJobStatus| {
            let names = ["ready", "active", "succeeded", "failed", "suspended"];
            let set = names.into_iter().filter(|name| json!(job)[name] == 1);
            format!("{} {}", job.name, Vec::from_iter(set).join(","))
        };
        self.view.status.jobs_status.iter().map(describe).collect()
    }

    fn with_runner(mut self, change: impl FnOnce(&mut Runner)) -> Self {
        let (kind, name) = Runner::of_job(self.kind, "j").unwrap();
        let meta = Meta { name, ..Meta::default() };
        let mut runner =
            Runner { kind, meta, suspended: false, outcome: None, jobs_status: Vec::new() };
        change(&mut runner);
        self.others.runner = Some(Ok(runner));
        self.settle();
        self
    }
}

#[test]
fn the_ranks_start_after_the_download_and_no_condition_shows_until_the_end() {
    let mut world = train_job().started();
    assert_eq!(Vec::from_iter(world.pods.keys()), [DOWNLOAD]);
    assert_eq!(
        world.record().message,
        "node starts once every model-initializer pod has succeeded."
    );
    world.exit(DOWNLOAD, 0);
    let mut world = world.started();
    assert_eq!((world.phase(), world.conditions()), (Phase::Running, Vec::new()));
    assert_eq!(world.jobs_status(), ["model-initializer succeeded", "node ready,active"]);
    ["j-node-0-0", "j-node-0-1"].into_iter().for_each(|pod| world.exit(pod, 0));
    world.settle();
    assert_eq!(world.conditions(), ["Complete=True AllJobsCompleted"]);
    assert_eq!(world.jobs_status(), ["model-initializer succeeded", "node succeeded"]);
}

#[test]
fn neither_a_restart_nor_a_suspension_downloads_again() {
    let mut world = training();
    world.evict("j-node-0-1");
    world.settle();
    world.terminate_all();
    world.follow_timers(60);
    let mut world = world.started();
    world.edit(|job| job["spec"]["suspend"] = true.into());
    world.settle();
    world.terminate_all();
    world.settle();
    assert_eq!(world.conditions(), ["Suspended=True Suspended"]);
    assert_eq!(world.jobs_status(), ["model-initializer succeeded", "node suspended"]);
    world.edit(|job| job["spec"]["suspend"] = false.into());
    let world = world.started();
    assert_eq!(
        (world.phase(), world.record().retries, world.conditions()),
        (Phase::Running, 0, Vec::new())
    );
    assert_eq!(world.attempt_numbers(), [3, 3]);
    assert_eq!(world.created.iter().filter(|(pod, _)| pod == DOWNLOAD).count(), 1);
}

#[test]
fn a_job_waits_for_its_runtime_and_then_keeps_a_copy() {
    let mut world = train_job();
    let mut runtime = json!(null);
    world.edit(|job| runtime = job["status"].take());
    world.others.missing_runtime = Some("There is none.".into());
    world.settle();
    assert_eq!((world.phase(), &*world.record().reason), (Phase::Pending, "RuntimeNotFound"));
    assert_eq!((world.conditions(), world.pods.len()), (Vec::new(), 0));
    world.edit(|job| job["status"] = runtime.clone());
    world.settle();
    let stored = world.view.manifest(world.kind);
    assert_eq!(attached_runtime(&stored), runtime["slipway"]["runtime"].as_str());
    assert_eq!(world.pods.len(), 1);
}

fn both_kinds() -> [World; 2] {
    [train_job(), world("kubeflow.org/v2beta1", "MPIJob", "Never", json!({}))]
}

#[test]
fn an_inherited_job_gets_no_pod_of_ours_and_ends_as_its_runner_does() {
    for phase in [Phase::Succeeded, Phase::Failed] {
        for world in both_kinds() {
            let world = world.with_runner(|_| ());
            assert_eq!((world.phase(), &*world.record().reason), (Phase::Running, "Inherited"));
            let mut world = world.with_runner(|it| it.outcome = Some((phase, "Why.".into())));
            world.others.runner = None;
            world.follow_timers(600);
            assert_eq!((world.phase(), world.created.len()), (phase, 0));
        }
    }
}

#[test]
fn a_runner_that_cannot_be_read_holds_the_job_and_a_suspended_one_gives_way() {
    for mut world in both_kinds() {
        world.others.runner = Some(Err("forbidden".into()));
        world.settle();
        assert!(world.record().runner.is_some() && world.pods.is_empty());
        let world = world.with_runner(|it| it.suspended = true);
        assert!(
            world.others.runner.is_none()
                && world.record().runner.is_none()
                && !world.pods.is_empty()
        );
    }
}

fn as_upstream_left_it(status: Value) -> World {
    let [_, mut world] = both_kinds();
    world.write_status(serde_json::from_value(status).unwrap());
    world
}

#[test]
fn an_inherited_job_that_succeeds_has_no_active_replica() {
    let world = as_upstream_left_it(json!({"replicaStatuses": {"Worker": {"active": 2}}}));
    let world = world.with_runner(|it| it.outcome = Some((Phase::Succeeded, String::new())));
    assert_eq!(json!(world.view.status.replica_statuses), json!({"Worker": {"succeeded": 2}}));
}

#[test]
fn a_job_that_had_ended_keeps_the_times_of_its_run() {
    let at = |second: u32| format!("2029-01-01T00:00:{second}Z");
    let condition = |name, status, second| json!({"type": name, "status": status, "lastTransitionTime": at(second)});
    let conditions = [condition("Running", "False", 10), condition("Succeeded", "True", 28)];
    let mut world = as_upstream_left_it(json!({"conditions": conditions}));
    world.settle();
    let times =
        Vec::from_iter(world.record().transitions[1..].iter().map(|it| it.time.to_string()));
    assert_eq!(
        (world.phase(), times, world.created.len()),
        (Phase::Succeeded, vec![at(10), at(28)], 0)
    );
}

#[test]
fn a_job_whose_runner_has_vanished_runs_again_only_on_request() {
    let unseen =
        as_upstream_left_it(json!({"conditions": [{"type": "Running", "status": "True"}]}));
    let followed = both_kinds().map(|world| world.with_runner(|_| ()));
    for mut world in followed.into_iter().chain([unseen]) {
        world.others.runner = None;
        world.follow_timers(600);
        assert_eq!((&*world.record().reason, world.created.len()), ("OutcomeUnknown", 0));
        for suspend in ["true", "false"] {
            world
                .edit(|job| job["metadata"]["annotations"]["slipway.dev/suspend"] = suspend.into());
            world.settle();
        }
        assert!(!world.pods.is_empty());
    }
}

#[test]
fn an_inherited_job_keeps_its_deadline() {
    let mut world = train_job();
    world.edit(|job| job["spec"]["activeDeadlineSeconds"] = 100.into());
    let mut world = world.with_runner(|_| ());
    world.follow_timers(110);
    assert_eq!((&*world.record().reason, world.created.len()), ("DeadlineExceeded", 0));
    assert!(world.others.runner.is_none());
}

#[test]
fn a_step_that_outlasts_the_training_is_retried_and_resumed_without_training_again() {
    let mut world = train_job();
    world.edit(|job| {
        let mut runtime: Value = serde_json::from_str(attached_runtime(job).unwrap()).unwrap();
        let jobs = runtime["template"]["spec"]["replicatedJobs"].as_array_mut().unwrap();
        let template = json!({"spec": jobs[1]["template"]["spec"]});
        let after = json!([{"name": "node", "status": "Ready"}]);
        jobs.push(json!({"name": "export", "dependsOn": after, "template": template}));
        attach_runtime(job, &runtime.to_string());
    });
    for pods in [&[DOWNLOAD][..], &["j-node-0-0", "j-node-0-1"]] {
        world = world.started();
        pods.iter().for_each(|pod| world.exit(pod, 0));
        world.follow_timers(60);
    }
    let mut world = world.started();
    world.exit("j-export-0-0", 1);
    world.follow_timers(60);
    for suspend in [true, false] {
        world.edit(|job| job["spec"]["suspend"] = suspend.into());
        world.settle();
        world.terminate_all();
        world.follow_timers(60);
    }
    let mut world = world.started();
    world.exit("j-export-0-0", 0);
    world.follow_timers(60);
    assert_eq!((world.phase(), world.record().retries), (Phase::Succeeded, 1));
    assert_eq!(world.created.iter().filter(|(pod, _)| pod.contains("node")).count(), 2);
}
