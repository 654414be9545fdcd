//! Another tenant, whose objects are as extreme as Kubernetes allows. None of its pods run.

use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use slipway_tests::eventually;
use slipway_tests::extreme::{ExtremeTenant, Tenant, name};

use crate::clock::Clock;
use crate::evidence;
use crate::observer::SharedEvidence;
use crate::system::System;

const NAME: &str = "extreme";

/// Adds a selector that leaves this tenant's objects out of a list or a watch. They may be nested
/// too deeply for a JSON parser.
pub fn excluded_from(path: &str) -> String {
    let others = Tenant::named(NAME).namespaces().map(|it| format!("metadata.namespace!%3D{it}"));
    format!("{path}?fieldSelector={}", others.join(","))
}

pub struct ExtremeLoad {
    extremes: ExtremeTenant,
    /// When to create an object, and of which kind.
    schedule: Vec<(Duration, usize)>,
}

impl ExtremeLoad {
    /// Stores the known hard cases, and schedules `count` generated objects within `span`.
    pub async fn start(system: &System, random: &mut Rng, count: usize, span: Duration) -> Self {
        let extremes = ExtremeTenant::new(&system.api, random.u64(..), NAME).await;
        let mut extremes = extremes.expect("the tenant can be made");
        extremes.create_known().await.expect("the known cases can be stored");
        // Each list and status write of the largest object takes seconds on a busy machine, so it
        // is deleted. The next largest stays.
        let heaviest = extremes.known("JAXJob", name::HEAVY_LABELS).test_object.path();
        system.api.send("DELETE", &heaviest, &Value::Null).await.expect("it can be deleted");
        let entry = |_| (span.mul_f64(random.f64() * 0.7), random.usize(..extremes.kinds()));
        let mut schedule = Vec::from_iter((0..count).map(entry));
        schedule.sort();
        Self { extremes, schedule }
    }

    pub async fn create(self, evidence_log: &SharedEvidence, clock: &Clock) {
        let Self { mut extremes, schedule } = self;
        for (at, kind) in schedule {
            clock.sleep_until(at).await;
            eventually("an extreme object to be stored", async || extremes.create([kind]).await)
                .await;
        }
        let extreme_tenant = evidence::ExtremeObjects {
            objects: extremes.stored.iter().map(|it| it.test_object.to_string()).collect(),
            canary: extremes.tenant.canary.clone(),
            large_job: extremes.known("JAXJob", name::MANY_LABELS).uid.clone(),
        };
        evidence_log.edit(|all| all.extreme_tenant = extreme_tenant);
    }
}
