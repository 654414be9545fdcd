//! Errors, as `application/problem+json`.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use slipway_messages::rest::Problem;
use utoipa::openapi::{self, Content, Ref, RefOr, ResponseBuilder};

const CONTENT_TYPE: &str = "application/problem+json";

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    status: StatusCode,
    detail: String,
}

impl Failure {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into() }
    }

    pub fn bad_request(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, detail)
    }

    pub fn conflict(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, detail)
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    pub fn unavailable(detail: impl ToString) -> Self {
        let detail = detail.to_string();
        tracing::warn!(detail, "cannot answer a request");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn into_problem(self) -> Problem {
        let title = self.status.canonical_reason().unwrap_or_default().to_owned();
        Problem { status: self.status.as_u16(), title, detail: self.detail }
    }
}

impl From<slipway_store::Error> for Failure {
    fn from(error: slipway_store::Error) -> Self {
        match error {
            slipway_store::Error::Refused(_) => Self::bad_request(error.to_string()),
            _ => Self::unavailable(error),
        }
    }
}

/// For a request that was made with the caller's token.
impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(refusal) = error else {
            return Self::unavailable(format!("Kubernetes cannot be reached: {error}"));
        };
        let status = StatusCode::from_u16(refusal.code).ok().filter(StatusCode::is_client_error);
        let detail = format!("Kubernetes refused: {}", refusal.message);
        Self::new(status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE), detail)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = self.status;
        let content_type = [(header::CONTENT_TYPE, CONTENT_TYPE)];
        let mut response = (status, content_type, Json(self.into_problem())).into_response();
        let (name, value) = match status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                (header::RETRY_AFTER, "2")
            }
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl utoipa::IntoResponses for Failure {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let problem = ResponseBuilder::new()
            .description("What went wrong, and what to do about it")
            .content(CONTENT_TYPE, Content::new(Some(Ref::from_schema_name("Problem"))));
        BTreeMap::from([("default".to_owned(), problem.build().into())])
    }
}

/// Like axum's `Query` extractor, but its rejection is a [`Failure`].
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| Failure::bad_request(error.body_text()))
    }
}
