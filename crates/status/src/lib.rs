//! The status service: folds every kind's reports into one life cycle, writes history, and
//! publishes the public events.
//!
//! `consumer` reads batches from NATS, `batch` runs the pure `fold` over each inside one
//! transaction, and `publisher` sends the resulting events from the outbox. Replicas
//! coordinate through locks in Postgres, so the service needs nothing from Kubernetes.

mod batch;
mod consumer;
mod fold;
mod input;
mod limits;
mod losses;
mod metrics;
mod outcomes;
mod publisher;
mod retention;
mod sendable;

use slipway_runtime::Context;
use slipway_store::Store;
use tokio::sync::Notify;

use crate::consumer::Consumer;
use crate::metrics::Metrics;
use crate::publisher::Publisher;
use crate::retention::Retention;

/// The settings that only the status service has.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "status")]
pub struct Settings {
    /// How long history keeps a job after it is deleted from the cluster, such as 90d, or forever
    #[arg(long, env = "SLIPWAY_HISTORY_RETENTION", default_value = "365d", value_name = "TIME")]
    history_retention: Retention,
}

pub async fn run(
    context: Context,
    database: slipway_store::Settings,
    settings: Settings,
) -> anyhow::Result<()> {
    let store = &Store::for_service(&context, &database)?;
    let bus = context.bus().clone();
    context.ready_when("nats", move || std::future::ready(bus.check().map_err(|e| e.to_string())));
    let metrics = &Metrics::register(&context);
    let committed = &Notify::new();
    let stall = publisher::watch_for_stalls(&context);
    let work = async {
        store.migrate_when_up().await?;
        let consumer = Consumer { context: &context, store, metrics, committed };
        let publisher = Publisher { bus: context.bus(), store, metrics, committed, stall };
        tokio::join!(
            consumer.run(),
            publisher.run(),
            settings.history_retention.enforce(store),
            losses::roll_up(store),
            outcomes::answer_queries(&context, store)
        );
        Ok(())
    };
    // Stopping at any instant is safe: NATS redelivers what was not acknowledged.
    context.shutdown().run_until_cancelled(work).await.unwrap_or(Ok(()))
}
