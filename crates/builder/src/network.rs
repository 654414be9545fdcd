//! The HTTP clients, with the operator's proxy and certificate authority.

use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use reqwest::header::HeaderValue;
use reqwest::{Certificate, Client, NoProxy, Proxy, RequestBuilder, Response, Url};
use serde_json::Value;
use slipway_runtime::guard::{Guard, GuardedClients, Http};

use crate::error::{BuildError, Result};
use crate::settings::Settings;
use crate::streams::{self, Chunks};

/// How long a server may stay silent.
pub const PATIENCE: Duration = Duration::from_secs(60);
const MAX_JSON_BYTES: usize = 4 << 20;

pub struct Network {
    /// For the operator's addresses.
    pub trusted: Http,
    /// For those that come from a request or a bento.
    guarded: GuardedClients,
    /// The private authority's certificates, as PEM.
    pub authority: Option<Vec<u8>>,
}

impl Network {
    pub fn new(settings: &Settings, guard: &Guard, kube: kube::Client) -> anyhow::Result<Self> {
        let authority = settings.build_ca_file.as_ref().map(std::fs::read).transpose();
        let authority = authority.context("cannot read --build-ca-file")?;
        let certificates = Certificate::from_pem_bundle(authority.as_deref().unwrap_or_default());
        let certificates = certificates.ok().filter(|all| authority.is_none() || !all.is_empty());
        let certificates = certificates.context("--build-ca-file holds no PEM certificate")?;
        let proxy = settings.build_proxy.as_ref().map(|url| Url::parse(url.expose())).transpose();
        let proxy = proxy.context("--build-proxy is not a URL")?;
        let exempt = NoProxy::from_string(&settings.build_no_proxy);
        let through = proxy.clone().map(Proxy::all).transpose()?.map(|it| it.no_proxy(exempt));
        let builder = move || {
            let builder = Client::builder()
                .user_agent(concat!("slipway/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(PATIENCE / 4)
                .tls_certs_merge(certificates.clone())
                .no_proxy();
            through.clone().into_iter().fold(builder, reqwest::ClientBuilder::proxy)
        };
        let trusted = Http::trusted(builder())?;
        Ok(Self {
            trusted,
            guarded: GuardedClients::new(builder, guard, proxy.as_ref(), kube),
            authority,
        })
    }

    /// A client for the operator's addresses, or else for those that `namespace` gives.
    pub fn client(&self, trusted: bool, namespace: &str) -> Result<Http> {
        Ok(if trusted { self.trusted.clone() } else { self.guarded.client(namespace)? })
    }
}

pub async fn send(http: &Http, request: RequestBuilder) -> Result<Response> {
    Ok(tokio::time::timeout(PATIENCE, http.send(request)).await.map_err(|_| silence())??)
}

pub fn successful(response: Response) -> Result<Response> {
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(BuildError::from_status(response.status()))
    }
}

pub fn body(response: Response) -> Chunks {
    let next = async |mut response: Response| {
        let chunk = tokio::time::timeout(PATIENCE, response.chunk()).await;
        Ok(chunk.map_err(|_| silence())??.map(|chunk| (chunk, response)))
    };
    futures::stream::try_unfold(response, next).boxed()
}

pub async fn json(response: Response) -> Result<Value> {
    let bytes = streams::collect(body(response), MAX_JSON_BYTES).await?;
    serde_json::from_slice(&bytes)
        .map_err(|_| BuildError::likely_permanent("the answer is not JSON"))
}

/// A header that is left behind on a redirect to another host.
pub fn secret_header(value: &str) -> Result<HeaderValue> {
    let header = HeaderValue::from_str(value);
    let mut header =
        header.map_err(|_| BuildError::transient("a token holds a control character"))?;
    header.set_sensitive(true);
    Ok(header)
}

pub fn parse_url(text: &str) -> Result<Url> {
    Url::parse(text)
        .map_err(|error| BuildError::permanent(format!("it is not a valid URL: {error}")))
}

fn silence() -> BuildError {
    BuildError::transient(format!("the server was silent for {PATIENCE:?}"))
}
