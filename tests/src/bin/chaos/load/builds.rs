//! Image builds. Most are edited, during their first run or after it.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use slipway_tests::bento::request;

use super::UNQUEUED;
use crate::evidence::Work;
use crate::pace::Pace;
use crate::rig::Rig;
use crate::witness::Record;

/// It succeeds, and no fault deletes it, so every run has a build to forge with.
pub const FIRST: &str = "build0";

pub fn path(plural: &str) -> String {
    format!("/apis/resources.yatai.ai/v1alpha1/namespaces/{UNQUEUED}/{plural}")
}

pub struct Order {
    at: Duration,
    name: String,
    fails: bool,
    /// The pause before each edit.
    edits: Vec<Duration>,
}

pub fn orders(random: &mut Rng, count: usize, span: Duration) -> Vec<Order> {
    let order = |number| Order {
        at: span.mul_f64(random.f64() * 0.7),
        name: format!("build{number}"),
        fails: number % 3 == 1,
        edits: (0..random.u8(..3)).map(|_| span.mul_f64(random.f64() * 0.15)).collect(),
    };
    (0..count).map(order).collect()
}

impl Order {
    pub async fn submit(self, rig: &Rig, record: &Record, pace: &Pace) {
        let Self { mut at, name, fails, edits } = self;
        pace.reach(at).await;
        let spec = |edit| {
            let url = format!("{}/bentos/{name}/{edit}", rig.sites.url);
            json!({"bentoTag": format!("iris:{name}"), "downloadUrl": url})
        };
        let mut manifest = request(&name, spec(1));
        manifest["metadata"]["annotations"] =
            json!({"slipway.dev/fast-path": (!fails).to_string()});
        let collection = path("bentorequests");
        let (_, path) =
            super::create(rig, record, &collection, &manifest, Work::Build { fails }).await;
        for (pause, edit) in edits.into_iter().zip(2..) {
            at += pause;
            pace.reach(at).await;
            // A fault may have deleted it.
            let _ = rig.api.send("PATCH", &path, &json!({"spec": spec(edit)})).await;
        }
    }
}
