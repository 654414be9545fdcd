//! What the live streams share: the newest cursor, the count of open streams, and their memory.
//!
//! Streams read events from Postgres, so replay and live delivery are one path. NATS only signals
//! when to read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use futures::StreamExt;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use slipway_messages::event::Event;
use slipway_runtime::Bus;
use slipway_store::Store;
use tokio::sync::{Semaphore, watch};

use crate::problem::{Failure, Result};

const MAX_STREAMS: i64 = 2000;
const MAX_STREAMS_PER_CALLER: u32 = 200;
/// The memory for the batches of all streams together.
const BUDGET_BYTES: usize = 32 << 20;
/// Leaves most of the connections to Postgres to the other routes.
const MAX_CONCURRENT_READS: usize = 3;
/// Polling finds the events whose NATS message was missed.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Feed {
    /// One permit is one byte.
    pub budget: Semaphore,
    pub reads: Semaphore,
    last_cursor: watch::Sender<i64>,
    callers: Arc<Mutex<HashMap<String, u32>>>,
    open: Gauge,
}

/// Counts one open stream against the limits, until it is dropped.
pub struct StreamPermit {
    pub last_cursor: watch::Receiver<i64>,
    caller: String,
    callers: Arc<Mutex<HashMap<String, u32>>>,
    open: Gauge,
}

impl Feed {
    /// `open` is the gauge in which the open streams are counted.
    pub fn new(open: Gauge) -> Self {
        let budget = Semaphore::new(BUDGET_BYTES);
        let reads = Semaphore::new(MAX_CONCURRENT_READS);
        Self { budget, reads, last_cursor: watch::Sender::new(0), callers: Arc::default(), open }
    }

    /// Keeps the newest cursor current for as long as it is polled.
    pub async fn follow(&self, store: &Store, bus: &Bus) -> anyhow::Result<()> {
        let mut bursts = bus.subscribe::<Event>().await?.map(drop).ready_chunks(4096);
        while !matches!(tokio::time::timeout(POLL_INTERVAL, bursts.next()).await, Ok(None)) {
            // An error is ignored: each stream detects an outage by its own reads.
            if self.last_cursor.receiver_count() > 0
                && let Ok(cursor) = store.last_cursor().await
            {
                self.last_cursor.send_if_modified(|last| std::mem::replace(last, cursor) != cursor);
            }
        }
        anyhow::bail!("the connection to NATS was closed")
    }

    pub fn acquire(&self, caller: &str) -> Result<StreamPermit> {
        let mut callers = self.callers.lock();
        if self.open.get() >= MAX_STREAMS || callers.get(caller) >= Some(&MAX_STREAMS_PER_CALLER) {
            let detail = format!(
                "A server holds at most {MAX_STREAMS_PER_CALLER} streams for one caller and \
                 {MAX_STREAMS} in all. Close some, or use one stream with a wider filter."
            );
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, detail));
        }
        *callers.entry(caller.to_owned()).or_default() += 1;
        self.open.inc();
        Ok(StreamPermit {
            last_cursor: self.last_cursor.subscribe(),
            caller: caller.to_owned(),
            callers: self.callers.clone(),
            open: self.open.clone(),
        })
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.open.dec();
        let mut callers = self.callers.lock();
        match callers.get_mut(&self.caller) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(callers.remove(&self.caller)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_caller_cannot_take_every_stream() {
        let feed = Feed::new(Gauge::default());
        let mut permits =
            Vec::from_iter((0..MAX_STREAMS_PER_CALLER).map(|_| feed.acquire("a").unwrap()));
        assert!(feed.acquire("a").is_err() && feed.acquire("b").is_ok());
        permits.pop();
        assert!(feed.acquire("a").is_ok());
        permits.clear();
        assert_eq!((feed.open.get(), feed.callers.lock().len()), (0, 0));
    }
}
