//! Image builds. Most are edited, during their first run or after it.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use slipway_tests::bento::request;

use super::UNQUEUED;
use crate::clock::Clock;
use crate::evidence::Work;
use crate::observer::SharedEvidence;
use crate::system::System;

/// This build succeeds and no fault deletes it, so the checker's self-test can always use it.
pub const FIRST: &str = "build0";

pub fn path(plural: &str) -> String {
    format!("/apis/resources.yatai.ai/v1alpha1/namespaces/{UNQUEUED}/{plural}")
}

pub struct BuildSpec {
    at: Duration,
    name: String,
    fails: bool,
    /// The delay before each edit.
    edits: Vec<Duration>,
}

pub fn generate(random: &mut Rng, count: usize, span: Duration) -> Vec<BuildSpec> {
    let workload = |number| BuildSpec {
        at: span.mul_f64(random.f64() * 0.7),
        name: format!("build{number}"),
        fails: number % 3 == 1,
        edits: (0..random.u8(..3)).map(|_| span.mul_f64(random.f64() * 0.15)).collect(),
    };
    (0..count).map(workload).collect()
}

impl BuildSpec {
    pub async fn submit(self, system: &System, evidence_log: &SharedEvidence, clock: &Clock) {
        let Self { mut at, name, fails, edits } = self;
        clock.sleep_until(at).await;
        let spec = |edit| {
            let url = format!("{}/bentos/{name}/{edit}", system.servers.url);
            json!({"bentoTag": format!("iris:{name}"), "downloadUrl": url})
        };
        let mut manifest = request(&name, spec(1));
        manifest["metadata"]["annotations"] =
            json!({"slipway.dev/fast-path": (!fails).to_string()});
        let collection = path("bentorequests");
        let (_, path) =
            super::create(system, evidence_log, &collection, &manifest, Work::Build { fails })
                .await;
        for (delay, edit) in edits.into_iter().zip(2..) {
            at += delay;
            clock.sleep_until(at).await;
            // A fault may have deleted it.
            let _ = system.api.send("PATCH", &path, &json!({"spec": spec(edit)})).await;
        }
    }
}
