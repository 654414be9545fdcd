//! The validating webhook. It needs nothing but its certificate, and every replica serves it.

mod kinds;
mod review;
mod tls;

use std::sync::Arc;

use anyhow::Context as _;
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::Value;
use slipway_frameworks::Options;
use slipway_runtime::Context;

use crate::Settings;

/// The API server takes objects of up to 3 MiB, and an update's review holds two.
const MAX_REVIEW_BYTES: usize = 7 * 1024 * 1024;

pub async fn run(context: &Context, settings: &Settings, options: Options) -> anyhow::Result<()> {
    let stopped = context.shutdown().clone().cancelled_owned();
    let Some(directory) = &settings.webhook_cert_dir else {
        tracing::info!("the webhook is off, since --webhook-cert-dir is not set");
        stopped.await;
        return Ok(());
    };
    let address = settings.webhook_listen;
    let listener = tls::Listener::new(address, tls::Certificate::load(directory)?);
    let listener = listener.with_context(|| {
        format!("cannot listen on {address}; choose another address with --webhook-listen")
    })?;
    tracing::info!(%address, "serving the webhook");
    Ok(axum::serve(listener, router(options)).with_graceful_shutdown(stopped).await?)
}

fn router(options: Options) -> Router {
    Router::new()
        .route("/validate", post(validate))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(options))
}

async fn validate(
    State(options): State<Arc<Options>>,
    Json(review): Json<review::Review>,
) -> Json<Value> {
    Json(review.answer(&options))
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::http::{Request, StatusCode};
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn a_review_past_the_limit_is_refused() {
        let review = r#"{"request": {"uid": "a"}}"#;
        for (bytes, expected) in [
            (MAX_REVIEW_BYTES, StatusCode::OK),
            (MAX_REVIEW_BYTES + 1, StatusCode::PAYLOAD_TOO_LARGE),
        ] {
            let body = Body::from(review.to_owned() + &" ".repeat(bytes - review.len()));
            let request = Request::post("/validate").header("content-type", "application/json");
            let reply = router(Options::default()).oneshot(request.body(body).unwrap()).await;
            assert_eq!(reply.unwrap().status(), expected);
        }
    }
}
