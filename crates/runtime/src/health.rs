//! The process's one HTTP port: health, metrics, and the routes that a service mounts.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tower::ServiceExt;

const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) type Check = Box<dyn Fn() -> BoxFuture<'static, Result<(), String>> + Send>;

/// Gauges with one label.
pub type Gauges = Family<[(&'static str, String); 1], Gauge>;

pub(crate) struct Health {
    pub metrics: Mutex<Registry>,
    pub checks: Mutex<BTreeMap<String, Check>>,
    pub mounted: OnceLock<Router>,
    pub set_aside: Gauges,
    ready: Gauges,
}

impl Health {
    pub fn new() -> Self {
        let mut metrics = Registry::with_prefix("slipway");
        let [set_aside, ready] = <[Gauges; 2]>::default();
        let help = "Objects that cannot be read, and are left alone";
        metrics.register("set_aside_objects", help, set_aside.clone());
        metrics.register("ready", "1 while this check of /readyz passes", ready.clone());
        let metrics = Mutex::new(metrics);
        Self { metrics, checks: Mutex::default(), mounted: OnceLock::new(), set_aside, ready }
    }

    /// The outcome of each check, or of `only` one, by its name.
    async fn check(&self, only: Option<&str>) -> Vec<(String, Result<(), String>)> {
        let run = |(name, check): (&String, &Check)| {
            let name = name.clone();
            let check = tokio::time::timeout(CHECK_TIMEOUT, check());
            let late = |_| Err(format!("no answer in {CHECK_TIMEOUT:?}"));
            async move { (name, check.await.unwrap_or_else(late)) }
        };
        let is_selected = |(name, _): &(&String, &Check)| only.is_none_or(|only| only == *name);
        let checks = Vec::from_iter(self.checks.lock().iter().filter(is_selected).map(run));
        join_all(checks).await
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/readyz/{check}", get(ready))
            .route("/metrics", get(metrics))
            .fallback(mounted)
            .with_state(self)
    }
}

async fn ready(
    State(health): State<Arc<Health>>,
    only: Option<Path<String>>,
) -> (StatusCode, String) {
    let outcomes = health.check(only.as_ref().map(|name| name.as_str())).await;
    if only.is_some() && outcomes.is_empty() {
        return (StatusCode::NOT_FOUND, "This process has no such check.\n".to_owned());
    }
    let mut status = StatusCode::OK;
    let mut lines = String::new();
    for (name, outcome) in outcomes {
        if outcome.is_err() {
            status = StatusCode::SERVICE_UNAVAILABLE;
        }
        lines += &format!("{name}: {}\n", outcome.err().as_deref().unwrap_or("ok"));
    }
    (status, lines)
}

async fn metrics(State(health): State<Arc<Health>>) -> Response {
    for (name, outcome) in health.check(None).await {
        health.ready.get_or_create(&[("check", name)]).set(outcome.is_ok().into());
    }
    let mut text = String::new();
    match encode(&mut text, &health.metrics.lock()) {
        Ok(()) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

async fn mounted(State(health): State<Arc<Health>>, request: Request) -> Response {
    let Some(routes) = health.mounted.get() else {
        let hint = "This process has only /healthz, /readyz and /metrics. \
                    The API is served by `slipway serve server`.\n";
        return (StatusCode::NOT_FOUND, hint).into_response();
    };
    routes.clone().oneshot(request).await.into_response()
}
