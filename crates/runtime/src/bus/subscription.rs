//! Listening to subjects, with no stream behind them.

use std::sync::Arc;

use async_nats::Subscriber;
use futures::{Stream, StreamExt};
use slipway_messages::Message;
use tokio::sync::{Semaphore, mpsc};

use super::{Bus, Error, format, parking};

/// What may wait for a slow reader. It misses the rest, as it would in an outage.
const BUFFER_BYTES: usize = 16 << 20;

impl Bus {
    /// Messages of one type from now on. It works while NATS is away and outlives reconnections,
    /// but misses what is sent meanwhile. Unreadable messages are parked and counted.
    pub async fn subscribe<M: Message>(
        &self,
    ) -> Result<impl Stream<Item = M> + Send + Unpin + use<M>, Error> {
        let subscriber = self.0.account(M::SUBJECTS).client.subscribe(M::SUBJECTS).await;
        let messages = buffered(subscriber.map_err(|error| self.unavailable(error))?);
        let bus = self.clone();
        Ok(messages.filter_map(move |message| bus.clone().read_or_park(message)).boxed())
    }

    async fn read_or_park<M: Message>(self, message: async_nats::Message) -> Option<M> {
        let cause = match format::objection(&message) {
            Some(objection) => objection,
            None => match format::decode(&message.payload) {
                Ok(read) => return Some(read),
                Err(error) => error.to_string(),
            },
        };
        self.0.unreadable.inc();
        // Nothing would bring it again, so there is no use in waiting to hear that it is stored.
        let (to, headers, payload) = parking::parcel("subscriber", &message, &cause);
        let _ = self.call(self.0.internal.client.publish_with_headers(to, headers, payload)).await;
        None
    }
}

/// The client's own buffer counts only messages, so a task keeps it empty.
fn buffered(mut subscriber: Subscriber) -> impl Stream<Item = async_nats::Message> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let room = Arc::new(Semaphore::new(BUFFER_BYTES));
    tokio::spawn(async move {
        let pass_on = async {
            while let Some(message) = subscriber.next().await {
                let bytes = (size_of_val(&message) + message.length).try_into().unwrap_or(u32::MAX);
                if let Ok(place) = room.clone().try_acquire_many_owned(bytes) {
                    let _ = sender.send((message, place));
                }
            }
        };
        tokio::select! {
            () = pass_on => {}
            () = sender.closed() => {}
        }
    });
    futures::stream::poll_fn(move |context| receiver.poll_recv(context)).map(|(message, _)| message)
}
