//! Another tenant, whose objects are as extreme as Kubernetes allows. No pod of theirs is run.

use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use slipway_tests::eventually;
use slipway_tests::extreme::{Extremes, Tenant, name};

use crate::evidence;
use crate::pace::Pace;
use crate::rig::Rig;
use crate::witness::Record;

const NAME: &str = "stranger";

/// The path of a list or a watch without their objects, which may be more than a JSON reader takes.
pub fn left_out_of(path: &str) -> String {
    let others = Tenant::named(NAME).namespaces().map(|it| format!("metadata.namespace!%3D{it}"));
    format!("{path}?fieldSelector={}", others.join(","))
}

pub struct Stranger {
    extremes: Extremes,
    /// The kinds to plant, each with its time.
    turns: Vec<(Duration, usize)>,
}

impl Stranger {
    /// Stores the known hard cases. So many seeded ones will follow in the course of `span`.
    pub async fn arrive(rig: &Rig, random: &mut Rng, count: usize, span: Duration) -> Self {
        let extremes = Extremes::new(&rig.api, random.u64(..), NAME).await;
        let mut extremes = extremes.expect("the tenant can be made");
        extremes.plant_known().await.expect("the known cases can be stored");
        // Each list and status write of it takes seconds on a busy machine. The next largest stays.
        let heaviest = extremes.known("JAXJob", name::HEAVY_LABELS).specimen.path();
        rig.api.send("DELETE", &heaviest, &Value::Null).await.expect("it can be deleted");
        let turn = |_| (span.mul_f64(random.f64() * 0.7), random.usize(..extremes.kinds()));
        let mut turns = Vec::from_iter((0..count).map(turn));
        turns.sort();
        Self { extremes, turns }
    }

    pub async fn plant(self, record: &Record, pace: &Pace) {
        let Self { mut extremes, turns } = self;
        for (at, kind) in turns {
            pace.reach(at).await;
            eventually("an extreme object to be stored", async || extremes.plant([kind]).await)
                .await;
        }
        let stranger = evidence::Stranger {
            objects: extremes.stored.iter().map(|it| it.specimen.to_string()).collect(),
            canary: extremes.tenant.canary.clone(),
            bulky_job: extremes.known("JAXJob", name::MANY_LABELS).uid.clone(),
        };
        record.edit(|all| all.stranger = stranger);
    }
}
