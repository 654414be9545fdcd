//! Time arithmetic that cannot overflow.

use std::ops::{Add, Sub};

use jiff::{SignedDuration, Timestamp};

/// Exponential back-off, for `Duration` or `SignedDuration`: `first` after one failure (or none),
/// doubled for each further failure, and never more than `cap`.
pub fn backoff<D>(first: D, cap: D, failures: u32) -> D
where
    D: Copy + Ord + Add<Output = D> + Sub<Output = D>,
{
    // 100 doublings take one nanosecond past the largest duration of either type.
    (1..failures.min(100)).fold(first.min(cap), |delay, _| delay + delay.min(cap - delay))
}

/// Stops at the first or last instant, where `+` and `-` would panic. Timestamps read from objects
/// and messages can be that extreme.
pub trait Saturating {
    #[must_use]
    fn plus(self, duration: SignedDuration) -> Self;

    #[must_use]
    fn minus(self, duration: SignedDuration) -> Self;
}

impl Saturating for Timestamp {
    fn plus(self, duration: SignedDuration) -> Self {
        self.saturating_add(duration).expect("only a span of calendar units can fail")
    }

    fn minus(self, duration: SignedDuration) -> Self {
        self.saturating_sub(duration).expect("only a span of calendar units can fail")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn backoff_doubles_up_to_the_cap() {
        let secs = SignedDuration::from_secs;
        let delays = [0, 1, 2, 3, 4, u32::MAX].map(|failures| backoff(secs(2), secs(9), failures));
        assert_eq!(delays, [2, 2, 4, 8, 9, 9].map(secs));
        assert_eq!(backoff(secs(2), secs(1), 1), secs(1));
        assert_eq!(backoff(Duration::from_nanos(1), Duration::MAX, u32::MAX), Duration::MAX);
    }
}
