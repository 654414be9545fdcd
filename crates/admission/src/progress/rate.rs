//! A limit on each job's reports, since every one is a write to etcd and a message to history.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slipway_reconcile::Key;

use super::refusal::Refusal;

pub const INTERVAL: Duration = Duration::from_secs(1);
/// Enough for the eight ranks of one machine to report at the same step.
pub const BURST: u32 = 10;

/// A token bucket for each job, kept as the time at which it will be full again.
#[derive(Default)]
pub struct RateLimiter(Mutex<HashMap<Key, Instant>>);

impl RateLimiter {
    /// Fails if [`Self::take`] would.
    pub fn check(&self, job: &Key, now: Instant) -> Result<(), Refusal> {
        after_one_more(self.0.lock().get(job), now).map(drop)
    }

    pub fn take(&self, job: &Key, now: Instant) -> Result<(), Refusal> {
        let mut buckets = self.0.lock();
        let full_at = after_one_more(buckets.get(job), now)?;
        // A full bucket is the same as none, so they are dropped before the table would grow.
        if buckets.len() == buckets.capacity() {
            buckets.retain(|_, full_at| *full_at > now);
        }
        buckets.insert(job.clone(), full_at);
        Ok(())
    }
}

fn after_one_more(full_at: Option<&Instant>, now: Instant) -> Result<Instant, Refusal> {
    let full_at = full_at.map_or(now, |full_at| now.max(*full_at)) + INTERVAL;
    if full_at > now + INTERVAL * BURST { Err(Refusal::TooOften) } else { Ok(full_at) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_a_burst_and_then_one_report_each_interval_whatever_others_do() {
        let (limiter, start) = (RateLimiter::default(), Instant::now());
        let [busy, other] = ["busy", "other"].map(|name| Key::new("team", name));
        let taken = |job, now| (0..100).filter(|_| limiter.take(job, now).is_ok()).count();
        assert!((0..100).all(|_| limiter.check(&busy, start).is_ok()));
        assert_eq!(taken(&busy, start), 10);
        assert_eq!(limiter.check(&busy, start), Err(Refusal::TooOften));
        assert_eq!(taken(&other, start), 10);
        assert_eq!(taken(&busy, start + INTERVAL * 3), 3);
        assert_eq!(taken(&busy, start + INTERVAL * 1000), 10);
    }

    #[test]
    fn jobs_that_no_longer_report_are_forgotten() {
        let (limiter, start) = (RateLimiter::default(), Instant::now());
        for job in 0..10_000 {
            limiter.take(&Key::new("team", &job.to_string()), start + INTERVAL * job).unwrap();
        }
        assert!(limiter.0.lock().len() < 10);
    }
}
