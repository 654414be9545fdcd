//! The bearer token that the server checks with Kubernetes.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use futures::future::BoxFuture;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response};
use kube::client::middleware::AuthLayer;
use kube::client::{Body, ConfigExt};
use tower::{BoxError, Layer, ServiceExt};

use crate::Error;

/// Who calls the server. The default is anonymous, for a server that runs without authentication.
#[derive(Clone, Default)]
pub struct Credentials(Source);

#[derive(Clone, Default)]
enum Source {
    #[default]
    Anonymous,
    Token(HeaderValue),
    Kubeconfig(Arc<KubeconfigToken>),
}

struct KubeconfigToken {
    config: kube::Config,
    layer: Mutex<Arc<AuthLayer>>,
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
    /// renewed as it expires. A user with only a client certificate is anonymous.
    pub fn from_kubeconfig(config: &kube::Config) -> Result<Self, Error> {
        let layer = config.auth_layer().map_err(|error| Error::Token(error.into()))?;
        let Some(layer) = layer else { return Ok(Self::default()) };
        let token = KubeconfigToken { config: config.clone(), layer: Mutex::new(Arc::new(layer)) };
        Ok(Self(Source::Kubeconfig(Arc::new(token))))
    }

    /// After a 401, runs the plugin or reads the file again, because a token may be revoked early
    /// or have no stated expiry. Returns whether there may be a new token.
    pub(crate) fn renew(&self) -> Result<bool, Error> {
        let Source::Kubeconfig(source) = &self.0 else { return Ok(false) };
        let layer = source.config.auth_layer().map_err(|error| Error::Token(error.into()))?;
        let Some(layer) = layer else { return Ok(false) };
        *source.layer.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(layer);
        Ok(true)
    }

    pub(crate) async fn header(&self) -> Result<Option<HeaderValue>, Error> {
        let layer = match &self.0 {
            Source::Anonymous => return Ok(None),
            Source::Token(header) => return Ok(Some(header.clone())),
            Source::Kubeconfig(source) => {
                source.layer.lock().unwrap_or_else(PoisonError::into_inner).clone()
            }
        };
        let response = authorize(&layer).await;
        let header = response.map_err(Error::Token)?.into_body();
        // Basic authentication is dropped: a kubeconfig's password is only for the API server.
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
        // Its claims are {"exp":4102444800}, the year 2100.
        let id_token = "e30.eyJleHAiOjQxMDI0NDQ4MDB9.c2ln";
        let oidc = json!({"auth-provider": {"name": "oidc", "config": {"id-token": id_token}}});
        for (user, header) in [
            (json!({"token": "fixed"}), Some("Bearer fixed")),
            (json!({"tokenFile": file.path()}), Some("Bearer filed")),
            (oidc, Some(&*format!("Bearer {id_token}"))),
            (json!({"username": "a", "password": "b"}), None),
            (json!({"client-certificate": "a.crt", "client-key": "a.key"}), None),
        ] {
            assert_eq!(
                of_user(user).header().await.unwrap(),
                header.map(|it| HeaderValue::from_str(it).unwrap())
            );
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
