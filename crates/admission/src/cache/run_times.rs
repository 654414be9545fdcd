//! Estimates a job's run time from the past runs of similar jobs.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::SignedDuration;
use slipway_resources::demand::Resources;
use slipway_store::{LedgerEntry, MeanRunTime};

/// A mean is weighted towards roughly this many of the latest runs.
const WINDOW: u32 = 200;

/// Mean run times, keyed by [`similarity_keys`].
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
            times.add(similarity_keys(queue, namespace, resources), *runs, *mean_seconds);
        }
        times
    }

    pub fn learn(&mut self, entry: &LedgerEntry) {
        if let (true, Some(queue), Some(end)) = (entry.completed, &entry.queue, entry.ended_at) {
            let seconds = end.duration_since(entry.started_at).as_secs_f64();
            self.add(similarity_keys(queue, &entry.job.namespace, &entry.resources), 1, seconds);
        }
    }

    pub fn expected(
        &self,
        queue: &str,
        namespace: &str,
        demand: &Resources,
    ) -> Option<SignedDuration> {
        let keys = similarity_keys(queue, namespace, demand);
        let mean = keys.iter().find_map(|key| self.0.get(key))?;
        SignedDuration::try_from_secs_f64(mean.seconds).ok()
    }

    fn add(&mut self, similarity_keys: [u64; 3], runs: u32, seconds: f64) {
        for key in similarity_keys {
            let mean = self.0.entry(key).or_default();
            mean.runs = mean.runs.min(WINDOW).saturating_add(runs);
            mean.seconds += (seconds - mean.seconds) * f64::from(runs) / f64::from(mean.runs);
        }
    }
}

/// Hashes, most specific first: of queue, request and namespace; of queue and request; of queue.
fn similarity_keys(queue: &str, namespace: &str, resources: &Resources) -> [u64; 3] {
    let mut hasher = DefaultHasher::new();
    queue.hash(&mut hasher);
    let same_queue = hasher.finish();
    resources.hash(&mut hasher);
    let same_size = hasher.finish();
    namespace.hash(&mut hasher);
    [hasher.finish(), same_size, same_queue]
}
