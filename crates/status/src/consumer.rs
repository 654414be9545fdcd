//! Reads messages from NATS into history. A message is acknowledged only once it is stored, or
//! parked: moved aside because it can never be stored.

use std::time::{Duration, Instant};

use slipway_runtime::bus::Delivery;
use slipway_runtime::{Backoff, Context, begin_job_trace, job_span};
use slipway_store::{Error, Store};
use tokio::sync::Notify;

use crate::batch::{self, Written};
use crate::input::Input;
use crate::metrics::Metrics;

/// While several jobs change at once, transactions begin at least this far apart: one for twenty
/// reports costs Postgres little more than one for a single report.
const BUSY_PERIOD: Duration = Duration::from_millis(40);
/// They also take no more than a part of the time, unless that would delay reports for long.
const PERIOD_PER_WRITE: u32 = 6;
const LONGEST_PERIOD: Duration = Duration::from_millis(250);

pub struct Consumer<'a> {
    pub context: &'a Context,
    pub store: &'a Store,
    pub metrics: &'a Metrics,
    pub committed: &'a Notify,
}

impl Consumer<'_> {
    pub async fn run(&self) {
        let mut subscription = self.context.bus().consumer("status");
        loop {
            let deliveries = subscription.next_batch().await;
            let began = Instant::now();
            let backlog = deliveries.last().map_or(0, Delivery::backlog);
            self.metrics.backlog.set(backlog.cast_signed());
            let mut readable = Vec::new();
            for delivery in deliveries {
                match Input::read(&delivery, self.context.cluster_name()) {
                    // Left unacknowledged, so that it is redelivered after any earlier report that
                    // a killed process had fetched. That report may hold a deleted job's outcome.
                    Ok(Input::Inventory(_)) if delivery.is_first_delivery() => {}
                    Ok(input) => readable.push((input, delivery)),
                    Err(cause) => warn_on_error(delivery.park(&cause).await),
                }
            }
            self.write_or_park(&readable).await;
            let mut uids = readable.iter().filter_map(|(input, _)| input.uid());
            if backlog == 0 && uids.next().is_some_and(|first| uids.any(|uid| uid != first)) {
                let period =
                    (began.elapsed() * PERIOD_PER_WRITE).clamp(BUSY_PERIOD, LONGEST_PERIOD);
                tokio::time::sleep_until((began + period).into()).await;
            }
        }
    }

    /// Writes a batch. If Postgres refuses it, bisects it to find the bad message, and parks that.
    async fn write_or_park(&self, batch: &[(Input, Delivery)]) {
        let mut parts = vec![batch];
        while let Some(part) = parts.pop() {
            let inputs: Vec<_> = part.iter().map(|(input, _)| input).collect();
            match (self.write(&inputs).await, part) {
                (Ok(written), _) => warn_on_error(self.confirm(&written, part).await),
                (Err(cause), [(_, alone)]) => warn_on_error(alone.park(&cause).await),
                (Err(_), _) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
            }
        }
    }

    /// Retries while Postgres is unavailable. An error means that Postgres refused the values.
    async fn write(&self, inputs: &[&Input]) -> Result<Written, String> {
        if inputs.is_empty() {
            return Ok(Written::default());
        }
        let uids = inputs.iter().filter_map(|input| input.uid());
        let _spans: Vec<_> = uids.map(|uid| job_span(uid, "store")).collect();
        let mut backoff = Backoff::default();
        loop {
            let started = Instant::now();
            match batch::write(self.store, inputs).await {
                Ok(written) => {
                    self.metrics.batch_seconds.observe(started.elapsed().as_secs_f64());
                    self.metrics.messages.inc_by(inputs.len() as u64);
                    return Ok(written);
                }
                Err(refusal @ Error::Refused(_)) => return Err(refusal.to_string()),
                Err(error) => tracing::warn!(%error, "cannot write history; trying again"),
            }
            self.metrics.write_failures.inc();
            backoff.wait().await;
        }
    }

    async fn confirm(&self, written: &Written, batch: &[(Input, Delivery)]) -> BusResult {
        if !written.events.is_empty() {
            self.committed.notify_one();
        }
        for event in &written.events {
            let job = &event.subject;
            let sequence = event.data.sequence;
            if sequence == 1 {
                begin_job_trace(&event.data.uid, job.clone(), event.time);
            }
            job_span(&event.data.uid, "event")
                .in_scope(|| tracing::info!(job, event = event.name(), sequence, "recorded"));
        }
        for stored in &written.stored {
            self.context.bus().send(stored).await?;
        }
        for (_, delivery) in batch {
            delivery.ack().await?;
        }
        Ok(())
    }
}

type BusResult = Result<(), slipway_runtime::bus::Error>;

/// NATS redelivers a message that was not acknowledged, so a failure is only logged.
fn warn_on_error(outcome: BusResult) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "cannot acknowledge; the messages will come again");
    }
}
