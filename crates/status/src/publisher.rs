//! Sends the outbox to the public stream, and sends again whatever that stream has lost.

use std::time::Duration;

use slipway_runtime::{
    Backoff, Bus,
    bus::{Appended, EVENT_RETENTION, Outgoing},
};
use slipway_store::{Progress, Store, Turn};
use tokio::sync::Notify;

use crate::metrics::Metrics;

const BATCH: u32 = 512;
/// Finds what a process that died left in the outbox. Our own commits wake us at once.
const SWEEP: Duration = Duration::from_secs(2);

pub struct Publisher<'a> {
    pub bus: &'a Bus,
    pub store: &'a Store,
    pub metrics: &'a Metrics,
    pub committed: &'a Notify,
}

impl Publisher<'_> {
    pub async fn run(&self) {
        let mut restored = self.bus.restored();
        let mut backoff = Backoff::new(Duration::from_millis(50), SWEEP);
        let mut in_doubt = true;
        loop {
            let outcome = self.drain(in_doubt).await;
            in_doubt = outcome.is_err();
            let pause = match outcome {
                Ok(()) => {
                    backoff.reset();
                    SWEEP
                }
                Err(error) => {
                    // An outage of NATS is logged once, by the connection.
                    if self.bus.check().is_ok() {
                        tracing::warn!(%error, "cannot publish events; trying again");
                    }
                    backoff.next_delay()
                }
            };
            if let Ok(unpublished) = self.store.unpublished().await {
                self.metrics.unpublished.set(unpublished);
            }
            tokio::select! {
                () = self.committed.notified() => {}
                _ = restored.changed() => in_doubt = true,
                () = tokio::time::sleep(pause) => in_doubt = true,
            }
        }
    }

    async fn drain(&self, mut in_doubt: bool) -> anyhow::Result<()> {
        loop {
            // Numbering goes on without NATS, since the server's live stream reads by cursor.
            let more_to_number = self.store.number_events(BATCH).await? == BATCH;
            match self.publish(in_doubt).await {
                Ok(false) if !more_to_number => return Ok(()),
                Err(error) if !more_to_number => return Err(error),
                outcome => in_doubt = outcome.is_err(),
            }
        }
    }

    /// Publishes one batch, and returns whether more may wait.
    async fn publish(&self, in_doubt: bool) -> anyhow::Result<bool> {
        self.bus.check()?;
        let mut turn = self.store.publishing_turn().await?;
        let mut progress =
            if in_doubt { self.true_progress(&mut turn).await? } else { turn.progress };
        let (cursors, outgoing): (Vec<_>, Vec<_>) = turn
            .events_after(progress.published, BATCH)
            .await?
            .into_iter()
            .map(|event| {
                let payload = event.payload.into();
                (event.cursor, Outgoing { id: event.id, subject: event.subject, payload })
            })
            .unzip();
        let Appended { events, sequence } =
            self.bus.append_events(progress.stream_sequence, outgoing).await;
        self.metrics.published.inc_by(events as u64);
        if let Some(&last) = cursors[..events].last() {
            progress.published = last;
            progress.stream_sequence += events as u64;
        }
        if let Ok(sequence) = sequence {
            progress.stream_sequence = sequence;
        }
        turn.finish(progress).await?;
        sequence?;
        Ok(events < cursors.len() || events == BATCH as usize)
    }

    /// Compares what we recorded with where the stream really ends.
    async fn true_progress(&self, turn: &mut Turn<'_>) -> anyhow::Result<Progress> {
        let recorded = turn.progress;
        let tail = self.bus.events_tail().await?;
        if tail.sequence == recorded.stream_sequence {
            return Ok(recorded);
        }
        let last_held = match &tail.id {
            Some(id) => turn.cursor_of(id).await?,
            None => None,
        };
        let held = match last_held {
            Some(cursor) => cursor,
            None if tail.sequence < recorded.stream_sequence => {
                turn.cursor_older_than(EVENT_RETENTION).await?
            }
            // The stream is ahead of a database that was restored from a backup.
            None => recorded.published,
        };
        if held < recorded.published {
            let events = recorded.published - held;
            tracing::warn!(events, "the public stream has lost events; publishing them again");
        }
        Ok(Progress { published: held.min(recorded.published), stream_sequence: tail.sequence })
    }
}
