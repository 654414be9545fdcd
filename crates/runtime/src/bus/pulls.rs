//! Keeping a consumer supplied with pull requests.
//!
//! async-nats has such a stream, but it counts a request only some time after sending it. Under load
//! the answers come first, so it waits for messages that it has already had, for ten seconds.

use std::time::Duration;

use async_nats::jetstream::{self, consumer::PullConsumer, consumer::pull::BatchConfig};
use async_nats::{StatusCode, Subject, Subscriber};
use futures::{FutureExt, StreamExt};
use tokio::{task::coop::unconstrained, time::timeout};

use super::{Bus, Error};

pub(super) const BATCH: usize = 256;
/// A request ends at this, if that comes before its count.
const BATCH_BYTES: usize = 2 << 20;
const HEARTBEAT: Duration = Duration::from_secs(5);

pub(super) struct Pulls {
    consumer: PullConsumer,
    inbox: Subject,
    answers: Subscriber,
    /// Messages asked for and not yet read. It may be too low, which only asks for more.
    awaited: usize,
    /// The next message is larger than a whole batch, so it has to be asked for alone.
    is_blocked: bool,
}

impl Pulls {
    pub async fn open(bus: &Bus, consumer: PullConsumer) -> Result<Self, Error> {
        let client = &bus.0.internal.client;
        let inbox = Subject::from(client.new_inbox());
        let answers = bus.call(client.subscribe(inbox.clone())).await?;
        Ok(Self { consumer, inbox, answers, awaited: 0, is_blocked: false })
    }

    /// The messages that have arrived, if any. `None` once the consumer is gone or silent.
    pub async fn next(&mut self, bus: &Bus) -> Option<Vec<jetstream::Message>> {
        self.top_up(bus).await?;
        let first = timeout(HEARTBEAT * 2, self.answers.next()).await.ok()??;
        // tokio's budget would otherwise cut each batch short.
        let rest = std::iter::from_fn(|| unconstrained(self.answers.next()).now_or_never()?);
        let mut messages = Vec::new();
        for message in [first].into_iter().chain(rest).take(BATCH) {
            match message.status.unwrap_or(StatusCode::OK) {
                StatusCode::OK => {
                    self.awaited = self.awaited.saturating_sub(1);
                    let context = bus.0.internal.jetstream.clone();
                    messages.push(jetstream::Message { message, context });
                }
                StatusCode::IDLE_HEARTBEAT => {}
                StatusCode::TIMEOUT => self.awaited = 0,
                StatusCode::REQUEST_TERMINATED if let Some(unsent) = left_for_bytes(&message) => {
                    self.awaited = self.awaited.saturating_sub(unsent);
                    self.is_blocked |= unsent == BATCH;
                }
                // What was read so far comes again.
                _ => return None,
            }
        }
        // So that the next batch arrives while this one is worked on.
        self.top_up(bus).await?;
        Some(messages)
    }

    async fn top_up(&mut self, bus: &Bus) -> Option<()> {
        if self.awaited <= BATCH / 2 {
            let (batch, max_bytes) =
                if std::mem::take(&mut self.is_blocked) { (1, 0) } else { (BATCH, BATCH_BYTES) };
            let request = BatchConfig {
                batch,
                max_bytes,
                expires: Some(HEARTBEAT * 6),
                idle_heartbeat: HEARTBEAT,
                ..BatchConfig::default()
            };
            bus.call(self.consumer.request_batch(request, self.inbox.clone())).await.ok()?;
            self.awaited += batch;
        }
        Some(())
    }
}

/// How many messages a request still had to get, if its count or its bytes are what ended it.
fn left_for_bytes(status: &async_nats::Message) -> Option<usize> {
    match status.description.as_deref()? {
        "Batch Completed" => Some(0),
        "Message Size Exceeds MaxBytes" => {
            status.headers.as_ref()?.get("Nats-Pending-Messages")?.as_str().parse().ok()
        }
        _ => None,
    }
}
