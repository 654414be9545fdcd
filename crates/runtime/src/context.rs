use std::{sync::Arc, time::Duration};

use anyhow::Context as _;
use futures::FutureExt;
use prometheus_client::registry::Metric;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::health::Health;
use crate::lease::{Election, Term};
use crate::{Bus, Gauges, Settings};

/// A service's handle on its process. Clones are cheap.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    settings: Settings,
    shutdown: CancellationToken,
    health: Arc<Health>,
    bus: Bus,
    kube: OnceCell<kube::Client>,
    leaders: Gauges,
}

impl Context {
    /// A context with no telemetry, signals or port of its own; [`crate::Process`] adds those.
    /// It does not wait for NATS or Kubernetes.
    pub async fn new(name: &str, mut settings: Settings) -> anyhow::Result<Self> {
        crate::install_crypto();
        settings.namespaces.sort();
        settings.namespaces.dedup();
        let shutdown = CancellationToken::new();
        let health = Arc::new(Health::new());
        let bus = Bus::connect(name, &settings.nats, shutdown.clone()).await?;
        let leaders = Gauges::default();
        bus.register_metrics(&mut health.metrics.lock());
        health.metrics.lock().register("leader", "1 while this Lease is held", leaders.clone());
        let kube = OnceCell::new();
        Ok(Self(Arc::new(Shared { settings, shutdown, health, bus, kube, leaders })))
    }

    pub fn cluster_name(&self) -> &str {
        &self.0.settings.cluster_name
    }

    /// The namespaces that the process is confined to. Empty means the whole cluster.
    pub fn namespaces(&self) -> &[String] {
        &self.0.settings.namespaces
    }

    /// Whether `--observe` forbids every write to users' objects.
    pub fn only_observes(&self) -> bool {
        self.0.settings.observe
    }

    /// Whether to run a kind even while another operator for it is running.
    pub fn ignores_rivals(&self) -> bool {
        self.0.settings.ignore_rivals
    }

    /// Cancelled on SIGTERM or SIGINT, or when another service of the process fails.
    pub fn shutdown(&self) -> &CancellationToken {
        &self.0.shutdown
    }

    pub fn bus(&self) -> &Bus {
        &self.0.bus
    }

    /// The process's Kubernetes client. Fails only without a configuration, and makes no request.
    pub async fn kube(&self) -> anyhow::Result<kube::Client> {
        let client = self.0.kube.get_or_try_init(kube::Client::try_default).await;
        client.cloned().context("no Kubernetes configuration: set KUBECONFIG, or run in a pod")
    }

    /// Makes [`Self::kube`] return this client, in place of the environment's.
    pub fn set_kube(&self, client: kube::Client) -> anyhow::Result<()> {
        self.0.kube.set(client).ok().context("the Kubernetes client is already in use")
    }

    /// Serves a metric as `slipway_<name>`. A counter's name gets the suffix `_total`.
    pub fn register_metric(&self, name: &str, help: &str, metric: impl Metric) {
        self.0.health.metrics.lock().register(name, help, metric);
    }

    /// Registers a new counter, gauge or family as [`Self::register_metric`] does, and returns it.
    pub fn new_metric<M: Metric + Clone + Default>(&self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.register_metric(name, help, metric.clone());
        metric
    }

    /// `slipway_set_aside_objects`, by `kind`. The services of a process share it.
    pub fn set_aside(&self) -> &Gauges {
        &self.0.health.set_aside
    }

    /// Makes `/readyz` depend on `check`, whose error says what is wrong. It replaces an earlier
    /// check of the same name.
    pub fn ready_when<F>(&self, name: &str, check: impl Fn() -> F + Send + 'static)
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.0.health.checks.lock().insert(name.to_owned(), Box::new(move || check().boxed()));
    }

    /// Serves `routes` on the process's port, beside health and metrics.
    pub fn mount(&self, routes: axum::Router) -> anyhow::Result<()> {
        self.0.health.mounted.set(routes).ok().context("another service already serves routes")
    }

    /// Runs `work` only while this process holds the Lease `name`.
    ///
    /// When the Lease is lost or its renewal is late, the future is dropped, and `work` is called
    /// again for the next term. Returns on shutdown, or with the future's own result, and releases
    /// the Lease in both cases. Tasks that the future spawns must end with it or watch the [`Term`].
    pub async fn lead<F>(&self, name: &str, work: impl FnMut(Term) -> F) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let Shared { settings, shutdown, leaders, .. } = &*self.0;
        let client = self.kube().await?;
        let namespace = settings.lease_namespace.as_deref().unwrap_or(client.default_namespace());
        let api = kube::Api::namespaced(client.clone(), namespace);
        let duration = Duration::from_secs(settings.lease_seconds.into());
        Election::new(api, name, duration).run(shutdown, leaders, work).await
    }

    pub(crate) fn router(&self) -> axum::Router {
        self.0.health.clone().router()
    }
}
