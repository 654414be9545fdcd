//! The leader's loop: it feeds the cache, stores the decisions, and only then publishes them.

mod cluster;
mod metrics;
mod session;
mod status;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use slipway_reconcile::{Cache, Kube, Namespaces, QueueView, Recorder};
use slipway_runtime::{Backoff, Context};
use slipway_store::Store;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use self::metrics::Metrics;

const MAX_REQUESTS_IN_FLIGHT: usize = 16;
/// A failure after a session this long is a new one, so the back-off starts again.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(30);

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
    /// Why this process cannot admit jobs, although it is the leader.
    not_ready_reason: watch::Sender<Option<String>>,
}

/// Clears `not_ready_reason` when the process stops leading.
struct TermGuard<'a>(&'a Service);

impl Drop for TermGuard<'_> {
    fn drop(&mut self) {
        self.0.not_ready_reason.send_replace(None);
    }
}

/// The webhook needs none of these readiness checks, so its Service uses `/readyz/webhook`.
pub async fn run(context: &Context, database: &slipway_store::Settings) -> anyhow::Result<()> {
    let store = Store::for_service(context, database)?;
    let bus = context.bus().clone();
    context.ready_when("nats", move || std::future::ready(bus.check().map_err(|e| e.to_string())));
    context.ready_when("queues", || std::future::ready(Err("starting".to_owned())));
    let kube = Kube::for_service(context, MAX_REQUESTS_IN_FLIGHT).await?;
    let shared_metrics = slipway_reconcile::Metrics::register(context, "admission");
    let recorder = Recorder::start(kube.client(), "admission", &shared_metrics);
    let service = Arc::new(Service {
        context: context.clone(),
        store,
        kube,
        queues: QueueView::cache(),
        namespaces: Namespaces::default(),
        reconfigured: Notify::new(),
        recorder,
        metrics: Metrics::register(context),
        not_ready_reason: watch::Sender::new(None),
    });
    let checked = service.clone();
    context.ready_when("queues", move || std::future::ready(checked.readiness()));
    let Service { kube, queues, namespaces, reconfigured, .. } = &*service;
    tokio::select! {
        result = context.lead("slipway-admission", |_| Box::pin(service.lead())) => result,
        () = queues.watch(kube, "", |_| reconfigured.notify_one()) => Ok(()),
        () = namespaces.watch(kube, |_| reconfigured.notify_one()) => Ok(()),
    }
}

impl Service {
    fn readiness(&self) -> Result<(), String> {
        self.queues.readiness()?;
        self.namespaces.readiness()?;
        self.not_ready_reason.borrow().clone().map_or(Ok(()), Err)
    }

    /// After any failure it starts again from the ledger and a fresh list of jobs.
    async fn lead(&self) -> anyhow::Result<()> {
        let _leading = TermGuard(self);
        self.not_ready_reason
            .send_replace(Some("it has yet to read the Queues, ledger and jobs".into()));
        tokio::join!(self.queues.synced_or_absent(), self.namespaces.synced());
        let mut backoff = Backoff::default();
        loop {
            Box::pin(self.store.migrate_when_up()).await?;
            let started = Instant::now();
            let Err::<Infallible, _>(error) = Box::pin(session::run(self)).await;
            tracing::warn!(%error, "nothing is admitted until the ledger has been read again");
            self.not_ready_reason.send_replace(Some(format!("nothing is admitted: {error}")));
            if started.elapsed() > BACKOFF_RESET_AFTER {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }
}

/// The time in whole milliseconds, which the ledger and a job's status both store exactly.
fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}
