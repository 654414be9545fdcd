//! Sends the outbox to the public stream, and sends again whatever that stream has lost.

use std::time::{Duration, Instant};

use slipway_runtime::{
    Backoff, Bus, Context,
    bus::{Appended, EVENT_RETENTION, Tail},
};
use slipway_store::{OutboxLock, OutboxPosition, Store};
use tokio::sync::{Notify, watch};

use crate::fit::{Fit, fit};
use crate::metrics::Metrics;

const BATCH: u32 = 512;
const BATCH_BYTES: u32 = 4 << 20;
/// A NATS that takes less than this is at fault, so events wait for it and are not cut further.
const LEAST_ROOM: usize = 16 << 10;
/// Longer than NATS takes to elect a leader.
const LONGEST_STALL: Duration = Duration::from_secs(15);
/// Finds what a process that died left in the outbox. Our own commits wake us at once.
const SWEEP: Duration = Duration::from_secs(2);

pub struct Publisher<'a> {
    pub bus: &'a Bus,
    pub store: &'a Store,
    pub metrics: &'a Metrics,
    pub committed: &'a Notify,
    pub stall: watch::Sender<Option<Stall>>,
}

/// Events wait, and no replica has published any.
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
            Some(Stall { since, cause, .. }) if since.elapsed() > LONGEST_STALL => {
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
        let mut backoff = Backoff::new(Duration::from_millis(50), SWEEP);
        // What the stream takes in one event. With `None`, where it ends is in doubt too.
        let mut room = None;
        let mut published = 0;
        loop {
            let failure = self.drain(&mut room).await.err();
            if let Ok(backlog) = self.store.backlog().await {
                self.metrics.unpublished.set(backlog.events);
                self.note_stall(backlog.published, failure.as_ref().filter(|_| backlog.events > 0));
                if std::mem::replace(&mut published, backlog.published) != backlog.published {
                    backoff.reset();
                }
            }
            let pause = match failure {
                None => {
                    backoff.reset();
                    SWEEP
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
                _ = restored.changed() => room = None,
                () = tokio::time::sleep(pause) => room = None,
            }
        }
    }

    fn note_stall(&self, cursor: i64, failure: Option<&anyhow::Error>) {
        self.stall.send_modify(|stall| {
            let earlier = stall.take().filter(|stall| stall.cursor == cursor);
            let since = earlier.map_or_else(Instant::now, |stall| stall.since);
            *stall = failure.map(|error| Stall { cursor, since, cause: error.to_string() });
        });
    }

    async fn drain(&self, room: &mut Option<usize>) -> anyhow::Result<()> {
        loop {
            // Numbering goes on without NATS, since the server's live stream reads by cursor.
            let more_to_number = self.store.number_events(BATCH).await? == BATCH;
            match self.publish(room).await {
                Ok(false) if !more_to_number => return Ok(()),
                // A stall that is over must not outlast a long backlog.
                Ok(_) => drop(self.stall.send_replace(None)),
                Err(error) => {
                    *room = None;
                    // Without a failing call to NATS between each two batches.
                    while self.store.number_events(BATCH).await? == BATCH {}
                    return Err(error);
                }
            }
        }
    }

    /// Publishes one batch, and returns whether more may wait.
    async fn publish(&self, room: &mut Option<usize>) -> anyhow::Result<bool> {
        self.bus.check()?;
        let mut turn = self.store.lock_outbox().await?;
        let (mut progress, room) = match *room {
            Some(room) => (turn.position, room),
            None => {
                let tail = self.bus.events_tail().await?;
                let progress = self.true_progress(&mut turn, &tail).await?;
                (progress, *room.insert(tail.max_event_bytes.max(LEAST_ROOM)))
            }
        };
        let rows = turn.events_after(progress.published, BATCH, BATCH_BYTES).await?;
        let bytes: usize = rows.iter().map(|row| row.payload.len()).sum();
        let is_full = rows.len() == BATCH as usize || bytes >= BATCH_BYTES as usize;
        // Each cursor, with whether its event is cut, or else why it is not sent.
        let (mut fates, mut outgoing) = (Vec::new(), Vec::new());
        for row in rows {
            let cursor = row.cursor;
            let fate = match fit(row, room) {
                Fit::Whole(event) => Ok((event, false)),
                Fit::Cut(event) => Ok((event, true)),
                Fit::Unfit(cause) => Err(cause),
            };
            fates.push((cursor, fate.as_ref().map(|(_, is_cut)| *is_cut).map_err(|it| *it)));
            outgoing.extend(fate.map(|(event, _)| event));
        }
        let count = outgoing.len();
        let Appended { events, sequence, failure } =
            self.bus.append_events(progress.stream_sequence, outgoing).await;
        self.metrics.published.inc_by(events as u64);
        progress.stream_sequence = sequence;
        let mut left = events;
        for (cursor, fate) in fates {
            match fate {
                Ok(_) if left == 0 => break,
                Ok(is_cut) => {
                    left -= 1;
                    self.metrics.cut.inc_by(is_cut.into());
                }
                Err(cause) => {
                    tracing::warn!(cursor, cause, "setting aside an event that cannot be sent");
                    self.metrics.set_aside.inc();
                }
            }
            progress.published = cursor;
        }
        turn.finish(progress).await?;
        failure.map_or(Ok(events < count || is_full), |failure| Err(failure.into()))
    }

    /// Compares what we recorded with where the stream really ends.
    async fn true_progress(
        &self,
        turn: &mut OutboxLock<'_>,
        tail: &Tail,
    ) -> anyhow::Result<OutboxPosition> {
        let recorded = turn.position;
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
        Ok(OutboxPosition {
            published: held.min(recorded.published),
            stream_sequence: tail.sequence,
        })
    }
}
