//! Why a report is not stored, as the Kubernetes `Status` that the protocol answers with.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use slipway_reconcile::ApiError;

use super::{TIMEOUT, body, rate};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("send the token in the file $KUBEFLOW_TRAINER_SERVER_TOKEN as a bearer token")]
    NoToken,
    #[error("the token has expired, or was not issued for this TrainJob")]
    BadToken,
    #[error("the token is not bound to a pod of this TrainJob")]
    NotItsPod,
    #[error("Slipway serves no such TrainJob")]
    NotServed,
    #[error("the TrainJob has ended, so its progress no longer changes")]
    Ended,
    #[error("a report may have at most {} bytes", body::MAX_BYTES)]
    TooLarge,
    #[error("{0}")]
    Invalid(String),
    #[error("a job may report {} times at once, and then every {:?}", rate::BURST, rate::INTERVAL)]
    TooOften,
    #[error("the report was not stored within {TIMEOUT:?}")]
    TimedOut,
    #[error("Kubernetes did not store the report; the log of Slipway's admission service says why")]
    Unavailable,
}

impl From<ApiError> for Refusal {
    /// The caller may be anyone, so the cause is only logged.
    fn from(error: ApiError) -> Self {
        tracing::warn!(%error, "cannot store a TrainJob's progress");
        Self::Unavailable
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (code, reason) = match self {
            Self::NoToken | Self::BadToken => (StatusCode::UNAUTHORIZED, "Unauthorized"),
            Self::NotItsPod => (StatusCode::FORBIDDEN, "Forbidden"),
            Self::NotServed => (StatusCode::NOT_FOUND, "NotFound"),
            Self::Ended => (StatusCode::CONFLICT, "Conflict"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge"),
            Self::Invalid(_) => (StatusCode::UNPROCESSABLE_ENTITY, "Invalid"),
            Self::TooOften => (StatusCode::TOO_MANY_REQUESTS, "TooManyRequests"),
            Self::TimedOut | Self::Unavailable => {
                (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable")
            }
        };
        let status = json!({
            "apiVersion": "v1", "kind": "Status", "status": "Failure",
            "code": code.as_u16(), "reason": reason, "message": self.to_string(),
        });
        let mut response = (code, Json(status)).into_response();
        if self == Self::TooOften {
            let seconds = HeaderValue::from(rate::INTERVAL.as_secs());
            response.headers_mut().insert(header::RETRY_AFTER, seconds);
        }
        response
    }
}
