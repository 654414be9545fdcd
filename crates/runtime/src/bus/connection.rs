//! Connects to NATS, and records the cause of an outage.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use async_nats::{Client, Event, connection::State, jetstream};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;

use super::login::Login;
use crate::{NatsFiles, SecretUrl};

/// How many messages are buffered while the connection stalls: at most 64 MiB.
const MAX_UNSENT: usize = 128;

/// A connection to one NATS account.
#[derive(Clone)]
pub(super) struct Account {
    pub client: Client,
    pub jetstream: jetstream::Context,
}

impl Account {
    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }
}

/// The state of the connection and of the streams behind it.
#[derive(Default)]
pub(super) struct ConnectionState {
    pub up: Gauge,
    /// Triggers an immediate check of the streams.
    pub check_streams: Notify,
    /// A connection was made since the streams were last found ready.
    pub reconnected: AtomicBool,
    /// The last two causes, newest last. The two accounts' connections may fail alternately.
    causes: Mutex<[Option<String>; 2]>,
}

impl ConnectionState {
    pub fn outage(&self) -> Option<String> {
        let cause =
            || self.causes.lock()[1].clone().unwrap_or_else(|| "still connecting".to_owned());
        (self.up.get() == 0).then(cause)
    }

    /// Returns whether it was down.
    pub fn mark_up(&self) -> bool {
        *self.causes.lock() = [None, None];
        self.up.set(1) == 0
    }

    /// Logs each new cause once, however often we retry.
    pub fn mark_down(&self, url: &SecretUrl, cause: String) {
        self.up.set(0);
        let mut causes = self.causes.lock();
        if !causes.iter().flatten().any(|known| *known == cause) {
            tracing::warn!(%url, cause, "NATS is unavailable; trying again until it is back");
        }
        if causes[1].as_ref() != Some(&cause) {
            *causes = [causes[1].take(), Some(cause)];
        }
    }

    fn observe(&self, login: &Login, event: Event) {
        match event {
            Event::Connected => {
                self.reconnected.store(true, Ordering::SeqCst);
                self.check_streams.notify_one();
            }
            Event::Disconnected => self.mark_down(&login.url, event.to_string()),
            Event::ClientError(error) => {
                let cause = match login.check_files() {
                    Ok(()) => error.to_string().trim_start_matches("nats: ").to_owned(),
                    Err(unusable) => format!("{unusable:#}"),
                };
                let account = if login.is_public { " to the public account" } else { "" };
                self.mark_down(&login.url, format!("cannot connect{account}: {cause}"));
            }
            other => tracing::warn!(event = %other, "NATS reports trouble"),
        }
    }
}

/// Returns at once, with a client that connects and reconnects for ever.
pub(super) async fn open(
    name: &str,
    login: &Login,
    state: Arc<ConnectionState>,
) -> anyhow::Result<Account> {
    let (options, servers) = login.options()?;
    let observed = login.clone();
    let client = options
        .name(name)
        .retry_on_initial_connect()
        .max_reconnects(None)
        .client_capacity(MAX_UNSENT)
        .reconnect_delay_callback(reconnect_delay)
        // A dead connection is detected after a few missed pings.
        .ping_interval(Duration::from_secs(5))
        .event_callback(move |event| {
            state.observe(&observed, event);
            std::future::ready(())
        })
        .connect(servers)
        .await
        .map_err(|_| login.malformed())?;
    Ok(Account { jetstream: jetstream::new(client.clone()), client })
}

/// Connects once, checks that the account has JetStream, and returns the server's version.
pub async fn probe(url: &SecretUrl, files: &NatsFiles) -> anyhow::Result<String> {
    let (options, servers) = Login::internal(url, files).options()?;
    let client = options.connect(servers).await.map_err(|error| anyhow!("{error}"))?;
    let reply = client.request("$JS.API.INFO", "".into()).await.context("JetStream is off")?;
    let reply: serde_json::Value = serde_json::from_slice(&reply.payload)?;
    anyhow::ensure!(reply["error"].is_null(), "{}", reply["error"]["description"]);
    Ok(client.server_info().version)
}

fn reconnect_delay(attempts: usize) -> Duration {
    let step = 100 * attempts.saturating_sub(1).min(20) as u64;
    Duration::from_millis(fastrand::u64(step / 2..=step))
}
