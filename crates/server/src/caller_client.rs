//! Requests to Kubernetes, made with the caller's own token.

use axum::http::{HeaderValue, Method, Request, StatusCode, header};
use kube::client::Body;
use kube::core::{ApiResource, DynamicObject, Resource};
use serde_json::Value;
use slipway_client::launch::warning;

use crate::problem::{Failure, Result};

/// A client without the server's own credentials, from which callers' clients are made.
pub struct AnonymousClient(kube::Client);

/// A client that authenticates as the caller.
pub struct CallerClient(pub kube::Client);

pub struct KubeResponse {
    pub object: Value,
    pub warnings: Vec<String>,
}

impl AnonymousClient {
    pub async fn connect() -> anyhow::Result<Self> {
        let mut config = kube::Config::infer().await?;
        config.auth_info = Default::default();
        Ok(Self(config.try_into()?))
    }

    pub fn with_token(&self, token: &str) -> Result<CallerClient> {
        let value = HeaderValue::from_str(&format!("Bearer {token}"));
        let mut value = value.map_err(|_| Failure::bad_request("The token is malformed."))?;
        value.set_sensitive(true);
        let anonymous = self.0.clone();
        let authorize = tower::service_fn(move |mut request: Request<Body>| {
            request.headers_mut().insert(header::AUTHORIZATION, value.clone());
            let anonymous = anonymous.clone();
            async move { anonymous.send(request).await }
        });
        Ok(CallerClient(kube::Client::new(authorize, "")))
    }
}

impl CallerClient {
    /// `rest` follows the path of the kind's objects in the namespace. A `PATCH` is a merge patch.
    pub async fn send(
        &self,
        method: Method,
        kind: &ApiResource,
        namespace: &str,
        rest: &str,
        body: &Value,
    ) -> Result<KubeResponse> {
        check_namespace(namespace)?;
        let format = if method == Method::PATCH { "merge-patch+json" } else { "json" };
        let request = Request::builder()
            .method(method)
            .uri(DynamicObject::url_path(kind, Some(namespace)) + rest)
            .header(header::CONTENT_TYPE, format!("application/{format}"))
            .body(Body::from(body.to_string().into_bytes()))
            .map_err(|error| Failure::bad_request(error.to_string()))?;
        let unreachable =
            |error| Failure::unavailable(format!("Kubernetes cannot be reached: {error}"));
        let (head, body) = self.0.send(request).await.map_err(unreachable)?.into_parts();
        let body = body.collect_bytes().await.map_err(unreachable)?;
        let object: Value = serde_json::from_slice(&body).unwrap_or_default();
        if !head.status.is_success() {
            let why = object["message"].as_str().unwrap_or("it gave no reason");
            let is_server_error = head.status.is_server_error();
            let status =
                if is_server_error { StatusCode::SERVICE_UNAVAILABLE } else { head.status };
            return Err(Failure::new(status, format!("Kubernetes refused: {why}")));
        }
        let warnings = head.headers.get_all(header::WARNING).iter().map(warning);
        Ok(KubeResponse { object, warnings: warnings.collect() })
    }
}

pub fn check_namespace(namespace: &str) -> Result<()> {
    if namespace.is_empty() || !fits_namespace_name(namespace) {
        let rule = "namespace must be from 1 to 63 lower-case letters, digits and '-'.";
        return Err(Failure::bad_request(rule));
    }
    Ok(())
}

/// Whether the name is short and plain enough for a namespace, and so safe in a URL.
pub fn fits_namespace_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    name.len() <= 63 && name.chars().all(is_plain)
}
