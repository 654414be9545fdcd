//! NATS, the only way that services talk to each other.
//!
//! Calls fail quickly during an outage instead of waiting. [`Bus::restored`] signals when to send
//! again.

mod connection;
mod consumer;
mod dead_letter;
mod events;
mod format;
mod login;
mod pulls;
mod request;
mod streams;
mod subscription;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use bytes::Bytes;
use prometheus_client::{metrics::counter::Counter, registry::Registry};
use slipway_messages::{MAX_MESSAGE_BYTES, Message};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{NatsSettings, SecretUrl};
pub use connection::probe;
use connection::{Account, ConnectionState};
pub use consumer::{Consumer, Delivery};
pub use events::{Appended, Outgoing, Tail};
pub use format::FORMAT_HEADER;
use login::Login;
pub use streams::{EVENT_RETENTION, INTERNAL_STREAM, PARKED_STREAM};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Trying again later may work.
    #[error(
        "NATS at {url} is unavailable ({cause}); \
         check that it runs with JetStream, and that --nats-url and the login are right"
    )]
    Unavailable { url: SecretUrl, cause: String },
    #[error("a message of {0} bytes is over the limit of {MAX_MESSAGE_BYTES}")]
    TooLarge(usize),
    #[error("a message cannot be written as JSON")]
    Encode(#[from] serde_json::Error),
}

/// The process's connection to NATS. Clones are cheap.
#[derive(Clone)]
pub struct Bus(Arc<Shared>);

struct Shared {
    url: SecretUrl,
    internal: Account,
    /// The same connection, unless public subjects have an account of their own.
    public: Account,
    replicas: usize,
    state: Arc<ConnectionState>,
    restored: watch::Sender<()>,
    /// How many tabs go before the ids of the next events.
    id_indent: AtomicUsize,
    failures: Counter,
    unreadable: Counter,
}

impl Shared {
    fn account(&self, subject: &str) -> &Account {
        if subject.starts_with("slipway.internal.") { &self.internal } else { &self.public }
    }

    fn is_connected(&self) -> bool {
        self.internal.is_connected() && self.public.is_connected()
    }
}

impl Bus {
    /// Fails only on a malformed URL or file. A task recreates missing streams until `shutdown`.
    pub async fn connect(
        name: &str,
        settings: &NatsSettings,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Self> {
        let state = Arc::new(ConnectionState::default());
        let login = Login::internal(&settings.nats_url, &settings.files);
        let internal = connection::open(name, &login, state.clone()).await?;
        let public = match Login::public(settings) {
            Some(login) => connection::open(name, &login, state.clone()).await?,
            None => internal.clone(),
        };
        let bus = Self(Arc::new(Shared {
            url: settings.nats_url.clone(),
            internal,
            public,
            replicas: settings.nats_replicas.into(),
            state,
            restored: watch::Sender::new(()),
            id_indent: AtomicUsize::new(0),
            failures: Counter::default(),
            unreadable: Counter::default(),
        }));
        tokio::spawn(shutdown.run_until_cancelled_owned(streams::maintain(bus.clone())));
        Ok(bus)
    }

    /// Changes when the streams become ready: after each connection, the first included, and after
    /// a stream is recreated. Earlier messages may be lost, so send them again.
    pub fn restored(&self) -> watch::Receiver<()> {
        self.0.restored.subscribe()
    }

    /// Fails if NATS is unreachable or the streams cannot be created. Does no I/O.
    pub fn check(&self) -> Result<(), Error> {
        self.0.state.outage().map_or(Ok(()), |cause| Err(self.unavailable(cause)))
    }

    /// Stores a message in its stream, and waits up to 5 s for JetStream's acknowledgement.
    pub async fn publish<M: Message>(&self, message: &M) -> Result<(), Error> {
        let payload = encode(message)?;
        let jetstream = &self.0.account(M::SUBJECTS).jetstream;
        let sent = jetstream.publish_with_headers(message.subject(), format::headers(), payload);
        self.call(async { sent.await?.await }).await.map(drop)
    }

    /// Sends a message to the current subscribers. No stream keeps it.
    pub async fn send<M: Message>(&self, message: &M) -> Result<(), Error> {
        let client = &self.0.account(M::SUBJECTS).client;
        let payload = encode(message)?;
        self.call(client.publish_with_headers(message.subject(), format::headers(), payload)).await
    }

    pub(crate) fn register_metrics(&self, registry: &mut Registry) {
        let Shared { state, failures, unreadable, .. } = &*self.0;
        registry.register("bus_up", "1 while NATS and its streams are ready", state.up.clone());
        registry.register("bus_failures", "Calls to NATS that failed", failures.clone());
        registry.register("bus_unreadable", "Messages that could not be read", unreadable.clone());
    }

    /// Waits briefly for buffered messages to be sent.
    pub(crate) async fn flush(&self) {
        let _ = tokio::time::timeout(TIMEOUT / 5, self.call(self.0.internal.client.flush())).await;
    }

    /// Runs a request with a timeout. A failure triggers a check of the streams, which may be gone.
    async fn call<T, E: ToString>(
        &self,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Error> {
        let failure = if self.0.is_connected() {
            match tokio::time::timeout(TIMEOUT, request).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer in {TIMEOUT:?}"),
            }
        } else {
            self.0.state.outage().unwrap_or_else(|| "disconnected".to_owned())
        };
        self.0.failures.inc();
        self.0.state.check_streams.notify_one();
        Err(self.unavailable(failure))
    }

    fn unavailable(&self, cause: impl ToString) -> Error {
        Error::Unavailable { url: self.0.url.clone(), cause: cause.to_string() }
    }
}

fn encode(message: &impl Message) -> Result<Bytes, Error> {
    let payload = serde_json::to_vec(message)?;
    if payload.len() > MAX_MESSAGE_BYTES {
        return Err(Error::TooLarge(payload.len()));
    }
    Ok(payload.into())
}
