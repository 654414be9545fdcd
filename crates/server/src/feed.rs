//! What the live streams share: the newest cursor, the count of open streams, and their memory.
//!
//! Streams read events from Postgres, so replay and live delivery are one path. NATS only says
//! when to look.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use futures::StreamExt;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use slipway_messages::event::Event;
use slipway_runtime::{Bus, Context};
use slipway_store::Store;
use tokio::sync::{Semaphore, watch};

use crate::problem::{Failure, Result};

const MAX_STREAMS: i64 = 2000;
const MAX_STREAMS_PER_CALLER: u32 = 200;
/// For the batches of all streams together.
const BUDGET_BYTES: usize = 32 << 20;
/// Leaves most of the connections to Postgres to the other routes.
const READS_AT_ONCE: usize = 3;
/// Covers events that NATS did not tell us about.
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub struct Feed {
    /// One permit is one byte.
    pub budget: Semaphore,
    pub reads: Semaphore,
    last_cursor: watch::Sender<i64>,
    callers: Arc<Mutex<HashMap<String, u32>>>,
    open: Gauge,
}

/// One open stream's place within the limits.
pub struct Seat {
    pub last_cursor: watch::Receiver<i64>,
    caller: String,
    callers: Arc<Mutex<HashMap<String, u32>>>,
    open: Gauge,
}

impl Feed {
    pub fn new(context: &Context) -> Self {
        let open = Gauge::default();
        context.register_metric("event_streams", "Open streams of events", open.clone());
        Self::counting(open)
    }

    fn counting(open: Gauge) -> Self {
        let (budget, reads) = (Semaphore::new(BUDGET_BYTES), Semaphore::new(READS_AT_ONCE));
        Self { budget, reads, last_cursor: watch::Sender::new(0), callers: Arc::default(), open }
    }

    /// Keeps the newest cursor current for as long as it is polled.
    pub async fn follow(&self, store: &Store, bus: &Bus) -> anyhow::Result<()> {
        let mut bursts = bus.subscribe::<Event>().await?.map(drop).ready_chunks(4096);
        while !matches!(tokio::time::timeout(LOOK_EVERY, bursts.next()).await, Ok(None)) {
            // A stream finds out about an outage by its own reads.
            if self.last_cursor.receiver_count() > 0
                && let Ok(cursor) = store.last_cursor().await
            {
                self.last_cursor.send_if_modified(|last| std::mem::replace(last, cursor) != cursor);
            }
        }
        anyhow::bail!("the connection to NATS was closed")
    }

    pub fn seat(&self, caller: &str) -> Result<Seat> {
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
        Ok(Seat {
            last_cursor: self.last_cursor.subscribe(),
            caller: caller.to_owned(),
            callers: self.callers.clone(),
            open: self.open.clone(),
        })
    }
}

impl Drop for Seat {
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
        let feed = Feed::counting(Gauge::default());
        let mut seats =
            Vec::from_iter((0..MAX_STREAMS_PER_CALLER).map(|_| feed.seat("a").unwrap()));
        assert!(feed.seat("a").is_err() && feed.seat("b").is_ok());
        seats.pop();
        assert!(feed.seat("a").is_ok());
        seats.clear();
        assert_eq!((feed.open.get(), feed.callers.lock().len()), (0, 0));
    }
}
