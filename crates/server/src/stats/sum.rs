//! Adding roll-ups together, and reading percentiles from their histograms.

use slipway_messages::stats::{Percentiles, Tally};
use slipway_store::Rollup;

#[derive(Default)]
pub struct Sum(pub Rollup);

impl Sum {
    pub fn add(&mut self, other: &Rollup) {
        let sum = &mut self.0;
        sum.created += other.created;
        sum.started += other.started;
        sum.succeeded += other.succeeded;
        sum.failed += other.failed;
        sum.deleted += other.deleted;
        for (ours, theirs) in [(&mut sum.waits, &other.waits), (&mut sum.runs, &other.runs)] {
            ours.resize(ours.len().max(theirs.len()), 0);
            ours.iter_mut().zip(theirs).for_each(|(a, b)| *a = a.saturating_add(*b));
        }
    }

    pub fn is_empty(&self) -> bool {
        let Rollup { created, started, succeeded, failed, deleted, .. } = self.0;
        [created, started, succeeded, failed, deleted] == [0; 5]
    }

    pub fn tally(&self) -> Tally {
        let sum = &self.0;
        let count = |count: i64| count.max(0) as u64;
        let ended = sum.succeeded + sum.failed;
        Tally {
            created: count(sum.created),
            started: count(sum.started),
            succeeded: count(sum.succeeded),
            failed: count(sum.failed),
            deleted: count(sum.deleted),
            success_rate: (ended > 0).then(|| sum.succeeded as f64 / ended as f64),
            wait_seconds: percentiles(&sum.waits),
            run_seconds: percentiles(&sum.runs),
        }
    }
}

/// Each is the middle of the bucket that holds its rank, as in SQL's `slipway_percentile`.
fn percentiles(histogram: &[i32]) -> Option<Percentiles> {
    let total: i64 = histogram.iter().copied().map(i64::from).sum();
    let at = |percent: i64| {
        let mut reached = 0;
        let bucket = histogram.iter().position(|&count| {
            reached += i64::from(count);
            reached * 100 >= percent * total
        });
        match bucket {
            None | Some(0) => 0.0,
            Some(bucket) => (((bucket as f64 - 0.5) / 4.0).exp2() * 100.0).round() / 100.0,
        }
    };
    (total > 0).then(|| Percentiles { p50: at(50), p90: at(90), p95: at(95), p99: at(99) })
}
