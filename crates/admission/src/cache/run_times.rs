//! How long a job will run, going by those like it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::SignedDuration;
use slipway_resources::demand::Resources;
use slipway_store::{LedgerEntry, MeanRunTime};

/// A mean follows about this many of the latest runs.
const MEMORY: u32 = 200;

/// Means by the digest of what the runs have in common.
#[derive(Default)]
pub struct RunTimes(HashMap<u64, Mean>);

#[derive(Default)]
struct Mean {
    runs: u32,
    seconds: f64,
}

impl RunTimes {
    pub fn new(past: &[MeanRunTime]) -> Self {
        let mut times = Self::default();
        for MeanRunTime { queue, namespace, resources, runs, mean_seconds } in past {
            times.add(kinships(queue, namespace, resources), *runs, *mean_seconds);
        }
        times
    }

    pub fn learn(&mut self, entry: &LedgerEntry) {
        if let (true, Some(queue), Some(end)) = (entry.completed, &entry.queue, entry.ended_at) {
            let seconds = end.duration_since(entry.started_at).as_secs_f64();
            self.add(kinships(queue, &entry.job.namespace, &entry.resources), 1, seconds);
        }
    }

    pub fn expected(
        &self,
        queue: &str,
        namespace: &str,
        demand: &Resources,
    ) -> Option<SignedDuration> {
        let mean = kinships(queue, namespace, demand).iter().find_map(|it| self.0.get(it))?;
        SignedDuration::try_from_secs_f64(mean.seconds).ok()
    }

    fn add(&mut self, kinships: [u64; 3], runs: u32, seconds: f64) {
        for kinship in kinships {
            let mean = self.0.entry(kinship).or_default();
            mean.runs = mean.runs.min(MEMORY).saturating_add(runs);
            mean.seconds += (seconds - mean.seconds) * f64::from(runs) / f64::from(mean.runs);
        }
    }
}

/// Closest first: the same size in the same namespace, the same size, the same queue.
fn kinships(queue: &str, namespace: &str, resources: &Resources) -> [u64; 3] {
    let mut hasher = DefaultHasher::new();
    queue.hash(&mut hasher);
    let same_queue = hasher.finish();
    resources.hash(&mut hasher);
    let same_size = hasher.finish();
    namespace.hash(&mut hasher);
    [hasher.finish(), same_size, same_queue]
}
