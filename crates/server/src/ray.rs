//! KubeRay's API, on the server's port.

use std::sync::Arc;

use slipway_ray_api::{Api, Authorizer, Settings};

use crate::Server;

/// The API's routes, and the task that fills its caches.
pub async fn start(
    server: &Server,
    settings: Settings,
) -> anyhow::Result<(axum::Router, impl Future<Output = ()> + use<>)> {
    let authorizer = server.reviews.clone().map(|reviews| reviews as Arc<dyn Authorizer>);
    // With authentication off, history needs no cluster.
    let api = if authorizer.is_none() && server.context.kube().await.is_err() {
        tracing::warn!("KubeRay's API is off: there is no Kubernetes configuration");
        None
    } else {
        Some(Api::new(&server.context, settings, authorizer).await?)
    };
    let routes = api.as_ref().map(Api::router).transpose()?.unwrap_or_default();
    Ok((routes, async move {
        match api {
            Some(api) => api.watch().await,
            None => std::future::pending().await,
        }
    }))
}
