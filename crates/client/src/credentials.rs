//! The bearer token that the server checks with Kubernetes.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response};
use kube::client::middleware::AuthLayer;
use kube::client::{Body, ConfigExt};
use tower::{BoxError, Layer, ServiceExt};

use crate::Error;

/// Who calls the server. The default is nobody, for a server that runs without authentication.
#[derive(Clone, Default)]
pub struct Credentials(Source);

#[derive(Clone, Default)]
enum Source {
    #[default]
    Nobody,
    Token(HeaderValue),
    Kubeconfig(Arc<AuthLayer>),
}

impl Credentials {
    /// A fixed token that the Kubernetes API accepts.
    pub fn token(token: &str) -> Result<Self, Error> {
        let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| Error::Token("it holds characters that no token has".into()))?;
        header.set_sensitive(true);
        Ok(Self(Source::Token(header)))
    }

    /// The token of a kubeconfig's user: static, in a file, from an exec plugin or from OIDC. It is
    /// renewed as it expires. A user with only a client certificate counts as nobody.
    pub fn from_kubeconfig(config: &kube::Config) -> Result<Self, Error> {
        let layer = config.auth_layer().map_err(|error| Error::Token(error.into()))?;
        Ok(Self(layer.map_or(Source::Nobody, |layer| Source::Kubeconfig(Arc::new(layer)))))
    }

    pub(crate) async fn header(&self) -> Result<Option<HeaderValue>, Error> {
        let layer = match &self.0 {
            Source::Nobody => return Ok(None),
            Source::Token(header) => return Ok(Some(header.clone())),
            Source::Kubeconfig(layer) => layer,
        };
        let response = authorize(layer).await;
        let header = response.map_err(Error::Token)?.into_body();
        // A kubeconfig's password is for the API server alone.
        Ok(header.filter(|header| header.as_bytes().starts_with(b"Bearer ")))
    }
}

/// kube gives out its tokens only by adding them to a request. Without the box, the compiler cannot
/// tell that callers' futures are `Send`.
fn authorize(
    layer: &AuthLayer,
) -> BoxFuture<'static, Result<Response<Option<HeaderValue>>, BoxError>> {
    let take_header = tower::service_fn(|mut request: Request<Body>| {
        let header = request.headers_mut().remove(AUTHORIZATION);
        std::future::ready(Ok::<_, BoxError>(Response::new(header)))
    });
    Box::pin(layer.layer(take_header).oneshot(Request::new(Body::empty())))
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn of_user(user: Value) -> Credentials {
        let mut config = kube::Config::new(http::Uri::from_static("https://127.0.0.1:1"));
        config.auth_info = serde_json::from_value(user).unwrap();
        Credentials::from_kubeconfig(&config).unwrap()
    }

    #[tokio::test]
    async fn only_a_token_is_ever_sent() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "filed").unwrap();
        for (user, header) in [
            (json!({"token": "fixed"}), Some("Bearer fixed")),
            (json!({"tokenFile": file.path()}), Some("Bearer filed")),
            (json!({"username": "a", "password": "b"}), None),
            (json!({"client-certificate": "a.crt", "client-key": "a.key"}), None),
        ] {
            assert_eq!(of_user(user).header().await.unwrap(), header.map(HeaderValue::from_static));
        }
    }

    #[tokio::test]
    async fn a_plugin_is_asked_again_when_its_token_has_expired() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let issue = |token: &str| {
            let status = json!({"token": token, "expirationTimestamp": "2000-01-01T00:00:00Z"});
            std::fs::write(&file, json!({"status": status}).to_string()).unwrap();
        };
        issue("first");
        let credentials = of_user(json!({"exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "interactiveMode": "Never",
            "command": "cat",
            "args": [file.path()],
        }}));
        issue("second");
        assert_eq!(credentials.header().await.unwrap().unwrap(), "Bearer second");
    }
}
