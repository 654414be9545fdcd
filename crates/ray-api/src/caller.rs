//! Who is calling, and whether they may read.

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

/// The least that Kubernetes allows.
const MINTED_SECONDS: i64 = 600;
const MINT_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, clap::Args)]
#[group(id = "ray-api")]
#[command(next_help_heading = "KubeRay's API")]
pub struct Settings {
    /// A token for existing clients to share, in place of Kubernetes tokens of their own
    #[arg(long, env = "SLIPWAY_RAY_API_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    #[arg(requires = "ray_api_account", value_parser = fingerprint)]
    ray_api_token: Option<[u8; 32]>,

    /// The service account whose rights that token has
    #[arg(long, env = "SLIPWAY_RAY_API_ACCOUNT", value_name = "NAMESPACE/NAME")]
    #[arg(requires = "ray_api_token", value_parser = account)]
    ray_api_account: Option<(String, String)>,
}

/// Comparing hashes takes no longer for a closer guess.
fn fingerprint(token: &str) -> Result<[u8; 32], &'static str> {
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

/// Asks Kubernetes about a token.
pub trait Guard: Send + Sync {
    /// Fails unless the token is valid and its owner may do that.
    fn review<'a>(&'a self, token: &'a str, question: Question<'a>) -> BoxFuture<'a, Result<()>>;

    /// A client whose only credential is the token. `None` if no header can hold the token.
    fn client_for(&self, token: &str) -> Option<kube::Client>;
}

#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub verb: &'a str,
    pub kind: &'a ApiResource,
    /// `None` asks about the whole cluster.
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
}

pub struct Caller {
    /// A Kubernetes token, not yet checked. `None` when authentication is off.
    pub token: Option<String>,
}

pub struct Gate {
    own: kube::Client,
    settings: Settings,
    guard: Option<Arc<dyn Guard>>,
    minted: Mutex<Option<(Instant, String)>>,
}

impl Gate {
    pub fn new(own: kube::Client, settings: Settings, guard: Option<Arc<dyn Guard>>) -> Self {
        Self { own, settings, guard, minted: Mutex::default() }
    }

    pub async fn caller(&self, headers: &HeaderMap) -> Result<Caller> {
        if self.guard.is_none() {
            return Ok(Caller { token: None });
        }
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let given = given.unwrap_or_default().trim();
        let bearer = slipway_runtime::bearer_token(given);
        // KubeRay's proxy takes its token with no scheme.
        let is_shared = |token: &str| fingerprint(token).ok() == self.settings.ray_api_token;
        let token = match (&self.settings.ray_api_account, bearer) {
            (Some((namespace, name)), _) if is_shared(given) || bearer.is_some_and(is_shared) => {
                self.mint(namespace, name).await?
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

    pub async fn review(&self, caller: &Caller, question: Question<'_>) -> Result<()> {
        match &self.guard {
            Some(guard) => {
                guard.review(caller.token.as_deref().unwrap_or_default(), question).await
            }
            None => Ok(()),
        }
    }

    /// The client for the caller's writes: the process's own if authentication is off.
    pub fn client(&self, caller: &Caller) -> Result<kube::Client> {
        let Some(guard) = &self.guard else { return Ok(self.own.clone()) };
        let client = caller.token.as_deref().and_then(|token| guard.client_for(token));
        client.ok_or_else(|| Status::unauthenticated("the token is malformed"))
    }

    async fn mint(&self, namespace: &str, name: &str) -> Result<String> {
        let recent = self.minted.lock().clone().filter(|(time, _)| time.elapsed() < MINT_EVERY);
        if let Some((_, token)) = recent {
            return Ok(token);
        }
        let spec = TokenRequestSpec {
            expiration_seconds: Some(MINTED_SECONDS),
            ..TokenRequestSpec::default()
        };
        let (request, options) =
            (TokenRequest { spec, ..TokenRequest::default() }, PostParams::default());
        let accounts = kube::Api::<ServiceAccount>::namespaced(self.own.clone(), namespace);
        let answer =
            upstream::bounded(accounts.create_token_request(name, &options, &request)).await;
        let answer = answer.map_err(|error| {
            Status::unavailable(format!(
                "cannot get a token for {namespace}/{name}: {}",
                error.message()
            ))
        })?;
        let token = answer.status.map(|status| status.token).unwrap_or_default();
        *self.minted.lock() = Some((Instant::now(), token.clone()));
        Ok(token)
    }
}
