//! The process's one HTTP port: health, metrics, and the routes that a service mounts.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use prometheus_client::{encoding::text::encode, registry::Registry};
use tower::ServiceExt;

const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) type Check = Box<dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send>;

pub(crate) struct Health {
    pub metrics: Mutex<Registry>,
    pub checks: Mutex<BTreeMap<String, Check>>,
    pub mounted: OnceLock<Router>,
}

impl Health {
    pub fn new() -> Self {
        Self {
            metrics: Mutex::new(Registry::with_prefix("slipway")),
            checks: Mutex::default(),
            mounted: OnceLock::new(),
        }
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .fallback(mounted)
            .with_state(self)
    }
}

async fn ready(State(health): State<Arc<Health>>) -> (StatusCode, String) {
    let (names, checks): (Vec<_>, Vec<_>) = health
        .checks
        .lock()
        .iter()
        .map(|(name, check)| (name.clone(), tokio::time::timeout(CHECK_TIMEOUT, check())))
        .unzip();
    let mut status = StatusCode::OK;
    let mut lines = String::new();
    for (name, outcome) in names.iter().zip(join_all(checks).await) {
        let outcome = outcome.unwrap_or_else(|_| Err(format!("no answer in {CHECK_TIMEOUT:?}")));
        if outcome.is_err() {
            status = StatusCode::SERVICE_UNAVAILABLE;
        }
        lines += &format!("{name}: {}\n", outcome.err().as_deref().unwrap_or("ok"));
    }
    (status, lines)
}

async fn metrics(State(health): State<Arc<Health>>) -> Response {
    let mut text = String::new();
    match encode(&mut text, &health.metrics.lock()) {
        Ok(()) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

async fn mounted(State(health): State<Arc<Health>>, request: Request) -> Response {
    match health.mounted.get() {
        Some(routes) => routes.clone().oneshot(request).await.into_response(),
        None => {
            let hint = "This process has only /healthz, /readyz and /metrics. \
                        The API is served by `slipway serve server`.\n";
            (StatusCode::NOT_FOUND, hint).into_response()
        }
    }
}
