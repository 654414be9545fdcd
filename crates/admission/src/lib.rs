//! The admission service: queues, quotas and budgets, and a webhook that refuses bad manifests.
//! The webhook's listener also takes the `progress` of TrainJobs.
//!
//! `schedule` decides for one pool of queues. The [`QuotaCache`] keeps those pools in step with the
//! jobs and the ledger, and `service` connects it to NATS, Postgres and Kubernetes.
//!
//! A *claim* is the part of a job's status that holds its numbered *request* for quota and its
//! *grant*. The *ledger* is the table of all grants in Postgres. A *pool* is Kueue's cohort.

mod cache;
mod progress;
mod schedule;
mod service;
mod settings;
mod webhook;

use slipway_frameworks::Options;
use slipway_runtime::Context;

pub use cache::{Account, JobList, QuotaCache};
pub use settings::Settings;

/// Runs until shutdown. `options` must be those of the training service.
pub async fn run(
    context: Context,
    database: slipway_store::Settings,
    settings: Settings,
    options: Options,
) -> anyhow::Result<()> {
    let tracker =
        slipway_workloads::Tracker::new(slipway_reconcile::Kube::for_service(&context, 16).await?);
    let holder = slipway_workloads::Holder::new(
        &context,
        tracker.clone(),
        settings.workloads.clone(),
        settings.has_webhook(),
    )
    .await?;
    let webhook = webhook::run(&context, &settings, options, &holder);
    tokio::select! {
        result = async { tokio::try_join!(webhook, holder.run(), service::run(&context, &database)).map(drop) } => result,
        () = tracker.run(|| ()) => Ok(()),
    }
}
