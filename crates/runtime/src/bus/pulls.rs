//! Keeps pull requests outstanding for a consumer.
//!
//! async-nats has a stream for this, but it counts a request only some time after sending it. Under
//! load the replies arrive first, and it then waits ten seconds for messages that it already has.

use std::time::Duration;

use async_nats::jetstream::{self, consumer::PullConsumer, consumer::pull::BatchConfig};
use async_nats::{StatusCode, Subject, Subscriber};
use futures::{FutureExt, StreamExt};
use tokio::{task::coop::unconstrained, time::timeout};

use super::{Bus, Error};

pub(super) const BATCH: usize = 256;
/// A pull request ends at this many bytes, or at [`BATCH`] messages.
const BATCH_BYTES: usize = 2 << 20;
const HEARTBEAT: Duration = Duration::from_secs(5);

pub(super) struct Pulls {
    consumer: PullConsumer,
    inbox: Subject,
    replies: Subscriber,
    /// Messages requested and not yet read. An undercount only causes an extra request.
    pending: usize,
    /// The next message is larger than a whole batch, so it has to be asked for alone.
    next_is_oversized: bool,
}

impl Pulls {
    pub async fn open(bus: &Bus, consumer: PullConsumer) -> Result<Self, Error> {
        let client = &bus.0.internal.client;
        let inbox = Subject::from(client.new_inbox());
        let replies = bus.call(client.subscribe(inbox.clone())).await?;
        Ok(Self { consumer, inbox, replies, pending: 0, next_is_oversized: false })
    }

    /// The messages that have arrived, if any. `None` once the consumer is gone or silent.
    pub async fn next(&mut self, bus: &Bus) -> Option<Vec<jetstream::Message>> {
        self.request_more(bus).await?;
        let first = timeout(HEARTBEAT * 2, self.replies.next()).await.ok()??;
        // tokio's budget would otherwise cut each batch short.
        let rest = std::iter::from_fn(|| unconstrained(self.replies.next()).now_or_never()?);
        let mut messages = Vec::new();
        for message in [first].into_iter().chain(rest).take(BATCH) {
            match message.status.unwrap_or(StatusCode::OK) {
                StatusCode::OK => {
                    self.pending = self.pending.saturating_sub(1);
                    let context = bus.0.internal.jetstream.clone();
                    messages.push(jetstream::Message { message, context });
                }
                StatusCode::IDLE_HEARTBEAT => {}
                StatusCode::TIMEOUT => self.pending = 0,
                StatusCode::REQUEST_TERMINATED
                    if let Some(unsent) = undelivered_count(&message) =>
                {
                    self.pending = self.pending.saturating_sub(unsent);
                    self.next_is_oversized |= unsent == BATCH;
                }
                // The messages read so far will be redelivered.
                _ => return None,
            }
        }
        // Prefetch the next batch while the caller handles this one.
        self.request_more(bus).await?;
        Some(messages)
    }

    async fn request_more(&mut self, bus: &Bus) -> Option<()> {
        if self.pending <= BATCH / 2 {
            let is_alone = std::mem::take(&mut self.next_is_oversized);
            let (batch, max_bytes) = if is_alone { (1, 0) } else { (BATCH, BATCH_BYTES) };
            let request = BatchConfig {
                batch,
                max_bytes,
                expires: Some(HEARTBEAT * 6),
                idle_heartbeat: HEARTBEAT,
                ..BatchConfig::default()
            };
            bus.call(self.consumer.request_batch(request, self.inbox.clone())).await.ok()?;
            self.pending += batch;
        }
        Some(())
    }
}

/// How many messages a pull request had left when its count or byte limit ended it. NATS uses one
/// status code for every kind of termination, so only the description tells them apart.
fn undelivered_count(status: &async_nats::Message) -> Option<usize> {
    match status.description.as_deref()? {
        "Batch Completed" => Some(0),
        "Message Size Exceeds MaxBytes" => {
            status.headers.as_ref()?.get("Nats-Pending-Messages")?.as_str().parse().ok()
        }
        _ => None,
    }
}
