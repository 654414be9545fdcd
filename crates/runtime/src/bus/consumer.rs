//! Reading the internal stream in batches, at least once.

use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::{self};
use slipway_messages::Message;
use tokio::sync::watch;

use super::pulls::{BATCH, Pulls};
use super::{Bus, Error, INTERNAL_STREAM, dead_letter, format, streams};
use crate::Backoff;

/// An unacknowledged message is redelivered after this long.
const ACK_WAIT: Duration = Duration::from_secs(5);

pub struct Consumer {
    bus: Bus,
    name: &'static str,
    restored: watch::Receiver<()>,
    pulls: Option<Pulls>,
    /// The last pull failed, as it does when the consumer is deleted.
    last_pull_failed: bool,
    backoff: Backoff,
}

impl Bus {
    /// Reads the internal stream as the durable consumer `name`. Processes that use one name share
    /// the messages; each name gets them all.
    pub fn consumer(&self, name: &'static str) -> Consumer {
        let bus = self.clone();
        let restored = self.restored();
        let backoff = Backoff::default();
        Consumer { bus, name, restored, pulls: None, last_pull_failed: false, backoff }
    }
}

impl Consumer {
    /// Waits for one message, and adds those that have already arrived. Retries through outages,
    /// recreates a missing durable consumer, and parks messages of unknown formats.
    pub async fn next_batch(&mut self) -> Vec<Delivery> {
        loop {
            let Some(pulls) = &mut self.pulls else {
                self.reopen().await;
                continue;
            };
            let received = tokio::select! {
                received = pulls.next(&self.bus) => received,
                _ = self.restored.changed() => {
                    self.pulls = None;
                    continue;
                }
            };
            let Some(received) = received else {
                self.pulls = None;
                self.last_pull_failed = true;
                continue;
            };
            let mut batch = Vec::with_capacity(received.len());
            for message in received {
                let delivery =
                    Delivery { bus: self.bus.clone(), consumer_name: self.name, message };
                match format::version_error(&delivery.message) {
                    // If parking fails, the message is redelivered.
                    Some(version_error) => drop(delivery.park(&version_error).await),
                    None => batch.push(delivery),
                }
            }
            if !batch.is_empty() {
                self.backoff.reset();
                return batch;
            }
        }
    }

    async fn reopen(&mut self) {
        if std::mem::take(&mut self.last_pull_failed) {
            streams::wait_for_deletion().await;
        }
        self.restored.mark_unchanged();
        match self.open().await {
            Ok(pulls) => self.pulls = Some(pulls),
            Err(error) => {
                // An outage is logged once, by the connection.
                if self.bus.check().is_ok() {
                    tracing::warn!(consumer = self.name, %error, "cannot read the stream yet");
                }
                let delay = self.backoff.next_delay();
                let _ = tokio::time::timeout(delay, self.restored.changed()).await;
            }
        }
    }

    async fn open(&self) -> Result<Pulls, Error> {
        let config = pull::Config {
            durable_name: Some(self.name.to_owned()),
            ack_policy: AckPolicy::Explicit,
            ack_wait: ACK_WAIT,
            max_ack_pending: 16 * BATCH as i64,
            ..pull::Config::default()
        };
        let create =
            self.bus.0.internal.jetstream.create_consumer_on_stream(config, INTERNAL_STREAM);
        Pulls::open(&self.bus, self.bus.call(create).await?).await
    }
}

/// A message that is redelivered unless it is acknowledged or parked.
pub struct Delivery {
    bus: Bus,
    consumer_name: &'static str,
    message: jetstream::Message,
}

impl Delivery {
    /// `None` if the subject is not one of `M`'s.
    pub fn read<M: Message>(&self) -> Option<serde_json::Result<M>> {
        let async_nats::Message { subject, payload, .. } = &self.message.message;
        subject
            .starts_with(M::SUBJECTS.trim_end_matches(['*', '>']))
            .then(|| format::decode(payload))
    }

    /// How many messages waited behind this one when it was sent.
    pub fn backlog(&self) -> u64 {
        self.message.info().map_or(0, |info| info.pending)
    }

    pub fn is_first_delivery(&self) -> bool {
        self.message.info().is_ok_and(|info| info.delivered == 1)
    }

    pub async fn ack(&self) -> Result<(), Error> {
        self.bus.call(self.message.ack()).await
    }

    /// Moves a message that can never be handled to the dead-letter stream, and counts it.
    pub async fn park(&self, cause: &str) -> Result<(), Error> {
        let (to, headers, payload) = dead_letter::message(self.consumer_name, &self.message, cause);
        let shared = &self.bus.0;
        let parked = shared.internal.jetstream.publish_with_headers(to, headers, payload);
        self.bus.call(async { parked.await?.await }).await?;
        shared.unreadable.inc();
        self.ack().await
    }
}
