//! The metrics that every reconciler shares, labelled by the queue that they measure.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use slipway_runtime::Context;

type Labels = [(&'static str, String); 1];
type Seconds = Gauge<f64, AtomicU64>;

#[derive(Clone)]
pub struct Metrics {
    depth: Family<Labels, Gauge>,
    age: Family<Labels, Seconds>,
    seconds: Family<Labels, Histogram>,
    errors: Family<Labels, Counter>,
    pub(crate) unstored: Gauge,
    pub(crate) dropped_events: Counter,
}

pub struct QueueMetrics {
    pub(crate) depth: Gauge,
    pub(crate) age: Seconds,
    pub(crate) seconds: Histogram,
    pub(crate) errors: Counter,
}

impl Metrics {
    /// Serves them as `slipway_<service>_<name>`.
    pub fn register(context: &Context, service: &str) -> Self {
        let metrics = Self {
            depth: Family::default(),
            age: Family::default(),
            seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 8))
            }),
            errors: Family::default(),
            unstored: Gauge::default(),
            dropped_events: Counter::default(),
        };
        let Self { depth, age, seconds, errors, unstored, dropped_events } = metrics.clone();
        let name = |name: &str| format!("{service}_{name}");
        context.register_metric(&name("backlog_depth"), "Objects waiting for their turn", depth);
        context.register_metric(&name("backlog_age_seconds"), "The longest present wait", age);
        context.register_metric(&name("pass_seconds"), "Time taken by one pass", seconds);
        context.register_metric(&name("pass_errors"), "Passes that failed", errors);
        context.register_metric(&name("unstored_reports"), "Reports not yet in history", unstored);
        let help = "Kubernetes Events that were not written";
        context.register_metric(&name("dropped_events"), help, dropped_events);
        metrics
    }

    pub fn queue(&self, name: &str) -> QueueMetrics {
        let labels = [("queue", name.to_owned())];
        QueueMetrics {
            depth: self.depth.get_or_create_owned(&labels),
            age: self.age.get_or_create_owned(&labels),
            seconds: self.seconds.get_or_create_owned(&labels),
            errors: self.errors.get_or_create_owned(&labels),
        }
    }
}
