//! The progress and metrics that a job's program reports.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One report of a job's progress.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// By the program's clock.
    pub time: Timestamp,
    pub percent: Option<u32>,
    pub remaining_seconds: Option<u32>,
    /// As reported, so a value may not be a number.
    pub metrics: BTreeMap<String, String>,
}

/// History keeps this many points of a job's progress.
pub const MAX_POINTS: usize = 500;

/// Takes times out of a sorted series until `most` are left, and returns them. Each is the one whose
/// neighbours are closest, so the rest stay evenly spread. The first and the last always stay.
pub fn thin(times: &mut Vec<i64>, most: usize) -> Vec<i64> {
    let mut dropped = Vec::new();
    while times.len() > most
        && let Some(at) = (2..times.len()).min_by_key(|&at| times[at].abs_diff(times[at - 2]))
    {
        dropped.push(times.remove(at - 1));
    }
    dropped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_stays_spread_over_its_whole_run() {
        for seed in 0..8 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut times, mut now) = (vec![0], 0);
            for _ in 0..3000 {
                now += random.i64(1..20);
                times.push(now);
                thin(&mut times, 50);
            }
            assert_eq!((times.len(), times[0], times[49]), (50, 0, now), "seed {seed}");
            let widest = times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
            assert!(widest < now / 50 * 3, "seed {seed}: {widest} of {now}");
        }
    }
}
