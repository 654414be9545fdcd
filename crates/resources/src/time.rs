//! Arithmetic on times that others wrote, which may lie at the very end of the calendar.

use jiff::{SignedDuration, Timestamp};

/// Stops at the first or last instant, where `+` and `-` would panic.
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
