//! Questions of yes or no, as plain NATS requests.

use futures::StreamExt;
use slipway_messages::Message;

use super::subscription::buffered;
use super::{Bus, Error, TIMEOUT, encode, format};

impl Bus {
    /// The first reply, or `None` if nobody listens or replies in time.
    pub async fn ask<M: Message>(&self, question: &M) -> Option<bool> {
        self.check().ok()?;
        let client = &self.0.account(M::SUBJECTS).client;
        let payload = encode(question).ok()?;
        let reply = client.request_with_headers(question.subject(), format::headers(), payload);
        let reply = tokio::time::timeout(TIMEOUT, reply).await.ok()?.ok()?;
        serde_json::from_slice(&reply.payload).ok()
    }

    /// Replies to the questions on one subject, until it is dropped.
    pub async fn answer<M: Message>(
        &self,
        subject: String,
        answer: impl Fn(M) -> bool,
    ) -> Result<(), Error> {
        let client = &self.0.account(M::SUBJECTS).client;
        let subscriber = client.subscribe(subject).await;
        let mut questions = buffered(subscriber.map_err(|error| self.unavailable(error))?).boxed();
        while let Some(message) = questions.next().await {
            let inbox = message.reply.clone();
            if let (Some(question), Some(inbox)) = (self.clone().read_or_park(message).await, inbox)
            {
                // If this is lost, the asker times out.
                let _ = self.call(client.publish(inbox, answer(question).to_string().into())).await;
            }
        }
        Ok(())
    }
}
