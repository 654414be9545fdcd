//! Plain NATS subscriptions, without JetStream.

use std::sync::Arc;

use async_nats::Subscriber;
use futures::{Stream, StreamExt};
use slipway_messages::Message;
use tokio::sync::{Semaphore, mpsc};

use super::{Bus, Error, dead_letter, format};

/// The buffer for a slow reader. Messages beyond it are dropped, as in an outage.
const BUFFER_BYTES: usize = 16 << 20;

impl Bus {
    /// Subscribes to one type of message. The subscription survives outages, but misses what is
    /// sent during them. Unreadable messages are parked and counted.
    pub async fn subscribe<M: Message>(
        &self,
    ) -> Result<impl Stream<Item = M> + Send + Unpin + use<M>, Error> {
        let subscriber = self.0.account(M::SUBJECTS).client.subscribe(M::SUBJECTS).await;
        let messages = buffered(subscriber.map_err(|error| self.unavailable(error))?);
        let bus = self.clone();
        Ok(messages.filter_map(move |message| bus.clone().read_or_park(message)).boxed())
    }

    pub(super) async fn read_or_park<M: Message>(self, message: async_nats::Message) -> Option<M> {
        let cause = match format::version_error(&message) {
            Some(version_error) => version_error,
            None => match format::decode(&message.payload) {
                Ok(read) => return Some(read),
                Err(error) => error.to_string(),
            },
        };
        self.0.unreadable.inc();
        // The message cannot be redelivered, so there is no point in waiting for an
        // acknowledgement.
        let (to, headers, payload) = dead_letter::message("subscriber", &message, &cause);
        let _ = self.call(self.0.internal.client.publish_with_headers(to, headers, payload)).await;
        None
    }
}

/// Drains the subscriber into a buffer limited in bytes. async-nats limits only the count.
pub(super) fn buffered(mut subscriber: Subscriber) -> impl Stream<Item = async_nats::Message> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let capacity = Arc::new(Semaphore::new(BUFFER_BYTES));
    tokio::spawn(async move {
        let forward = async {
            while let Some(message) = subscriber.next().await {
                let bytes = (size_of_val(&message) + message.length).try_into().unwrap_or(u32::MAX);
                if let Ok(permit) = capacity.clone().try_acquire_many_owned(bytes) {
                    let _ = sender.send((message, permit));
                }
            }
        };
        tokio::select! {
            () = forward => {}
            () = sender.closed() => {}
        }
    });
    futures::stream::poll_fn(move |context| receiver.poll_recv(context)).map(|(message, _)| message)
}
