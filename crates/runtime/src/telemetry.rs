//! Structured logs and OTLP traces.

use std::{cell::Cell, io::IsTerminal, time::Duration};

use anyhow::{Context as _, anyhow, ensure};
use hyper_rustls::HttpsConnectorBuilder;
use opentelemetry::KeyValue;
use opentelemetry::trace::{
    SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, Tracer, TracerProvider,
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SdkTracerProvider};
use rustls::crypto::CryptoProvider;
use sha2::{Digest, Sha256};
use tonic::transport::{Channel, Endpoint};
use tracing::level_filters::LevelFilter;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{EnvFilter, filter::filter_fn, fmt, prelude::*};

use crate::{LogFormat, SecretUrl, Settings};

/// Libraries whose logs repeat ours, and kube's client, which warns with the whole of an answer
/// that it cannot parse. `--log-level` can turn them back on by name.
const QUIET: &str = "async_nats=off,sqlx=error,kube_client::client=error";
const EXPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// A span in the trace of the job with this UID. Logs inside it carry `uid` and `trace_id`.
///
/// The trace id is the UID without its dashes, so services join one trace with no propagation.
pub fn job_span(uid: &str, name: &'static str) -> tracing::Span {
    let trace_id = trace_id(uid);
    // At the highest level, so that no `--log-level` strips the ids from the lines that it keeps.
    let span = tracing::error_span!(parent: None, "job", otel.name = name, uid, %trace_id);
    let root = root_span_id(trace_id);
    let parent = SpanContext::new(trace_id, root, TraceFlags::SAMPLED, true, Default::default());
    // This fails only when traces are not exported.
    let _ = span.set_parent(opentelemetry::Context::new().with_remote_span_context(parent));
    span
}

/// Exports the root span of the job's trace, the parent of every [`job_span`]. Call it once per
/// job.
///
/// The span ends immediately, so that the trace of a long job can be viewed while the job runs.
pub fn begin_job_trace(uid: &str, name: String, created: jiff::Timestamp) {
    let tracer = opentelemetry::global::tracer("slipway");
    let root = tracer.span_builder(name).with_start_time(created);
    let root = root.with_attributes([KeyValue::new("uid", uid.to_owned())]);
    ROOT_OF.set(Some(trace_id(uid)));
    drop(root.start_with_context(&tracer, &opentelemetry::Context::new()));
    ROOT_OF.set(None);
}

thread_local! {
    /// The SDK lets only an id generator choose a span's ids.
    static ROOT_OF: Cell<Option<TraceId>> = const { Cell::new(None) };
}

#[derive(Debug, Default)]
struct Ids(RandomIdGenerator);

impl IdGenerator for Ids {
    fn new_trace_id(&self) -> TraceId {
        ROOT_OF.get().unwrap_or_else(|| self.0.new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        ROOT_OF.get().map_or_else(|| self.0.new_span_id(), root_span_id)
    }
}

fn root_span_id(trace: TraceId) -> SpanId {
    SpanId::from(u128::from_be_bytes(trace.to_bytes()) as u64 | 1)
}

fn trace_id(uid: &str) -> TraceId {
    let bytes = uuid::Uuid::try_parse(uid).map(uuid::Uuid::into_bytes).unwrap_or_else(|_| {
        let digest = Sha256::digest(uid);
        std::array::from_fn(|index| digest[index])
    });
    TraceId::from_bytes(bytes)
}

pub(crate) struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    pub fn install(service: &str, settings: &Settings) -> anyhow::Result<Self> {
        let endpoint = settings.otlp_endpoint.as_ref().filter(|url| !url.expose().is_empty());
        let provider =
            endpoint.map(|url| provider(url, service, &settings.cluster_name)).transpose()?;
        let traces = provider.as_ref().map(|provider| {
            opentelemetry::global::set_tracer_provider(provider.clone());
            tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("slipway"))
                .with_filter(filter_fn(|metadata| metadata.target().starts_with("slipway")))
        });
        let terminal = std::io::stderr().is_terminal();
        let logs = fmt::layer().with_writer(std::io::stderr).with_ansi(terminal);
        let logs = match (settings.log_format, terminal) {
            (LogFormat::Text, _) | (LogFormat::Auto, true) => logs.boxed(),
            _ => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let filter = log_filter(&settings.log_level)?;
        tracing_subscriber::registry().with(filter).with(logs).with(traces).try_init()?;
        Ok(Self(provider))
    }

    /// Sends the spans that are still buffered.
    pub async fn flush(self) {
        let Some(provider) = self.0 else { return };
        let flush = move || provider.shutdown_with_timeout(EXPORT_TIMEOUT);
        if let Ok(Err(error)) = tokio::task::spawn_blocking(flush).await {
            tracing::warn!(%error, "the last traces were not exported");
        }
    }
}

fn log_filter(level: &str) -> anyhow::Result<EnvFilter> {
    // tracing takes a mistyped level for the name of a target, and then logs nothing.
    for word in level.split(',').filter(|directive| !directive.contains('=')) {
        ensure!(
            word.parse::<LevelFilter>().is_ok(),
            "--log-level: {word:?} is not error, warn, info, debug, trace or TARGET=LEVEL"
        );
    }
    EnvFilter::builder().parse(format!("{QUIET},{level}")).context("--log-level is not valid")
}

fn provider(url: &SecretUrl, service: &str, cluster: &str) -> anyhow::Result<SdkTracerProvider> {
    let exporter = SpanExporter::builder().with_tonic().with_channel(channel(url)?);
    let exporter = exporter.with_timeout(EXPORT_TIMEOUT).build()?;
    let resource = Resource::builder()
        .with_service_name(service.to_owned())
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("k8s.cluster.name", cluster.to_owned()))
        .build();
    let provider = SdkTracerProvider::builder().with_id_generator(Ids::default());
    Ok(provider.with_batch_exporter(exporter).with_resource(resource).build())
}

fn channel(url: &SecretUrl) -> anyhow::Result<Channel> {
    // The cause is left out because it quotes the whole URL.
    let malformed = || anyhow!("--otlp-endpoint: {url} is not a URL like http://collector:4317");
    let endpoint = Endpoint::from_shared(url.expose().to_owned()).map_err(|_| malformed())?;
    let endpoint = endpoint.timeout(EXPORT_TIMEOUT);
    match endpoint.uri().scheme_str() {
        Some("http") => Ok(endpoint.connect_lazy()),
        Some("https") => {
            let tls = CryptoProvider::get_default().context("no TLS provider is installed")?;
            let roots = HttpsConnectorBuilder::new().with_provider_and_native_roots(tls.clone());
            let roots =
                roots.context("--otlp-endpoint: no authority is trusted; set SSL_CERT_FILE")?;
            Ok(endpoint.connect_with_connector_lazy(roots.https_only().enable_http2().build()))
        }
        _ => Err(malformed()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trace_id_follows_from_the_uid() {
        let id = trace_id("0b9f6c1e-52d4-4f0a-9c3b-7d1e2f3a4b5c");
        assert_eq!(id.to_string(), "0b9f6c1e52d44f0a9c3b7d1e2f3a4b5c");
        assert_ne!(trace_id("not a uuid"), trace_id("nor this"));
    }

    #[test]
    fn a_mistyped_level_is_refused() {
        assert!(log_filter("warn,slipway_status=debug").is_ok());
        assert!(log_filter("verbose").unwrap_err().to_string().contains("\"verbose\""));
    }
}
