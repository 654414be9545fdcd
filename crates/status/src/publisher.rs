//! Sends the outbox to the public stream, and sends again whatever that stream has lost.

use std::time::{Duration, Instant};

use slipway_runtime::bus::{Appended, EVENT_RETENTION, Tail};
use slipway_runtime::{Backoff, Bus, Context};
use slipway_store::{OutboxLock, OutboxPosition, Store};
use tokio::sync::{Notify, watch};

use crate::metrics::Metrics;
use crate::sendable::{Prepared, prepare};

const BATCH: u32 = 512;
const BATCH_BYTES: u32 = 4 << 20;
/// A NATS limit below this is a misconfiguration, so events wait instead of being truncated to it.
const MIN_EVENT_BYTES: usize = 16 << 10;
/// Longer than NATS takes to elect a leader.
const MAX_STALL: Duration = Duration::from_secs(15);
/// Polling finds events that another replica left in the outbox. This replica's commits notify at
/// once.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Publisher<'a> {
    pub bus: &'a Bus,
    pub store: &'a Store,
    pub metrics: &'a Metrics,
    pub committed: &'a Notify,
    pub stall: watch::Sender<Option<Stall>>,
}

/// A period in which events are pending and no replica has published any.
pub struct Stall {
    cursor: i64,
    since: Instant,
    cause: String,
}

/// Makes the service unready during a long stall.
pub fn watch_for_stalls(context: &Context) -> watch::Sender<Option<Stall>> {
    let (sender, stall) = watch::channel(None);
    context.ready_when("outbox", move || {
        std::future::ready(match &*stall.borrow() {
            Some(Stall { since, cause, .. }) if since.elapsed() > MAX_STALL => {
                let seconds = since.elapsed().as_secs();
                Err(format!("events wait, and none has been published for {seconds} s: {cause}"))
            }
            _ => Ok(()),
        })
    });
    sender
}

impl Publisher<'_> {
    pub async fn run(&self) {
        let mut restored = self.bus.restored();
        let mut backoff = Backoff::new(Duration::from_millis(50), POLL_INTERVAL);
        // The largest event that the stream accepts. `None` makes the next batch read that again,
        // and compare the stream's end with the outbox.
        let mut max_bytes = None;
        let mut published = 0;
        loop {
            let failure = self.drain(&mut max_bytes).await.err();
            if let Ok(backlog) = self.store.backlog().await {
                self.metrics.unpublished.set(backlog.events);
                let blocked_by = failure.as_ref().filter(|_| backlog.events > 0);
                self.record_stall(backlog.published, blocked_by);
                if std::mem::replace(&mut published, backlog.published) != backlog.published {
                    backoff.reset();
                }
            }
            let delay = match failure {
                None => {
                    backoff.reset();
                    POLL_INTERVAL
                }
                Some(error) => {
                    // An outage of NATS is logged once, by the connection.
                    if self.bus.check().is_ok() {
                        tracing::warn!(%error, "cannot publish events; trying again");
                    }
                    backoff.next_delay()
                }
            };
            tokio::select! {
                () = self.committed.notified() => {}
                _ = restored.changed() => max_bytes = None,
                () = tokio::time::sleep(delay) => max_bytes = None,
            }
        }
    }

    fn record_stall(&self, cursor: i64, failure: Option<&anyhow::Error>) {
        self.stall.send_modify(|stall| {
            let earlier = stall.take().filter(|stall| stall.cursor == cursor);
            let since = earlier.map_or_else(Instant::now, |stall| stall.since);
            *stall = failure.map(|error| Stall { cursor, since, cause: error.to_string() });
        });
    }

    async fn drain(&self, max_bytes: &mut Option<usize>) -> anyhow::Result<()> {
        loop {
            // Numbering goes on without NATS, since the server's live stream reads by cursor.
            let more_to_number = self.store.number_events(BATCH).await? == BATCH;
            match self.publish(max_bytes).await {
                Ok(false) if !more_to_number => return Ok(()),
                // Cleared after each batch, since draining a long backlog takes a while.
                Ok(_) => drop(self.stall.send_replace(None)),
                Err(error) => {
                    *max_bytes = None;
                    // Numbers the remaining events now, without a failing call to NATS after each
                    // batch.
                    while self.store.number_events(BATCH).await? == BATCH {}
                    return Err(error);
                }
            }
        }
    }

    /// Publishes one batch, and returns whether more may wait.
    async fn publish(&self, max_bytes: &mut Option<usize>) -> anyhow::Result<bool> {
        self.bus.check()?;
        let mut outbox = self.store.lock_outbox().await?;
        let (mut position, max_bytes) = match *max_bytes {
            Some(max_bytes) => (outbox.position, max_bytes),
            None => {
                let tail = self.bus.events_tail().await?;
                let position = self.verified_position(&mut outbox, &tail).await?;
                (position, *max_bytes.insert(tail.max_event_bytes.max(MIN_EVENT_BYTES)))
            }
        };
        let rows = outbox.events_after(position.published, BATCH, BATCH_BYTES).await?;
        let bytes: usize = rows.iter().map(|row| row.payload.len()).sum();
        let is_full = rows.len() == BATCH as usize || bytes >= BATCH_BYTES as usize;
        // Each cursor, with whether its event is truncated, or else why it is not sent.
        let mut outcomes = Vec::new();
        let mut outgoing = Vec::new();
        for row in rows {
            let cursor = row.cursor;
            let (event, outcome) = match prepare(row, max_bytes) {
                Prepared::Whole(event) => (Some(event), Ok(false)),
                Prepared::Truncated(event) => (Some(event), Ok(true)),
                Prepared::Unsendable(cause) => (None, Err(cause)),
            };
            outgoing.extend(event);
            outcomes.push((cursor, outcome));
        }
        let count = outgoing.len();
        let Appended { events, sequence, failure } =
            self.bus.append_events(position.stream_sequence, outgoing).await;
        self.metrics.published.inc_by(events as u64);
        position.stream_sequence = sequence;
        let mut left = events;
        for (cursor, outcome) in outcomes {
            match outcome {
                Ok(_) if left == 0 => break,
                Ok(is_truncated) => {
                    left -= 1;
                    self.metrics.cut.inc_by(is_truncated.into());
                }
                Err(cause) => {
                    tracing::warn!(cursor, cause, "setting aside an event that cannot be sent");
                    self.metrics.set_aside.inc();
                }
            }
            position.published = cursor;
        }
        outbox.finish(position).await?;
        failure.map_or(Ok(events < count || is_full), |failure| Err(failure.into()))
    }

    /// The position to publish from: the recorded one, or an earlier one if the stream has lost
    /// events.
    async fn verified_position(
        &self,
        outbox: &mut OutboxLock<'_>,
        tail: &Tail,
    ) -> anyhow::Result<OutboxPosition> {
        let recorded = outbox.position;
        if tail.sequence == recorded.stream_sequence {
            return Ok(recorded);
        }
        let last_in_stream = match &tail.id {
            Some(id) => outbox.cursor_of(id).await?,
            None => None,
        };
        let delivered = match last_in_stream {
            Some(cursor) => cursor,
            None if tail.sequence < recorded.stream_sequence => {
                outbox.cursor_older_than(EVENT_RETENTION).await?
            }
            // The stream is ahead of a database that was restored from a backup.
            None => recorded.published,
        };
        if delivered < recorded.published {
            let events = recorded.published - delivered;
            tracing::warn!(events, "the public stream has lost events; publishing them again");
        }
        let published = delivered.min(recorded.published);
        Ok(OutboxPosition { published, stream_sequence: tail.sequence })
    }
}
