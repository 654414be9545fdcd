//! Clients that give up on a server that does not answer.

use kube::client::Body;
use tower::BoxError;

use crate::eventually::PATIENCE;

/// For plain HTTP to the sandbox. A request fails unless it is complete in three minutes.
pub fn http() -> reqwest::Client {
    slipway_runtime::install_crypto();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE);
    client.build().expect("a plain client")
}

/// A request fails unless its answer begins in three minutes. A watch may then be quiet for ever.
pub(crate) fn kubernetes(config: kube::Config) -> kube::Result<kube::Client> {
    let namespace = config.default_namespace.clone();
    let patient = kube::Client::try_from(config)?;
    let send = move |request: http::Request<Body>| {
        let (patient, what) = (patient.clone(), format!("{} {}", request.method(), request.uri()));
        async move {
            let answer = tokio::time::timeout(PATIENCE, patient.send(request)).await;
            Ok::<_, BoxError>(answer.map_err(|_| format!("waited {PATIENCE:?} for {what}"))??)
        }
    };
    Ok(kube::Client::new(tower::service_fn(send), namespace))
}
