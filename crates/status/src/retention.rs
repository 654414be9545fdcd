//! Prunes history in batches small enough that reports never wait long behind one.

use std::time::Duration;

use slipway_store::Store;
use tokio::time::{Instant, sleep};

const BATCH: u32 = 200;
const PRUNE_INTERVAL: Duration = Duration::from_mins(10);

/// How long history keeps a job after its object has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    Forever,
    For(Duration),
}

impl std::str::FromStr for Retention {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hours =
            |unit, hours: u64| Some(text.strip_suffix(unit)?.parse::<u32>().ok()? as u64 * hours);
        match hours('d', 24).or(hours('h', 1)) {
            Some(hours @ 1..=876_000) => Ok(Self::For(Duration::from_hours(hours))),
            None if text == "forever" => Ok(Self::Forever),
            _ => Err("write it like 90d or 36h, from an hour to a hundred years, or as forever"),
        }
    }
}

impl Retention {
    /// Never returns.
    pub(crate) async fn enforce(self, store: &Store) {
        let Self::For(age) = self else { return std::future::pending().await };
        loop {
            let started = Instant::now();
            match store.prune(age, BATCH).await {
                // Pruning takes at most a fifth of the time, which leaves the rest for writing
                // reports.
                Ok(BATCH) => sleep(started.elapsed() * 4).await,
                Ok(_) => sleep(PRUNE_INTERVAL).await,
                Err(error) => {
                    tracing::warn!(%error, "cannot prune history; trying again later");
                    sleep(PRUNE_INTERVAL).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typo_cannot_prune_all_of_history() {
        assert_eq!("2d".parse(), Ok(Retention::For(Duration::from_hours(48))));
        assert_eq!("forever".parse(), Ok(Retention::Forever));
        for bad in ["", "0", "0d", "90", "3m", "-1d", "99999999d"] {
            assert!(bad.parse::<Retention>().is_err(), "{bad}");
        }
    }
}
