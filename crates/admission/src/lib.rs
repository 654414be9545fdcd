//! The admission service: queues, quotas and budgets, and a webhook that refuses bad manifests.
//!
//! `schedule` decides for one pool of queues. The [`Book`] keeps those pools in step with the jobs
//! and the ledger, and `service` connects it to NATS, Postgres and Kubernetes.

mod cache;
mod schedule;
mod service;
mod settings;
mod webhook;

use slipway_frameworks::Options;
use slipway_runtime::Context;

pub use cache::{Account, Book, Listing};
pub use settings::Settings;

/// Runs until shutdown. `options` must be those of the training service.
pub async fn run(
    context: Context,
    database: slipway_store::Settings,
    settings: Settings,
    options: Options,
) -> anyhow::Result<()> {
    let webhook = webhook::run(&context, &settings, options);
    tokio::try_join!(webhook, service::run(&context, &database)).map(drop)
}
