//! Ray services, each with edits that need a new cluster or only a new Serve config.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use slipway_tests::ray::{Behaviour, config, manifest};

use crate::clock::Clock;
use crate::evidence::Work;
use crate::observer::SharedEvidence;
use crate::system::System;

pub const IMAGE: &str = "/headGroupSpec/template/spec/containers/0/image";

pub fn path(system: &System, plural: &str) -> String {
    format!("/apis/ray.io/v1/namespaces/{}/{plural}", system.ray_namespace)
}

pub struct ServiceSpec {
    name: String,
    /// The time of each edit, and whether it needs a new cluster.
    edits: [(Duration, bool); 3],
}

pub fn generate(random: &mut Rng, count: usize, span: Duration) -> Vec<ServiceSpec> {
    let workload = |number| ServiceSpec {
        name: format!("ray{number}"),
        edits: [(0.2, true), (0.45, random.bool()), (0.7, random.bool())]
            .map(|(from, upgrades)| (span.mul_f64(from + random.f64() * 0.2), upgrades)),
    };
    (0..count).map(workload).collect()
}

impl ServiceSpec {
    pub async fn submit(self, system: &System, evidence_log: &SharedEvidence, clock: &Clock) {
        let mut service = manifest(&self.name, Behaviour::Healthy);
        let (_, path) =
            super::create(system, evidence_log, &path(system, "rayservices"), &service, Work::Ray)
                .await;
        for ((at, upgrades), edit) in self.edits.into_iter().zip(2..) {
            clock.sleep_until(at).await;
            let spec = &mut service["spec"];
            spec["serveConfigV2"] = json!(config(&format!("edit{edit}")));
            if upgrades {
                let image = spec["rayClusterConfig"].pointer_mut(IMAGE).expect("the head has one");
                *image = json!(format!("ray:{edit}"));
            }
            system.api.send("PATCH", &path, &json!({"spec": spec})).await.expect("it is accepted");
        }
    }
}
