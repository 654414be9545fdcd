//! Authenticates callers, and authorizes their reads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use http::{HeaderMap, header};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::core::ApiResource;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use slipway_reconcile::Key;
use tonic::Status;

use crate::store::Store;
use crate::upstream::{Objects, with_timeout};
use crate::{Result, check_name};

/// The lifetime of a service account's token. It is the shortest that Kubernetes allows.
const TOKEN_SECONDS: i64 = 600;
const TOKEN_REUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, clap::Args)]
#[group(id = "ray-api")]
#[command(next_help_heading = "KubeRay's API")]
pub struct Settings {
    /// A token for existing clients to share, in place of Kubernetes tokens of their own
    #[arg(long, env = "SLIPWAY_RAY_API_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    #[arg(requires = "ray_api_account", value_parser = hash_token)]
    ray_api_token: Option<[u8; 32]>,

    /// The service account whose rights that token has
    #[arg(long, env = "SLIPWAY_RAY_API_ACCOUNT", value_name = "NAMESPACE/NAME")]
    #[arg(requires = "ray_api_token", value_parser = account)]
    ray_api_account: Option<Key>,
}

/// Tokens are compared by hash, so that the time a comparison takes reveals nothing of the token.
fn hash_token(token: &str) -> Result<[u8; 32], &'static str> {
    let token = token.trim();
    if token.is_empty() { Err("it is empty") } else { Ok(Sha256::digest(token).into()) }
}

fn account(text: &str) -> Result<Key, &'static str> {
    let key = text.split_once('/').map(|(namespace, name)| Key::new(namespace, name));
    let is_name = |name: &str| check_name("", name).is_ok();
    key.filter(|it| is_name(&it.namespace) && is_name(&it.name)).ok_or("write it as NAMESPACE/NAME")
}

/// What the server provides for callers' Kubernetes tokens.
pub trait Authorizer: Send + Sync {
    /// Fails unless the token is valid and its user has that access.
    fn review<'a>(
        &'a self,
        token: &'a str,
        request: AccessRequest<'a>,
    ) -> BoxFuture<'a, Result<()>>;

    /// A client whose only credential is the token. `None` if no header can hold the token.
    fn client_for(&self, token: &str) -> Option<kube::Client>;
}

#[derive(Clone, Copy)]
pub struct AccessRequest<'a> {
    pub verb: &'a str,
    pub kind: &'a ApiResource,
    /// `None` means all namespaces.
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
}

/// The sender of one request. The API's operations are its methods.
pub struct Caller<'a> {
    pub store: &'a Store,
    pub auth: &'a Authenticator,
    /// A Kubernetes token, not yet checked. Empty when authentication is off.
    pub token: String,
}

impl Caller<'_> {
    /// Checks that the caller may get the named object or, with no name, list such objects.
    pub async fn review(
        &self,
        kind: &ApiResource,
        namespace: Option<&str>,
        name: Option<&str>,
    ) -> Result<()> {
        name.map_or(Ok(()), |name| check_name("name", name))?;
        namespace.map_or(Ok(()), |namespace| self.store.check_namespace(namespace))?;
        let Some(authorizer) = &self.auth.authorizer else { return Ok(()) };
        let verb = if name.is_some() { "get" } else { "list" };
        authorizer.review(&self.token, AccessRequest { verb, kind, namespace, name }).await
    }

    /// Its requests have the caller's token, or the process's own if authentication is off.
    pub fn objects(&self, kind: &ApiResource, namespace: &str) -> Result<Objects> {
        let client = match &self.auth.authorizer {
            Some(authorizer) => authorizer.client_for(&self.token),
            None => Some(self.auth.own_client.clone()),
        };
        let client = client.ok_or_else(|| Status::unauthenticated("the token is malformed"))?;
        Ok(Objects::new(client, kind, namespace))
    }
}

pub struct Authenticator {
    own_client: kube::Client,
    settings: Settings,
    authorizer: Option<Arc<dyn Authorizer>>,
    cached_token: Mutex<Option<(Instant, String)>>,
}

impl Authenticator {
    pub fn new(
        own_client: kube::Client,
        settings: Settings,
        authorizer: Option<Arc<dyn Authorizer>>,
    ) -> Self {
        Self { own_client, settings, authorizer, cached_token: Mutex::default() }
    }

    /// The Kubernetes token with which to act for the sender of these headers.
    pub async fn token(&self, headers: &HeaderMap) -> Result<String> {
        if self.authorizer.is_none() {
            return Ok(String::new());
        }
        let header = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let header = header.unwrap_or_default().trim();
        let bearer = slipway_runtime::bearer_token(header);
        // Clients of KubeRay's security proxy send the shared token with no `Bearer` scheme.
        let is_shared = |token: &str| hash_token(token).ok() == self.settings.ray_api_token;
        match &self.settings.ray_api_account {
            Some(account) if is_shared(header) || bearer.is_some_and(is_shared) => {
                self.service_account_token(account).await
            }
            _ => bearer.map(str::to_owned).ok_or_else(|| {
                Status::unauthenticated("send a Kubernetes token as `Authorization: Bearer TOKEN`")
            }),
        }
    }

    async fn service_account_token(&self, account: &Key) -> Result<String> {
        let cached = self.cached_token.lock().clone();
        if let Some((_, token)) = cached.filter(|(time, _)| time.elapsed() < TOKEN_REUSE) {
            return Ok(token);
        }
        let Key { namespace, name } = account;
        let mut request = TokenRequest::default();
        request.spec.expiration_seconds = Some(TOKEN_SECONDS);
        let options = PostParams::default();
        let accounts = kube::Api::<ServiceAccount>::namespaced(self.own_client.clone(), namespace);
        let response = with_timeout(accounts.create_token_request(name, &options, &request)).await;
        let response = response.map_err(|error| {
            Status::unavailable(format!("cannot get a token for {account}: {}", error.message()))
        })?;
        let token = response.status.map(|status| status.token).unwrap_or_default();
        *self.cached_token.lock() = Some((Instant::now(), token.clone()));
        Ok(token)
    }
}
