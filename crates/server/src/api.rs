//! The table of routes, and what wraps them all.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    extract::{MatchedPath, Request, State},
    http::StatusCode,
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use prometheus_client::metrics::{
    family::Family,
    histogram::{Histogram, exponential_buckets},
};
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Server, jobs, problem::Failure, stream};

/// Until the reply begins: a stream may then last as long as it likes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_QUERY_BYTES: usize = 8192;

type Timings = Family<[(&'static str, String); 2], Histogram, fn() -> Histogram>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Slipway", description = "The history and the live events of every job."),
    components(schemas(slipway_messages::rest::Problem)),
    security(("kubernetesToken" = []))
)]
struct Document;

fn routes() -> (Router<Arc<Server>>, utoipa::openapi::OpenApi) {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(jobs::list_jobs))
        .routes(routes!(jobs::get_job))
        .routes(routes!(jobs::list_job_events))
        .routes(routes!(jobs::list_job_attempts))
        .routes(routes!(jobs::get_job_manifest))
        .routes(routes!(stream::stream_events))
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("kubernetesToken", bearer);
    (router, document)
}

pub fn router(server: Arc<Server>) -> Router {
    let timings: Timings =
        Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 3.0, 9)));
    server.context.register_metric("http_request_seconds", "Time to reply", timings.clone());
    let (router, document) = routes();
    let document = Arc::new(document);
    router
        .route("/openapi.json", get(async move || Json(document)))
        .fallback(async || Failure::not_found("No such route; /openapi.json lists them."))
        .method_not_allowed_fallback(async || {
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "This route takes only GET.")
        })
        .layer(from_fn_with_state(timings, bound_and_time))
        .with_state(server)
}

async fn bound_and_time(State(timings): State<Timings>, request: Request, next: Next) -> Response {
    let route =
        request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned();
    let started = Instant::now();
    let response = if request.uri().query().is_some_and(|query| query.len() > MAX_QUERY_BYTES) {
        let detail = format!("The query is longer than {MAX_QUERY_BYTES} bytes.");
        Failure::new(StatusCode::URI_TOO_LONG, detail).into_response()
    } else {
        tokio::time::timeout(REPLY_TIMEOUT, next.run(request)).await.unwrap_or_else(|_| {
            let detail = format!("Postgres gave no answer in {REPLY_TIMEOUT:?}; try again.");
            Failure::unavailable(detail).into_response()
        })
    };
    let labels = [("route", route), ("status", response.status().as_str().to_owned())];
    timings.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_document_defines_every_schema_that_it_names() {
        let document = routes().1;
        let json = document.to_json().unwrap();
        let schemas = document.components.unwrap().schemas;
        let named: Vec<_> = json.split("#/components/schemas/").skip(1).collect();
        assert!(!named.is_empty());
        for name in named.iter().filter_map(|rest| rest.split('"').next()) {
            assert!(schemas.contains_key(name), "{name} is not defined");
        }
    }
}
