//! Jobs under a queue, with the test making admission's decisions.

use std::sync::Arc;

use serde_json::{Value, json};
use slipway_messages::internal::{Decision, Verdict};
use slipway_reconcile::claim::ClassView;
use slipway_reconcile::{Coverage, QueueView, View};
use slipway_resources::claim::{Cause, Claim, QueueReason};
use slipway_resources::kinds::{JOB_KINDS, JobKind};
use slipway_resources::lifecycle::Phase;

use super::world::{World, manifest, run_policy};
use crate::observe::{ContainerState, WaitKind};

impl World {
    /// Puts the namespace under the one queue, or under none.
    pub fn set_queue(&mut self, spec: Option<Value>) {
        let queues = Vec::from_iter(spec.map(|mut spec| {
            spec["namespaces"] = json!(["team"]);
            let raw = serde_json::from_value(json!({"metadata": {"name": "q"}, "spec": spec}));
            Arc::new(QueueView::read(raw.unwrap()).unwrap().1)
        }));
        self.others.queueing.coverage = Coverage::new(&queues, "team", &Default::default());
    }

    pub fn claim(&self) -> Claim {
        self.view.record().and_then(|record| record.claim.clone()).unwrap_or_default()
    }

    pub fn decide(&mut self, number: u64, verdict: Verdict) {
        self.others.queueing.decision =
            Some(Decision { object: Default::default(), number, verdict });
    }

    /// Grants the open request, if there is one.
    pub fn grant(&mut self) {
        if let Some(request) = self.claim().request {
            self.decide(
                request.number,
                Verdict::Grant { flavor: None, roles: [].into(), since: self.now },
            );
        }
    }

    /// Revokes the grant, or else the request.
    pub fn revoke(&mut self) {
        if let Some(number) = self.claim().numbers().filter(|it| self.claim().names(*it)).min() {
            self.decide(number, Verdict::Revoke(Cause::new(QueueReason::Preempted, "")));
        }
    }

    pub fn admit(&mut self) {
        self.settle();
        self.grant();
        self.start_all();
    }

    fn events(&self) -> String {
        Vec::from_iter(self.record().transitions.iter().map(|step| step.event.as_str())).join(" ")
    }
}

fn queued(api_version: &str, name: &str, spec: Value) -> World {
    let kind = JobKind::find(api_version, name).unwrap();
    let mut world = World::new(kind, manifest(kind, "Never"));
    world.set_queue(Some(spec));
    world
}

fn jax(spec: Value) -> World {
    queued("kubeflow.org/v1", "JAXJob", spec)
}

#[test]
fn no_kind_has_a_pod_before_its_grant() {
    for kind in &JOB_KINDS {
        let mut world = queued(kind.api_version(), kind.kind(), json!({}));
        world.settle();
        assert_eq!((world.phase(), world.pods.len()), (Phase::Queued, 0), "{kind}");
        world.admit();
        if kind.kind() == "TrainJob" {
            world.exit("j-model-initializer-0-0", 0);
            world.admit();
        }
        assert_eq!(world.events(), "created queued admitted running", "{kind}");
        let granted = world.claim().grant.unwrap().pods.total()["pods"].ceil();
        assert_eq!(granted as usize, world.pods.len(), "{kind}");
    }
}

#[test]
fn a_preempted_job_holds_its_grant_until_its_pods_stop_and_asks_only_for_what_is_left() {
    let mut world = jax(json!({})).with_replica_scope();
    let kind = world.kind;
    world.edit(|job| run_policy(kind, job)["activeDeadlineSeconds"] = json!(100));
    world.admit();
    world.exit("j-worker-0", 0);
    world.revoke();
    world.settle();
    assert!(world.claim().grant.is_some() && world.claim().request.is_none());
    assert!(world.view.status.conditions.iter().all(|it| it.type_ != "Running"));
    world.terminate_all();
    world.pass_time(1000);
    world.settle();
    assert_eq!(world.claim().request.unwrap().pods.0["worker"].count, 2);
    world.admit();
    assert_eq!(world.events(), "created queued admitted running preempted admitted running");
    assert_eq!((world.record().retries, world.created.len()), (0, 5));
}

#[test]
fn an_elastic_job_starts_at_its_minimum_and_stops_growing_once_a_worker_has_succeeded() {
    let mut world = queued("kubeflow.org/v1", "PyTorchJob", json!({}));
    world.edit(|job| {
        job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = json!(4);
        job["spec"]["elasticPolicy"] = json!({"minReplicas": 3, "maxReplicas": 5});
    });
    world.admit();
    let asked = world.claim().request.unwrap().pods.count("worker");
    assert_eq!((world.created.len(), asked), (3, 4));
    for worker in ["j-worker-0", "j-worker-1"] {
        world.exit(worker, 0);
        world.admit();
    }
    assert_eq!((world.created.len(), world.claim().request), (3, None));
}

#[test]
fn a_grant_for_a_smaller_job_is_not_taken() {
    let mut world = jax(json!({}));
    world.settle();
    world.grant();
    world.edit(|job| job["spec"]["jaxReplicaSpecs"]["Worker"]["replicas"] = json!(4));
    world.settle();
    assert!(world.pods.is_empty());
}

