//! Connecting, and knowing why we are not connected.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context as _, anyhow};
use async_nats::{Client, ConnectOptions, Event, ServerAddr, connection::State, jetstream};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;

use crate::SecretUrl;

/// Messages that may wait for a stalled connection: 64 MiB, if each is as large as can be.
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
pub(super) struct Link {
    pub up: Gauge,
    /// Asks for the streams to be checked now.
    pub wake: Notify,
    /// A connection was made since the streams were last found ready.
    pub reconnected: AtomicBool,
    cause: Mutex<Option<String>>,
}

impl Link {
    pub fn trouble(&self) -> Option<String> {
        let cause = || self.cause.lock().clone().unwrap_or_else(|| "still connecting".to_owned());
        (self.up.get() == 0).then(cause)
    }

    /// Returns whether it was down.
    pub fn mark_up(&self) -> bool {
        *self.cause.lock() = None;
        self.up.set(1) == 0
    }

    /// Logs each new cause once, however often we retry.
    pub fn mark_down(&self, url: &SecretUrl, cause: String) {
        self.up.set(0);
        if self.cause.lock().replace(cause.clone()).as_ref() != Some(&cause) {
            tracing::warn!(%url, cause, "NATS is unavailable; trying again until it is back");
        }
    }

    fn observe(&self, url: &SecretUrl, event: Event) {
        match event {
            Event::Connected => {
                self.reconnected.store(true, Ordering::SeqCst);
                self.wake.notify_one();
            }
            Event::Disconnected => self.mark_down(url, event.to_string()),
            Event::ClientError(error) => {
                let cause = error.to_string();
                self.mark_down(
                    url,
                    format!("cannot connect: {}", cause.trim_start_matches("nats: ")),
                );
            }
            other => tracing::warn!(event = %other, "NATS reports trouble"),
        }
    }
}

/// Returns at once, with a client that connects and reconnects for ever.
pub(super) async fn open(
    name: &str,
    (flag, url): (&str, &SecretUrl),
    authority: Option<&Path>,
    link: Arc<Link>,
) -> anyhow::Result<Account> {
    let (options, servers) = prepare(flag, url, authority)?;
    let shown = url.clone();
    let client = options
        .name(name)
        .retry_on_initial_connect()
        .max_reconnects(None)
        .client_capacity(MAX_UNSENT)
        .reconnect_delay_callback(reconnect_delay)
        // A connection that died without a word is noticed after a few missed pings.
        .ping_interval(Duration::from_secs(5))
        .event_callback(move |event| {
            link.observe(&shown, event);
            std::future::ready(())
        })
        .connect(servers)
        .await
        .map_err(|_| malformed(flag, url))?;
    Ok(Account { jetstream: jetstream::new(client.clone()), client })
}

/// Connects once, checks that the account has JetStream, and returns the server's version.
pub async fn probe(url: &SecretUrl, authority: Option<&Path>) -> anyhow::Result<String> {
    let (options, servers) = prepare("--nats-url", url, authority)?;
    let client = options.connect(servers).await.map_err(|error| anyhow!("{error}"))?;
    let reply = client.request("$JS.API.INFO", "".into()).await.context("JetStream is off")?;
    let reply: serde_json::Value = serde_json::from_slice(&reply.payload)?;
    anyhow::ensure!(reply["error"].is_null(), "{}", reply["error"]["description"]);
    Ok(client.server_info().version)
}

fn prepare(
    flag: &str,
    url: &SecretUrl,
    authority: Option<&Path>,
) -> anyhow::Result<(ConnectOptions, Vec<ServerAddr>)> {
    let servers = url.expose().split(',').map(|server| server.trim().parse());
    let servers: Vec<_> = servers.collect::<Result<_, _>>().map_err(|_| malformed(flag, url))?;
    let mut options = credentials(&servers);
    if let Some(file) = authority {
        std::fs::File::open(file)
            .with_context(|| format!("--nats-ca: cannot read {}", file.display()))?;
        options = options.add_root_certificates(file.to_owned()).require_tls(true);
    }
    Ok((options, servers))
}

fn malformed(flag: &str, url: &SecretUrl) -> anyhow::Error {
    anyhow!(
        "{flag}: {url} is not like nats://user:password@host:4222 \
         (percent-encode punctuation in a password)"
    )
}

/// The client takes no credentials from a URL by itself.
fn credentials(servers: &[ServerAddr]) -> ConnectOptions {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    match servers.iter().find_map(|server| Some((server.username()?, server.password()))) {
        Some((user, Some(password))) => {
            ConnectOptions::with_user_and_password(decode(user), decode(password))
        }
        Some((token, None)) => ConnectOptions::with_token(decode(token)),
        None => ConnectOptions::new(),
    }
}

fn reconnect_delay(attempts: usize) -> Duration {
    let step = 100 * attempts.saturating_sub(1).min(20) as u64;
    Duration::from_millis(fastrand::u64(step / 2..=step))
}
