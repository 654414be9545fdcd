//! Scenarios that each test one decision.

mod after;
mod after_end;
mod code;
mod collective;
mod failures;
mod hardware;
mod kubelet_kills;
mod life_cycle;
mod lost_nodes;
mod train_jobs;
mod waits;

use serde_json::Value;
use slipway_resources::kinds::JobKind;
use slipway_resources::lifecycle::Outcome;

use super::world::{World, manifest, run_policy};
use crate::memory::{ObjectId, Refusal, RefusalKind};

const KUBEFLOW: &str = "kubeflow.org/v1";
const KUBEDL: &str = "training.kubedl.io/v1alpha1";

fn world(api_version: &str, kind: &str, restart: &str, policy: Value) -> World {
    let kind = JobKind::find(api_version, kind).unwrap();
    let mut job = manifest(kind, restart);
    for (field, value) in policy.as_object().unwrap() {
        run_policy(kind, &mut job)[field] = value.clone();
    }
    World::new(kind, job)
}

/// Three running ranks, all of which must succeed.
fn running(restart: &str, policy: Value) -> World {
    world(KUBEFLOW, "JAXJob", restart, policy).started()
}

/// Three running workers, each of which restarts alone.
fn independent(restart: &str, policy: Value) -> World {
    world(KUBEFLOW, "JAXJob", restart, policy).with_replica_scope().started()
}

impl World {
    fn started(mut self) -> Self {
        self.start_all();
        self.pass_time(60);
        self
    }

    /// The reason and message of the condition `Waiting`.
    fn waiting(&self) -> Option<(&str, &str)> {
        let waiting = self.view.status.conditions.iter().find(|it| it.type_ == "Waiting");
        waiting.map(|it| (&*it.reason, &*it.message))
    }

    fn attempt_numbers(&self) -> Vec<u32> {
        self.pods.values().filter_map(|pod| pod.attempt).collect()
    }

    fn wait_and_settle(&mut self, seconds: i64) {
        self.settle();
        self.pass_time(seconds);
        self.settle();
    }

    fn outcomes(&self) -> Vec<(u32, Outcome)> {
        self.attempts.iter().map(|attempt| (attempt.index, attempt.outcome)).collect()
    }

    fn conditions(&self) -> Vec<String> {
        let conditions = self.view.status.conditions.iter();
        conditions.map(|c| format!("{}={} {}", c.type_, c.status, c.reason)).collect()
    }

    fn refuse_pod(&mut self, name: &str, cause: RefusalKind) {
        let refusal = Refusal { cause, message: "no".into(), at: self.now, jitter: 1.0 };
        self.memory.refusals.insert(ObjectId::pod(name.into()), refusal);
    }
}
