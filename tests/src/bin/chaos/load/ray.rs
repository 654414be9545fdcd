//! Ray services, each with edits that need a new cluster or only a new Serve config.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use slipway_tests::ray::{Behaviour, config, manifest};

use crate::evidence::Work;
use crate::pace::Pace;
use crate::rig::Rig;
use crate::witness::Record;

pub const IMAGE: &str = "/headGroupSpec/template/spec/containers/0/image";

pub fn path(rig: &Rig, plural: &str) -> String {
    format!("/apis/ray.io/v1/namespaces/{}/{plural}", rig.ray_namespace)
}

pub struct Order {
    name: String,
    /// The time of each edit, and whether it needs a new cluster.
    edits: [(Duration, bool); 3],
}

pub fn orders(random: &mut Rng, count: usize, span: Duration) -> Vec<Order> {
    let order = |number| Order {
        name: format!("ray{number}"),
        edits: [(0.2, true), (0.45, random.bool()), (0.7, random.bool())]
            .map(|(from, upgrades)| (span.mul_f64(from + random.f64() * 0.2), upgrades)),
    };
    (0..count).map(order).collect()
}

impl Order {
    pub async fn submit(self, rig: &Rig, record: &Record, pace: &Pace) {
        let mut service = manifest(&self.name, Behaviour::Healthy);
        let (_, path) =
            super::create(rig, record, &path(rig, "rayservices"), &service, Work::Ray).await;
        for ((at, upgrades), edit) in self.edits.into_iter().zip(2..) {
            pace.reach(at).await;
            let spec = &mut service["spec"];
            spec["serveConfigV2"] = json!(config(&format!("edit{edit}")));
            if upgrades {
                let image = spec["rayClusterConfig"].pointer_mut(IMAGE).expect("the head has one");
                *image = json!(format!("ray:{edit}"));
            }
            rig.api.send("PATCH", &path, &json!({"spec": spec})).await.expect("it is accepted");
        }
    }
}
