//! The metrics of the status service.

use prometheus_client::metrics::{
    counter::Counter,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};
use slipway_runtime::Context;

pub struct Metrics {
    pub messages: Counter,
    pub backlog: Gauge,
    pub batch_seconds: Histogram,
    pub write_failures: Counter,
    pub published: Counter,
    pub unpublished: Gauge,
    pub cut: Counter,
    pub set_aside: Counter,
}

impl Metrics {
    pub fn register(context: &Context) -> Self {
        let counter = |name, help| context.new_metric(name, help);
        let gauge = |name, help| context.new_metric(name, help);
        let batch_seconds = Histogram::new(exponential_buckets(0.001, 3.0, 9));
        context.register_metric("status_batch_seconds", "Time per write", batch_seconds.clone());
        Self {
            messages: counter("status_messages", "Messages written to history"),
            backlog: gauge("status_backlog", "Messages that waited behind the last batch"),
            batch_seconds,
            write_failures: counter("status_write_failures", "Writes to history that failed"),
            published: counter("outbox_published", "Events published"),
            unpublished: gauge("outbox_backlog", "Events in history that are not yet published"),
            cut: counter("outbox_cut", "Events that were published cut down"),
            set_aside: counter("outbox_set_aside", "Events in history that can never be published"),
        }
    }
}
