//! Requests to Kubernetes, made as the caller.

use std::time::Duration;

use http::{Method, header};
use kube::core::{ApiResource, DynamicObject, Resource};
use serde_json::Value;
use slipway_resources::json::Lenient;
use tonic::{Code, Status};

use crate::{Result, invalid, missing_is_invalid};

/// Shorter than the server's response timeout, so that the caller learns the cause.
const TIMEOUT: Duration = Duration::from_secs(25);

/// The objects of one kind in one namespace. Names must have been checked.
pub struct Objects {
    client: kube::Client,
    path: String,
}

impl Objects {
    pub fn new(client: kube::Client, kind: &ApiResource, namespace: &str) -> Self {
        Self { client, path: DynamicObject::url_path(kind, Some(namespace)) }
    }

    pub async fn get(&self, name: &str) -> Result<Option<Lenient<Value>>> {
        match self.send(Method::GET, &format!("/{name}"), None).await {
            Err(error) if error.code() == Code::NotFound => Ok(None),
            response => response.map(Some),
        }
    }

    pub async fn create(&self, object: &Value) -> Result<Value> {
        let response = self.send(Method::POST, "?fieldManager=slipway-api", Some(object)).await;
        // A 404 from a create means that the namespace or the CRD is missing.
        Ok(response.map_err(missing_is_invalid)?.object)
    }

    pub async fn replace(&self, name: &str, object: &Value) -> Result<Value> {
        let rest = format!("/{name}?fieldManager=slipway-api");
        Ok(self.send(Method::PUT, &rest, Some(object)).await?.object)
    }

    /// Deletes the object with that UID. Returns the object if finalizers delay its removal.
    pub async fn delete(&self, name: &str, uid: &str) -> Result<Option<Value>> {
        let options =
            serde_json::json!({"preconditions": {"uid": uid}, "propagationPolicy": "Background"});
        let response = self.send(Method::DELETE, &format!("/{name}"), Some(&options)).await?;
        Ok(response["metadata"]["finalizers"][0].is_string().then_some(response.object))
    }

    async fn send(
        &self,
        method: Method,
        rest: &str,
        body: Option<&Value>,
    ) -> Result<Lenient<Value>> {
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{}{rest}", self.path))
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.map(Value::to_string).unwrap_or_default().into_bytes());
        let request = request.map_err(|error| invalid(error.to_string()))?;
        with_timeout(self.client.request(request)).await
    }
}

pub async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let late = |_| Status::deadline_exceeded(format!("Kubernetes gave no answer in {TIMEOUT:?}"));
    let refusal = match tokio::time::timeout(TIMEOUT, request).await.map_err(late)? {
        Ok(response) => return Ok(response),
        Err(kube::Error::Api(refusal)) => refusal,
        Err(error) => return Err(Status::unavailable(format!("cannot reach Kubernetes: {error}"))),
    };
    let code = match refusal.code {
        400 | 413 | 422 => Code::InvalidArgument,
        401 => return Err(Status::unauthenticated("Kubernetes does not accept this token")),
        403 => Code::PermissionDenied,
        404 => Code::NotFound,
        409 if refusal.is_already_exists() => Code::AlreadyExists,
        409 => Code::Aborted,
        429 => Code::ResourceExhausted,
        _ => Code::Unavailable,
    };
    Err(Status::new(code, refusal.message))
}
