//! The routes, their middleware and the OpenAPI document.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{DefaultBodyLimit, MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use prometheus_client::metrics::{
    family::Family,
    histogram::{Histogram, exponential_buckets},
};
use serde_json::value::RawValue;
use slipway_kinds::run;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};
use utoipa_axum::routes;

use crate::problem::Failure;
use crate::{
    Server, changes, code, erasure, jobs, lineage, logs, manifests, nodes, queues, replicas,
    rights, stats, stream, viewer,
};

/// Limits the time until the response headers. A streamed body has no limit.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_QUERY_BYTES: usize = 8192;
/// The same as the API server's limit.
const MAX_BODY_BYTES: usize = 3 << 20;

type LatencyHistograms = Family<[(&'static str, String); 2], Histogram, fn() -> Histogram>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Slipway", description = "Submit and change jobs, and read their history and live events."),
    components(schemas(slipway_messages::rest::Problem)),
    security(("kubernetesToken" = []))
)]
struct Document;

fn routes() -> (Router<Arc<Server>>, utoipa::openapi::OpenApi) {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(jobs::list_jobs, changes::submit_job))
        .routes(routes!(jobs::get_job, changes::delete_job))
        .routes(routes!(changes::suspend_job))
        .routes(routes!(changes::resume_job))
        .routes(routes!(changes::rerun_job))
        .routes(routes!(code::submit_run).layer(DefaultBodyLimit::max(run::MAX_BODY_BYTES)))
        .routes(routes!(code::get_code))
        .routes(routes!(erasure::erase_job))
        .routes(routes!(logs::list_job_logs))
        .routes(routes!(replicas::list_job_replicas))
        .routes(routes!(rights::get_job_rights))
        .routes(routes!(stats::get_stats))
        .routes(routes!(viewer::get_viewer))
        .routes(routes!(jobs::list_job_events))
        .routes(routes!(jobs::list_job_attempts))
        .routes(routes!(jobs::get_job_manifest))
        .routes(routes!(jobs::list_job_progress))
        .routes(routes!(lineage::get_lineage))
        .routes(routes!(lineage::get_image_lineage))
        .routes(routes!(lineage::list_build_runs))
        .routes(routes!(queues::list_queues))
        .routes(routes!(queues::get_usage))
        .routes(routes!(nodes::list_bad_nodes))
        .routes(routes!(stream::stream_events))
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("kubernetesToken", bearer);
    (router, document)
}

/// The OpenAPI document of the REST API, with the job kinds' schemas.
pub fn document() -> serde_json::Value {
    let mut document = serde_json::json!(routes().1);
    document["components"]["schemas"].as_object_mut().into_iter().for_each(manifests::add_to);
    document
}

/// The JSON Schema of a job's event.
pub fn event_schema() -> serde_json::Value {
    let moved = document().to_string().replace("#/components/schemas/", "#/$defs/");
    let document: serde_json::Value = serde_json::from_str(&moved).unwrap_or_default();
    let schemas = &document["components"]["schemas"];
    let mut schema = schemas["Event"].clone();
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "Slipway job event".into();
    for name in ["CauseCategory", "EventData", "Failure", "Phase"] {
        schema["$defs"][name] = schemas[name].clone();
    }
    schema
}

pub fn router(server: Arc<Server>) -> Router {
    let latencies: LatencyHistograms =
        Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 3.0, 9)));
    server.context.register_metric("http_request_seconds", "Time to reply", latencies.clone());
    // Kept serialized, which takes a tenth of the memory of a `Value`.
    let document = serde_json::value::to_raw_value(&document()).ok().map(Arc::<RawValue>::from);
    routes()
        .0
        .route("/openapi.json", get(async move || Json(document)))
        .merge(crate::dashboard::routes())
        .fallback(async || Failure::not_found("No such route; /openapi.json lists them."))
        .method_not_allowed_fallback(async || {
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "This route does not take that method.")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(axum::middleware::from_fn(crate::dashboard::refuse_writes_from_other_sites))
        .layer(from_fn_with_state(latencies, limit_and_measure))
        .with_state(server)
}

async fn limit_and_measure(
    State(latencies): State<LatencyHistograms>,
    request: Request,
    next: Next,
) -> Response {
    let route =
        request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned();
    let started = Instant::now();
    let response = if request.uri().query().is_some_and(|query| query.len() > MAX_QUERY_BYTES) {
        let detail = format!("The query is longer than {MAX_QUERY_BYTES} bytes.");
        Failure::new(StatusCode::URI_TOO_LONG, detail).into_response()
    } else {
        tokio::time::timeout(REPLY_TIMEOUT, next.run(request)).await.unwrap_or_else(|_| {
            let detail =
                format!("Postgres or Kubernetes gave no answer in {REPLY_TIMEOUT:?}; try again.");
            Failure::unavailable(detail).into_response()
        })
    };
    let labels = [("route", route), ("status", response.status().as_str().to_owned())];
    latencies.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_document_defines_every_schema_that_it_names() {
        let document = document();
        let json = document.to_string();
        let schemas = document["components"]["schemas"].as_object().unwrap();
        let named: Vec<_> = json.split("#/components/schemas/").skip(1).collect();
        assert!(!named.is_empty());
        for name in named.iter().filter_map(|rest| rest.split('"').next()) {
            assert!(schemas.contains_key(name), "{name} is not defined");
        }
    }
}
