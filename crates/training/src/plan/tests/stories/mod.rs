//! Single decisions, each told as a short story.

mod failures;
mod life_cycle;

use serde_json::Value;
use slipway_resources::kinds::JobKind;
use slipway_resources::lifecycle::Outcome;

use super::world::{World, manifest, run_policy};
use crate::memory::{Cause, ObjectId, Refusal};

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

/// Three running workers, all of which must succeed.
fn running(restart: &str, policy: Value) -> World {
    let mut world = world(KUBEFLOW, "JAXJob", restart, policy);
    world.start_all();
    world.pass_time(60);
    world
}

impl World {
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

    fn refuse_pod(&mut self, name: &str, cause: Cause) {
        let refusal = Refusal { cause, message: "no".into(), at: self.now, jitter: 1.0 };
        self.memory.refusals.insert(ObjectId::pod(name.into()), refusal);
    }
}
