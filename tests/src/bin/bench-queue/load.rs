//! The load: 30 queues in 5 pools, each with 500 jobs of three sizes.

use jiff::SignedDuration;
use serde_json::{Value, json};

pub const POOLS: usize = 5;
pub const QUEUES_PER_POOL: usize = 6;
pub const QUEUES: usize = POOLS * QUEUES_PER_POOL;
/// Each queue's quota, in CPUs.
pub const QUOTA: i64 = 20;

struct Class {
    count: i32,
    every_ms: i64,
    runs_ms: i64,
    cpus: i64,
    priority: i32,
}

const CLASSES: [Class; 3] = [
    Class { count: 350, every_ms: 100, runs_ms: 200, cpus: 1, priority: 50 },
    Class { count: 100, every_ms: 500, runs_ms: 500, cpus: 5, priority: 100 },
    Class { count: 50, every_ms: 1200, runs_ms: 1000, cpus: 20, priority: 200 },
];

#[derive(Clone, Copy)]
pub struct Spec {
    pub queue: usize,
    pub arrives: SignedDuration,
    pub runs: SignedDuration,
    pub cpus: i64,
    pub priority: i32,
}

pub struct Load {
    /// In the order of their arrival.
    pub jobs: Vec<Spec>,
}

impl Load {
    /// One part in `divisor` of it. Run times vary by 20 percent either way.
    pub fn baseline(divisor: i32) -> Self {
        let mut random = fastrand::Rng::with_seed(divisor as u64);
        let mut jobs = Vec::new();
        for queue in 0..QUEUES {
            for Class { count, every_ms, runs_ms, cpus, priority } in CLASSES {
                jobs.extend((0..count / divisor).map(|nth| Spec {
                    queue,
                    arrives: SignedDuration::from_millis(every_ms) * nth,
                    runs: SignedDuration::from_millis(runs_ms).mul_f64(0.8 + 0.4 * random.f64()),
                    cpus,
                    priority,
                }));
            }
        }
        jobs.sort_by_key(|job| job.arrives);
        Self { jobs }
    }

    /// The same jobs, all arriving at once and running `factor` times as long.
    pub fn at_once(&self, factor: i32) -> Self {
        let change =
            |job: &Spec| Spec { arrives: SignedDuration::ZERO, runs: job.runs * factor, ..*job };
        Self { jobs: self.jobs.iter().map(change).collect() }
    }
}

pub fn queue_name(set: &str, queue: usize) -> String {
    format!("{set}-{queue:02}")
}

pub fn queues(set: &str, quota: i64) -> impl Iterator<Item = Value> {
    (0..QUEUES).map(move |queue| {
        json!({
            "apiVersion": "slipway.dev/v1alpha1",
            "kind": "Queue",
            "metadata": {"name": queue_name(set, queue)},
            "spec": {
                "namespaces": [queue_name(set, queue)],
                "pool": format!("{set}-{}", queue / QUEUES_PER_POOL),
                "quota": {"cpu": quota},
                "borrowingLimit": {"cpu": 5 * quota},
                "preemption": {"withinQueue": true},
            },
        })
    })
}
