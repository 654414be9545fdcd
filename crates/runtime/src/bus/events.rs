//! Appending to the public stream so that it never has a hole.

use async_nats::{header::NATS_MESSAGE_ID, jetstream::message::PublishMessage};
use bytes::Bytes;
use slipway_messages::event::STREAM;

use super::{Bus, Error};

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
}

/// How far an append got.
pub struct Appended {
    /// How many events, from the first, the stream now has.
    pub events: usize,
    /// The stream's last sequence, or why it is no longer known.
    pub sequence: Result<u64, Error>,
}

impl Bus {
    pub async fn events_tail(&self) -> Result<Tail, Error> {
        let stream = self.call(self.0.public.jetstream.get_stream(STREAM)).await?;
        let state = &stream.cached_info().state;
        let sequence = state.last_sequence;
        if state.messages == 0 {
            return Ok(Tail { sequence, id: None });
        }
        let last = self.call(stream.get_last_raw_message_by_subject(">")).await?;
        let id = last.headers.get(NATS_MESSAGE_ID).map(ToString::to_string).unwrap_or_default();
        Ok(Tail { sequence: sequence.max(last.sequence), id: Some(id) })
    }

    /// Appends events in order, provided that the stream still ends at `sequence`.
    ///
    /// Each event names the sequence that it must follow, so when one is lost, or the stream has
    /// lost its tail, JetStream refuses the rest.
    pub async fn append_events(&self, sequence: u64, events: Vec<Outgoing>) -> Appended {
        let mut stored = 0;
        let append = async {
            let mut acks = Vec::with_capacity(events.len());
            for (event, follows) in events.into_iter().zip(sequence..) {
                let message = PublishMessage::build()
                    .payload(event.payload)
                    .message_id(event.id)
                    .expected_last_sequence(follows);
                acks.push(self.0.public.jetstream.send_publish(event.subject, message).await?);
            }
            let (mut last, mut repeated) = (sequence, false);
            for ack in acks {
                match ack.await {
                    Ok(ack) if ack.duplicate => repeated = true,
                    Ok(ack) => last = ack.sequence,
                    // A repeat takes no place in the stream, so new events behind it are refused.
                    Err(_) if repeated => break,
                    Err(error) => return Err(error),
                }
                stored += 1;
            }
            Ok::<_, async_nats::jetstream::context::PublishError>(last)
        };
        let sequence = self.call(append).await;
        Appended { events: stored, sequence }
    }
}
