//! HTTP and Kubernetes clients with timeouts.

use kube::client::Body;
use tower::BoxError;

use crate::eventually::TIMEOUT;

/// For plain HTTP to the sandbox. A request fails unless it is complete in three minutes.
pub fn http() -> reqwest::Client {
    slipway_runtime::install_crypto();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT);
    client.build().expect("a plain client")
}

/// A request fails unless its response starts within three minutes. A watch may then stay idle.
pub(crate) fn kubernetes(config: kube::Config) -> kube::Result<kube::Client> {
    let namespace = config.default_namespace.clone();
    let inner = kube::Client::try_from(config)?;
    let send = move |request: http::Request<Body>| {
        let inner = inner.clone();
        let what = format!("{} {}", request.method(), request.uri());
        async move {
            let answer = tokio::time::timeout(TIMEOUT, inner.send(request)).await;
            Ok::<_, BoxError>(answer.map_err(|_| format!("waited {TIMEOUT:?} for {what}"))??)
        }
    };
    Ok(kube::Client::new(tower::service_fn(send), namespace))
}
