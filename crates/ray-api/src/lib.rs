//! KubeRay's API for Ray services and compute templates, over gRPC and REST.
//!
//! Reads come from watch caches, after an access review. Writes go to Kubernetes with the caller's
//! own token. Their responses are added to the caches, so that a caller reads its own writes.

mod caller;
mod convert;
mod grpc;
mod json;
mod rest;
mod services;
mod store;
mod templates;
mod upstream;

use std::sync::Arc;

use slipway_reconcile::Kube;
use slipway_runtime::Context;

pub use caller::{AccessRequest, Authorizer, Settings};
pub use tonic::{Code, Status};

use crate::caller::{Authenticator, Caller};
use crate::store::Store;

#[allow(clippy::all, clippy::unwrap_used, dead_code, reason = "generated")]
mod proto {
    tonic::include_proto!("proto");

    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}

/// The largest request that the Kubernetes API server accepts.
const MAX_REQUEST_BYTES: usize = 3 << 20;

type Result<T, E = Status> = std::result::Result<T, E>;

pub struct Api {
    auth: Authenticator,
    store: Store,
}

impl Api {
    /// With no authorizer, authentication is off, and every caller has the process's own
    /// permissions.
    pub async fn new(
        context: &Context,
        settings: Settings,
        authorizer: Option<Arc<dyn Authorizer>>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            auth: Authenticator::new(context.kube().await?, settings, authorizer),
            store: Store::new(Kube::for_service(context, 1).await?),
        }))
    }

    /// REST under `/apis/v1`, and gRPC with reflection.
    pub fn router(self: &Arc<Self>) -> anyhow::Result<axum::Router> {
        Ok(rest::router(self.clone()).merge(grpc::router(self.clone())?))
    }

    /// Runs the watches that fill the caches. It never returns.
    pub async fn watch(&self) {
        self.store.watch().await;
    }

    async fn caller(&self, headers: &http::HeaderMap) -> Result<Caller<'_>> {
        Ok(Caller { store: &self.store, auth: &self.auth, token: self.auth.token(headers).await? })
    }
}

fn invalid(message: impl Into<String>) -> Status {
    Status::invalid_argument(message)
}

/// For an object that the request refers to, and is not about.
fn missing_is_invalid(error: Status) -> Status {
    if error.code() == Code::NotFound { invalid(error.message()) } else { error }
}

fn require(field: &str, value: &str) -> Result<()> {
    if value.is_empty() { Err(invalid(format!("{field} is required"))) } else { Ok(()) }
}

/// Names become parts of URLs, so only valid Kubernetes names are accepted.
fn check_name(field: &str, name: &str) -> Result<()> {
    require(field, name)?;
    if slipway_resources::ray::is_object_name(name) {
        return Ok(());
    }
    Err(invalid(format!("{field} must be up to 253 lower-case letters, digits, '-' and '.'")))
}

/// Checks that a field of the body equals the value in the request's path.
fn check_same(field: &str, in_body: &str, in_path: &str) -> Result<()> {
    if in_body == in_path {
        return Ok(());
    }
    Err(invalid(format!("the body's {field} must be {in_path:?}, as in the request")))
}
