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
        let name = |name: &str| format!("{service}_{name}");
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 8));
        let seconds = Family::new_with_constructor(histogram);
        context.register_metric(&name("pass_seconds"), "Time taken by one pass", seconds.clone());
        let dropped_help = "Kubernetes Events that were not written";
        Self {
            depth: context.new_metric(&name("backlog_depth"), "Objects waiting for their turn"),
            age: context.new_metric(&name("backlog_age_seconds"), "The longest present wait"),
            seconds,
            errors: context.new_metric(&name("pass_errors"), "Passes that failed"),
            unstored: context.new_metric(&name("unstored_reports"), "Reports not yet in history"),
            dropped_events: context.new_metric(&name("dropped_events"), dropped_help),
        }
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
