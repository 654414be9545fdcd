//! Authenticates callers, and authorizes their reads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use http::{HeaderMap, header};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::core::ApiResource;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tonic::Status;

use crate::{Result, upstream};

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
    ray_api_account: Option<(String, String)>,
}

/// Tokens are compared by hash, so that the time a comparison takes reveals nothing of the token.
fn hash_token(token: &str) -> Result<[u8; 32], &'static str> {
    Some(token.trim())
        .filter(|it| !it.is_empty())
        .map(|it| Sha256::digest(it).into())
        .ok_or("it is empty")
}

fn account(text: &str) -> Result<(String, String), &'static str> {
    let is_name = |name| crate::check_name("", name).is_ok();
    let parts =
        text.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
    parts
        .map(|(namespace, name)| (namespace.into(), name.into()))
        .ok_or("write it as NAMESPACE/NAME")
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

pub struct Caller {
    /// A Kubernetes token, not yet checked. `None` when authentication is off.
    pub token: Option<String>,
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

    pub async fn caller(&self, headers: &HeaderMap) -> Result<Caller> {
        if self.authorizer.is_none() {
            return Ok(Caller { token: None });
        }
        let header = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let header = header.unwrap_or_default().trim();
        let bearer = slipway_runtime::bearer_token(header);
        // Clients of KubeRay's security proxy send the shared token with no `Bearer` scheme.
        let is_shared = |token: &str| hash_token(token).ok() == self.settings.ray_api_token;
        let token = match (&self.settings.ray_api_account, bearer) {
            (Some((namespace, name)), _) if is_shared(header) || bearer.is_some_and(is_shared) => {
                self.service_account_token(namespace, name).await?
            }
            (_, Some(token)) => token.to_owned(),
            _ => {
                return Err(Status::unauthenticated(
                    "send a Kubernetes token as `Authorization: Bearer TOKEN`",
                ));
            }
        };
        Ok(Caller { token: Some(token) })
    }

    pub async fn review(&self, caller: &Caller, request: AccessRequest<'_>) -> Result<()> {
        match &self.authorizer {
            Some(authorizer) => {
                authorizer.review(caller.token.as_deref().unwrap_or_default(), request).await
            }
            None => Ok(()),
        }
    }

    /// The client for the caller's writes: the process's own if authentication is off.
    pub fn client(&self, caller: &Caller) -> Result<kube::Client> {
        let Some(authorizer) = &self.authorizer else { return Ok(self.own_client.clone()) };
        let client = caller.token.as_deref().and_then(|token| authorizer.client_for(token));
        client.ok_or_else(|| Status::unauthenticated("the token is malformed"))
    }

    async fn service_account_token(&self, namespace: &str, name: &str) -> Result<String> {
        let recent =
            self.cached_token.lock().clone().filter(|(time, _)| time.elapsed() < TOKEN_REUSE);
        if let Some((_, token)) = recent {
            return Ok(token);
        }
        let spec = TokenRequestSpec {
            expiration_seconds: Some(TOKEN_SECONDS),
            ..TokenRequestSpec::default()
        };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let options = PostParams::default();
        let accounts = kube::Api::<ServiceAccount>::namespaced(self.own_client.clone(), namespace);
        let response =
            upstream::with_timeout(accounts.create_token_request(name, &options, &request)).await;
        let response = response.map_err(|error| {
            Status::unavailable(format!(
                "cannot get a token for {namespace}/{name}: {}",
                error.message()
            ))
        })?;
        let token = response.status.map(|status| status.token).unwrap_or_default();
        *self.cached_token.lock() = Some((Instant::now(), token.clone()));
        Ok(token)
    }
}
