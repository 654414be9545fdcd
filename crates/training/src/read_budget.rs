//! Limits the rate of log reads that no post-mortem depends on, over all jobs.

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

const INTERVAL: SignedDuration = SignedDuration::from_millis(200);
const BURST: i32 = 100;

#[derive(Default)]
pub struct ReadBudget {
    /// When all the reads so far will have been paid for.
    paid_at: Mutex<Timestamp>,
}

impl ReadBudget {
    /// Whether one more read may be made now.
    pub fn take(&self, now: Timestamp) -> bool {
        let mut paid_at = self.paid_at.lock();
        let next = now.max(*paid_at) + INTERVAL;
        let is_allowed = next <= now + INTERVAL * BURST;
        if is_allowed {
            *paid_at = next;
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_a_hundred_is_followed_by_five_a_second() {
        let budget = ReadBudget::default();
        let allowed_at = |second| {
            (0..1000).filter(|_| budget.take(Timestamp::from_second(second).unwrap())).count()
        };
        assert_eq!([10, 11, 13, 900].map(allowed_at), [100, 5, 10, 100]);
    }
}
