//! The leader's loop: it feeds the book, stores what that decides, and only then publishes it.

mod cluster;
mod display;
mod metrics;
mod session;

use std::convert::Infallible;
use std::time::Duration;

use jiff::Timestamp;
use slipway_reconcile::{Cache, Kube, Namespaces, QueueView, Recorder};
use slipway_runtime::{Backoff, Context};
use slipway_store::Store;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::metrics::Metrics;

const MAX_REQUESTS_IN_FLIGHT: usize = 16;
/// A session that lasted this long did not fail for the reason that the one before it did.
const STEADY: Duration = Duration::from_secs(30);

struct Service {
    context: Context,
    store: Store,
    kube: Kube,
    queues: Cache<QueueView>,
    namespaces: Namespaces,
    /// A Queue or a namespace has changed.
    reconfigured: Notify,
    recorder: Recorder,
    metrics: Metrics,
}

/// Readiness does not follow Postgres or NATS: the webhook beside this needs neither.
pub async fn run(context: &Context, database: &slipway_store::Settings) -> anyhow::Result<()> {
    let kube = Kube::for_service(context, MAX_REQUESTS_IN_FLIGHT).await?;
    let shared_metrics = slipway_reconcile::Metrics::register(context, "admission");
    let (recorder, write_events) = Recorder::new(kube.clone(), "admission", &shared_metrics);
    let service = Service {
        context: context.clone(),
        store: Store::open(database, context.cluster_name())?,
        kube,
        queues: QueueView::cache(),
        namespaces: Namespaces::default(),
        reconfigured: Notify::new(),
        recorder,
        metrics: Metrics::register(context),
    };
    let Service { kube, queues, namespaces, reconfigured, .. } = &service;
    tokio::select! {
        result = context.lead("slipway-admission", |_| service.lead()) => result,
        () = queues.follow(kube, "", |_| reconfigured.notify_one()) => Ok(()),
        () = namespaces.follow_with(kube, |_| reconfigured.notify_one()) => Ok(()),
        () = write_events => Ok(()),
    }
}

impl Service {
    /// After any failure it starts again from the ledger and a fresh list of jobs.
    async fn lead(&self) -> anyhow::Result<()> {
        tokio::join!(self.queues.known(), self.namespaces.synced());
        let mut backoff = Backoff::default();
        loop {
            self.store.migrate_when_up().await?;
            let started = Instant::now();
            let Err::<Infallible, _>(error) = session::run(self).await;
            tracing::warn!(%error, "nothing is admitted until the ledger has been read again");
            if started.elapsed() > STEADY {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }
}

/// In milliseconds, which the ledger and a job's status both keep exactly.
fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}
