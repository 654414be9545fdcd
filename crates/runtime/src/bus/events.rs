//! Appends events to the public stream, in order and without gaps.

use std::sync::atomic::Ordering;

use async_nats::{header::NATS_MESSAGE_ID, jetstream::message::PublishMessage};
use bytes::Bytes;
use slipway_messages::{MAX_MESSAGE_BYTES, event::STREAM};

use super::{Bus, Error, format};

/// An allowance for an event's headers, apart from its id.
const HEADER_BYTES: usize = 256;
const MAX_INDENT: usize = 64;

/// A public event, ready to send.
pub struct Outgoing {
    pub id: String,
    pub subject: String,
    pub payload: Bytes,
}

/// The end of the public stream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tail {
    pub sequence: u64,
    /// The id of the last message: `None` if the stream is empty, and empty if it has no id.
    pub id: Option<String>,
    /// The most bytes of id and payload that the server and the stream take in one event.
    pub max_event_bytes: usize,
}

/// How far an append got.
pub struct Appended {
    /// How many events, from the first, the stream now has.
    pub events: usize,
    /// Where the stream ended after those. It may have moved on, if there is a failure.
    pub sequence: u64,
    pub failure: Option<Error>,
}

impl Bus {
    pub async fn events_tail(&self) -> Result<Tail, Error> {
        let stream = self.call(self.0.public.jetstream.get_stream(STREAM)).await?;
        let info = stream.cached_info();
        let of_stream = usize::try_from(info.config.max_message_size).ok().filter(|it| *it > 0);
        let most = self.0.public.client.max_payload().min(of_stream.unwrap_or(usize::MAX));
        let max_event_bytes = most.min(MAX_MESSAGE_BYTES).saturating_sub(HEADER_BYTES);
        let sequence = info.state.last_sequence;
        if info.state.messages == 0 {
            return Ok(Tail { sequence, id: None, max_event_bytes });
        }
        let last = self.call(stream.get_last_raw_message_by_subject(">")).await?;
        let id = last.headers.get(NATS_MESSAGE_ID).map(ToString::to_string).unwrap_or_default();
        Ok(Tail { sequence: sequence.max(last.sequence), id: Some(id), max_event_bytes })
    }

    /// Appends events in order, provided that the stream still ends at `sequence`.
    ///
    /// Each event names the sequence that it must follow, so when one is lost, or the stream has
    /// lost its tail, JetStream refuses the rest.
    pub async fn append_events(&self, mut sequence: u64, events: Vec<Outgoing>) -> Appended {
        let mut stored = 0;
        let count = events.len();
        let indent = self.0.id_indent.load(Ordering::Relaxed);
        let append = async {
            let mut acks = Vec::with_capacity(count);
            for (event, follows) in events.into_iter().zip(sequence..) {
                let message = PublishMessage::build()
                    .payload(event.payload)
                    .headers(format::headers())
                    .message_id("\t".repeat(indent) + &event.id)
                    .expected_last_sequence(follows);
                acks.push(self.0.public.jetstream.send_publish(event.subject, message).await?);
            }
            let mut repeated = false;
            for ack in acks {
                match ack.await {
                    Ok(ack) if !ack.duplicate => sequence = ack.sequence,
                    Ok(ack) if (1..=sequence).contains(&ack.sequence) => repeated = true,
                    // A duplicate gets no sequence number, so new events behind it are refused.
                    _ if repeated => break,
                    Ok(ack) => {
                        if ack.sequence == 0 {
                            self.indent_ids(indent);
                        }
                        anyhow::bail!("it takes an event for a repeat, but gives it no place");
                    }
                    Err(error) => return Err(error.into()),
                }
                stored += 1;
            }
            Ok(())
        };
        let failure = self.call(append).await.err();
        if stored == count {
            self.0.id_indent.store(0, Ordering::Relaxed);
        }
        Appended { events: stored, sequence, failure }
    }

    /// A clustered NATS 2.10 remembers the id of a message that it refused, and for minutes drops
    /// each resend as a duplicate. A leading tab makes the id new to the server, while clients see
    /// the same id, because they trim header values.
    fn indent_ids(&self, tried: usize) {
        self.0.id_indent.store((tried + 1) % MAX_INDENT, Ordering::Relaxed);
    }
}
