//! The leader's loop: it feeds the cache, stores the decisions, and only then publishes them.

mod cluster;
mod leftovers;
mod metering;
mod metrics;
mod nodes;
mod placeholders;
mod pods;
mod session;
mod status;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use slipway_messages::internal::Identity;
use slipway_reconcile::{Kube, Recorder};
use slipway_runtime::{Backoff, Context};
use slipway_store::{Store, key_text};
use slipway_workloads::{Ancestry, Tracker};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use self::metrics::Metrics;
use self::nodes::Nodes;
use self::pods::ActivePods;
use crate::cache::LackingPods;
use crate::hardware::Hardware;
use crate::settings::PlaceholderSettings;

const MAX_REQUESTS_IN_FLIGHT: usize = 16;
/// A failure after a session this long is a new one, so the back-off starts again.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(30);

struct Service {
    context: Context,
    store: Store,
    kube: Kube,
    tracker: Arc<Tracker>,
    nodes: Nodes,
    pods: ActivePods,
    placeholders: PlaceholderSettings,
    /// `None` until a session of this term knows them.
    lacking_pods: watch::Sender<Option<Vec<LackingPods>>>,
    /// A Queue or a namespace has changed. One is for the session, and one for the meter.
    reconfigured: Notify,
    coverage_changed: Notify,
    /// The meter, if it waits for Postgres or for the cut-over, may try again.
    ledger_ready: Notify,
    recorder: Recorder,
    hardware: Hardware,
    metrics: Metrics,
    /// Why this process cannot admit jobs, although it is the leader.
    not_ready_reason: watch::Sender<Option<String>>,
}

/// Clears `not_ready_reason` and the pods when the process stops leading.
struct TermGuard<'a>(&'a Service);

impl Drop for TermGuard<'_> {
    fn drop(&mut self) {
        self.0.not_ready_reason.send_replace(None);
        self.0.pods.reset();
        self.0.lacking_pods.send_replace(None);
    }
}

/// It runs the `tracker` too.
///
/// The webhook needs none of these readiness checks, so its Service uses `/readyz/webhook`.
pub async fn run(
    context: &Context,
    store: Store,
    tracker: Arc<Tracker>,
    hardware: Hardware,
    placeholders: PlaceholderSettings,
) -> anyhow::Result<()> {
    let bus = context.bus().clone();
    context.ready_when("nats", move || std::future::ready(bus.check().map_err(|e| e.to_string())));
    context.ready_when("queues", || std::future::ready(Err("starting".to_owned())));
    let kube = Kube::for_service(context, MAX_REQUESTS_IN_FLIGHT).await?;
    let shared_metrics = slipway_reconcile::Metrics::register(context, "admission");
    let recorder = Recorder::start(kube.client(), "admission", &shared_metrics);
    let service = Arc::new(Service {
        context: context.clone(),
        store,
        tracker,
        kube,
        nodes: Nodes::default(),
        pods: ActivePods::default(),
        placeholders,
        lacking_pods: watch::Sender::new(None),
        reconfigured: Notify::new(),
        coverage_changed: Notify::new(),
        ledger_ready: Notify::new(),
        recorder,
        hardware,
        metrics: Metrics::register(context),
        not_ready_reason: watch::Sender::new(None),
    });
    let checked = service.clone();
    context.ready_when("queues", move || std::future::ready(checked.readiness()));
    let on_change = || {
        service.reconfigured.notify_one();
        service.coverage_changed.notify_one();
    };
    tokio::select! {
        result = context.lead("slipway-admission", |_| Box::pin(service.lead())) => result,
        () = service.tracker.run(on_change) => Ok(()),
        () = service.nodes.watch(&service.kube) => Ok(()),
    }
}

impl Service {
    fn readiness(&self) -> Result<(), String> {
        self.tracker.queues.readiness()?;
        self.tracker.namespaces.readiness()?;
        self.not_ready_reason.borrow().clone().map_or(Ok(()), Err)
    }

    /// The top owner of a pod. Users write owner references, so each name is cut to fit an index.
    fn job_of(&self, Ancestry { top, namespace, namespace_uid, .. }: &Ancestry) -> Identity {
        Identity {
            cluster: self.context.cluster_name().to_owned(),
            namespace: namespace.clone(),
            namespace_uid: namespace_uid.clone(),
            name: key_text(&top.name),
            uid: key_text(&top.uid),
            api_version: key_text(&top.api_version),
            kind: key_text(&top.kind),
        }
    }

    fn covered_namespaces(&self) -> Vec<String> {
        let mut names = self.tracker.namespaces.names();
        names.retain(|name| self.tracker.coverage(name).default_queue().is_some());
        names
    }

    async fn lead(&self) -> anyhow::Result<()> {
        let _leading = TermGuard(self);
        self.not_ready_reason.send_replace(Some(
            "it has yet to read the Queues, ledger, nodes, jobs and pods".into(),
        ));
        tokio::join!(self.tracker.queues.synced_or_absent(), self.tracker.namespaces.synced());
        tokio::select! {
            result = self.admit() => result,
            never = Box::pin(metering::run(self)) => match never {},
            never = Box::pin(placeholders::run(self, &self.placeholders, self.lacking_pods.subscribe())) => {
                match never {}
            }
            never = Box::pin(self.hardware.lead(&self.kube, &self.store, &self.recorder)) => {
                match never {}
            }
        }
    }

    /// After any failure it starts again from the ledger and a fresh list of jobs.
    async fn admit(&self) -> anyhow::Result<()> {
        self.nodes.listed().await;
        let mut backoff = Backoff::default();
        loop {
            Box::pin(self.store.migrate_when_up()).await?;
            let started = Instant::now();
            let Err::<Infallible, _>(error) = Box::pin(session::run(self)).await;
            self.pods.send_all_again();
            tracing::warn!(%error, "nothing is admitted until the ledger has been read again");
            self.not_ready_reason.send_replace(Some(format!("nothing is admitted: {error}")));
            if started.elapsed() > BACKOFF_RESET_AFTER {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }
}

fn now() -> Timestamp {
    crate::meter::in_milliseconds(Timestamp::now())
}
