//! Records who created each object that may become a job. The webhook only adds to a buffer, so no
//! request waits for Postgres.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use serde_json::Value;
use slipway_kinds::Kind;
use slipway_runtime::{Backoff, Context};
use slipway_store::{Error, Result, Store, Submission, key_text};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

const MAX_BUFFERED: usize = 20_000;
const SUBMISSIONS_PER_WRITE: usize = 1000;
/// Lets a burst of creations share one write.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// An object has this long to become a job, as a Deployment does when it is first given a GPU.
const UNUSED_LIFETIME: Duration = Duration::from_hours(30 * 24);
const PRUNE_BATCH: u32 = 1000;
const PRUNE_INTERVAL: Duration = Duration::from_hours(1);

/// The submissions that Postgres does not have yet, oldest first.
#[derive(Default)]
pub struct Submitters {
    buffer: Mutex<VecDeque<Submission>>,
    added: Notify,
    dropped: Counter,
}

impl Submitters {
    pub fn new(context: &Context) -> Arc<Self> {
        let help = "Submitters that were not stored, since Postgres was away or refused them";
        let dropped = context.new_metric("admission_submitters_dropped", help);
        Arc::new(Self { dropped, ..Self::default() })
    }

    /// Notes that `username` has created `object`, unless it belongs to another's work.
    pub fn record(&self, object: &Value, username: &str) {
        let text = |value: &Value| key_text(value.as_str().unwrap_or_default());
        let metadata = &object["metadata"];
        let mut owners = slipway_resources::json::items(&metadata["ownerReferences"]).iter();
        let is_work = !owners.any(|owner| owner["controller"] == true)
            || Kind::find(&text(&object["apiVersion"]), &text(&object["kind"])).is_some();
        let uid = text(&metadata["uid"]);
        if !is_work || uid.is_empty() || username.is_empty() {
            return;
        }
        let mut buffer = self.buffer.lock();
        if buffer.len() < MAX_BUFFERED {
            buffer.push_back(Submission {
                uid,
                username: key_text(username),
                at: Timestamp::now(),
            });
            self.added.notify_one();
        } else {
            self.dropped.inc();
        }
    }

    /// Writes the buffer to Postgres until shutdown, and once more then.
    pub async fn run(&self, context: &Context, store: &Store) {
        let writing = async {
            let mut backoff = Backoff::default();
            loop {
                self.added.notified().await;
                while let Err(error) = self.write(store).await {
                    tracing::warn!(%error, "cannot store who submitted jobs; trying again");
                    backoff.wait().await;
                }
                backoff.reset();
                sleep(WRITE_INTERVAL).await;
            }
        };
        context.shutdown().run_until_cancelled(writing).await;
        let _ = timeout(LAST_WRITE_TIMEOUT, self.write(store)).await;
    }

    async fn write(&self, store: &Store) -> Result<()> {
        loop {
            let batch =
                Vec::from_iter(self.buffer.lock().iter().take(SUBMISSIONS_PER_WRITE).cloned());
            if batch.is_empty() {
                return Ok(());
            }
            match store.add_submissions(&batch).await {
                Err(error @ Error::Refused(_)) => {
                    tracing::warn!(%error, "some submitters are not stored");
                    self.dropped.inc_by(batch.len() as u64);
                }
                outcome => outcome?,
            }
            self.buffer.lock().drain(..batch.len());
        }
    }

    #[cfg(test)]
    pub fn buffered(&self) -> Vec<String> {
        self.buffer.lock().iter().map(|it| format!("{} by {}", it.uid, it.username)).collect()
    }
}

/// Forgets the submitters of objects that never became a job, forever.
pub async fn prune(store: &Store) {
    loop {
        match store.prune_submitters(UNUSED_LIFETIME, PRUNE_BATCH).await {
            Ok(PRUNE_BATCH) => continue,
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "cannot prune the submitters"),
        }
        sleep(PRUNE_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_full_buffer_keeps_the_oldest_and_counts_the_rest() {
        let submitters = Submitters::default();
        for uid in 0..MAX_BUFFERED + 2 {
            submitters.record(&json!({"metadata": {"uid": uid.to_string()}}), "ann");
        }
        let buffered = submitters.buffered();
        assert_eq!((buffered.len(), &*buffered[0]), (MAX_BUFFERED, "0 by ann"));
        assert_eq!(submitters.dropped.get(), 2);
    }
}
