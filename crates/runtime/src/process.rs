use std::{task::Poll, time::Duration};

use anyhow::{Context as _, anyhow};
use axum::serve::ListenerExt;
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinError, JoinSet};

use crate::{Context, Settings, telemetry::Telemetry};

/// Well inside the 30 s that Kubernetes waits before it kills a pod.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs services until a signal arrives or one of them ends.
pub struct Process {
    context: Context,
    telemetry: Telemetry,
    listener: TcpListener,
    signals: [Signal; 2],
    services: JoinSet<anyhow::Result<()>>,
}

impl Process {
    /// Sets up telemetry, signals and the port. `name` identifies the process in traces and to NATS.
    pub async fn start(name: &str, settings: Settings) -> anyhow::Result<Self> {
        crate::install_crypto();
        let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let telemetry = Telemetry::install(name, &settings)?;
        let listener = TcpListener::bind(settings.listen).await.with_context(|| {
            format!("cannot listen on {}; choose another address with --listen", settings.listen)
        })?;
        let version = env!("CARGO_PKG_VERSION");
        tracing::info!(process = name, version, address = %listener.local_addr()?, "listening");
        let context = Context::new(name, settings).await?;
        Ok(Self { context, telemetry, listener, signals, services: JoinSet::new() })
    }

    /// Starts a service. It is polled once before the port is served, so that `/readyz` includes
    /// the checks that the service registers before its first wait.
    pub async fn spawn<F>(&mut self, name: &'static str, run: impl FnOnce(Context) -> F)
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let mut service = Box::pin(run(self.context.clone()).map(move |end| end.context(name)));
        match futures::poll!(&mut service) {
            Poll::Ready(end) => self.services.spawn(async { end }),
            Poll::Pending => self.services.spawn(service),
        };
    }

    /// Returns once every service has stopped, with the first failure if there was one.
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { context, telemetry, listener, signals, mut services } = self;
        let [mut terminate, mut interrupt] = signals;
        let shutdown = context.shutdown().clone();
        let listener = listener.tap_io(|connection| {
            // Without this, a streamed event can wait for the previous one's acknowledgement.
            let _ = connection.set_nodelay(true);
        });
        let http = axum::serve(listener, context.router())
            .with_graceful_shutdown(shutdown.clone().cancelled_owned());
        let http = tokio::spawn(http.into_future());

        let mut outcome = tokio::select! {
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            Some(ended) = services.join_next() => flatten(ended),
        };
        tracing::info!("stopping");
        shutdown.cancel();
        let stop_services = async {
            let mut outcome = Ok(());
            while let Some(ended) = services.join_next().await {
                outcome = outcome.and(flatten(ended));
            }
            outcome
        };
        // An HTTP client that does not finish its request does not fail the shutdown.
        let (stopped, _) = tokio::join!(
            tokio::time::timeout(STOP_TIMEOUT, stop_services),
            tokio::time::timeout(STOP_TIMEOUT / 2, http),
        );
        let late = |_| Err(anyhow!("a service did not stop in {STOP_TIMEOUT:?}"));
        outcome = outcome.and(stopped.unwrap_or_else(late));
        context.bus().flush().await;
        telemetry.flush().await;
        outcome
    }
}

fn flatten(ended: Result<anyhow::Result<()>, JoinError>) -> anyhow::Result<()> {
    ended.context("a service panicked")?
}