#[test]
fn a_pod_that_has_grown_is_not_made_until_the_grant_has() {
    let mut world = jax(json!({})).with_replica_scope();
    world.admit();
    world.edit(|job| {
        let pod = &mut job["spec"]["jaxReplicaSpecs"]["Worker"]["template"]["spec"];
        pod["containers"][0]["resources"] = json!({"limits": {"cpu": 2}});
    });
    world.evict("j-worker-0");
    world.terminate_all();
    world.settle();
    world.pass_time(60);
    world.settle();
    assert_eq!(world.pods.len(), 2);
    world.admit();
    assert_eq!((world.pods.len(), world.claim().grant.unwrap().pods.total()["cpu"].ceil()), (3, 6));
}

#[test]
fn a_launcher_that_waits_for_slow_workers_does_not_cost_the_grant() {
    let mut world = queued("kubeflow.org/v1", "MPIJob", json!({"startTimeoutSeconds": 60}));
    world.settle();
    world.grant();
    world.settle();
    world.pods.values_mut().for_each(|pod| pod.node = Some("node".into()));
    for _ in 0..10 {
        world.now = world.settle().unwrap();
    }
    world.pass_time(1000);
    world.start_all();
    assert_eq!(world.events(), "created queued admitted waiting running");
}

#[test]
fn the_start_timeout_covers_a_container_that_cannot_start_and_not_one_that_is_slow() {
    for (kind, expected) in [
        (WaitKind::Image, Phase::Queued),
        (WaitKind::Error, Phase::Queued),
        (WaitKind::Starting, Phase::Starting),
    ] {
        let mut world = jax(json!({"startTimeoutSeconds": 60}));
        world.settle();
        world.grant();
        world.settle();
        world.pods.values_mut().for_each(|pod| pod.node = Some("node".into()));
        world.pod("j-worker-1").containers[0].state =
            ContainerState::Waiting { kind, reason: String::new(), message: String::new() };
        world.settle();
        world.pass_time(60);
        world.settle();
        assert_eq!(world.phase(), expected, "{kind:?}");
    }
}

#[test]
fn the_grant_shrinks_as_smaller_pods_replace_the_old_ones() {
    let mut world = jax(json!({})).with_replica_scope();
    let ask_for = |world: &mut World, cpu: u32| {
        world.edit(|job| {
            let pod = &mut job["spec"]["jaxReplicaSpecs"]["Worker"]["template"]["spec"];
            pod["containers"][0]["resources"] = json!({"limits": {"cpu": cpu}});
        });
    };
    ask_for(&mut world, 4);
    world.admit();
    ask_for(&mut world, 1);
    for (pod, expected) in [("j-worker-0", 9), ("j-worker-1", 6), ("j-worker-2", 3)] {
        world.evict(pod);
        world.terminate_all();
        world.settle();
        world.pass_time(60);
        world.start_all();
        let claim = world.claim();
        assert_eq!(
            (claim.grant.unwrap().pods.total()["cpu"].ceil(), claim.request),
            (expected, None)
        );
    }
}

#[test]
fn each_start_timeout_doubles_the_backoff() {
    let mut world = jax(json!({"startTimeoutSeconds": 60}));
    for delay in [10, 20, 40] {
        world.settle();
        world.grant();
        world.settle();
        world.pass_time(60);
        let again = world.settle().unwrap();
        assert_eq!((again.duration_since(world.now).as_secs(), world.pods.len()), (delay, 0));
        world.now = again;
    }
}

#[test]
fn a_job_with_a_bad_edit_or_one_that_has_ended_can_still_be_preempted() {
    for has_ended in [false, true] {
        let mut world = jax(json!({}));
        world.admit();
        match has_ended {
            true => world.exit("j-worker-0", 1),
            false => {
                world.edit(|job| job["spec"]["jaxReplicaSpecs"]["Worker"]["replicas"] = json!(-1))
            }
        }
        world.settle();
        assert!(world.pods.values().all(|pod| !pod.meta.deleting));
        world.revoke();
        world.settle();
        assert!(world.pods.values().all(|pod| pod.is_terminal() || pod.meta.deleting));
        world.pods.values_mut().for_each(|pod| pod.phase = crate::observe::PodPhase::Failed);
        world.settle();
        assert_eq!(world.claim().grant, None);
    }
}

#[test]
fn priority_comes_from_the_job_then_its_pods_then_the_cluster() {
    let mut world = queued("training.kubedl.io/v1alpha1", "TFJob", json!({}));
    world.others.queueing.priority_classes = [("usual", 1), ("pods", 2), ("job", 4)]
        .map(|(name, value)| json!({"metadata": {"name": name}, "value": value, "globalDefault": value == 1}))
        .map(|class| Arc::new(ClassView::read(serde_json::from_value(class).unwrap()).unwrap().1))
        .into();
    let edits: [fn(&mut Value); 4] = [
        |_| (),
        |spec| {
            spec["tfReplicaSpecs"]["PS"]["template"]["spec"]["priorityClassName"] = json!("pods")
        },
        |spec| spec["schedulingPolicy"]["priority"] = json!(3),
        |spec| spec["schedulingPolicy"]["priorityClassName"] = json!("job"),
    ];
    for (priority, edit) in (1..).zip(edits) {
        world.edit(|job| edit(&mut job["spec"]));
        world.settle();
        assert_eq!(world.claim().terms.priority, priority);
    }
}
