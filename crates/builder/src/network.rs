//! The HTTP clients, with the operator's proxy and certificate authority.

use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use reqwest::header::HeaderValue;
use reqwest::{Certificate, Client, NoProxy, Proxy, RequestBuilder, Response, Url};
use serde_json::Value;
use slipway_runtime::guard::{Guard, GuardedClients, Http};

use crate::error::{BuildError, Result, likely_permanent, permanent, transient};
use crate::settings::Settings;
use crate::streams::{self, Chunks};

/// How long to wait for a response, or for the next chunk of its body.
pub const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_JSON_BYTES: usize = 4 << 20;

pub struct Network {
    /// For addresses that the operator configured.
    pub trusted: Http,
    /// For addresses from a request or a bento. It refuses those that the address guard forbids.
    guarded: GuardedClients,
    /// The contents of `--build-ca-file`, as PEM.
    pub ca_bundle: Option<Vec<u8>>,
}

impl Network {
    pub fn new(settings: &Settings, guard: &Guard, kube: kube::Client) -> anyhow::Result<Self> {
        let ca_bundle = settings.build_ca_file.as_ref().map(std::fs::read).transpose();
        let ca_bundle = ca_bundle.context("cannot read --build-ca-file")?;
        let certificates = Certificate::from_pem_bundle(ca_bundle.as_deref().unwrap_or_default());
        let certificates = certificates.ok().filter(|all| ca_bundle.is_none() || !all.is_empty());
        let certificates = certificates.context("--build-ca-file holds no PEM certificate")?;
        let proxy = settings.build_proxy.as_ref().map(|url| Url::parse(url.expose())).transpose();
        let proxy = proxy.context("--build-proxy is not a URL")?;
        let exempt = NoProxy::from_string(&settings.build_no_proxy);
        let proxy_rule = proxy.clone().map(Proxy::all).transpose()?.map(|it| it.no_proxy(exempt));
        let builder = move || {
            let builder = Client::builder()
                .user_agent(concat!("slipway/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(TIMEOUT / 4)
                .tls_certs_merge(certificates.clone())
                .no_proxy();
            proxy_rule.clone().into_iter().fold(builder, reqwest::ClientBuilder::proxy)
        };
        let trusted = Http::trusted(builder())?;
        let guarded = GuardedClients::new(builder, guard, proxy.as_ref(), kube);
        Ok(Self { trusted, guarded, ca_bundle })
    }

    /// The client for an address that the operator configured, or else one that `namespace`
    /// supplied.
    pub fn client(&self, trusted: bool, namespace: &str) -> Result<Http> {
        Ok(if trusted { self.trusted.clone() } else { self.guarded.client(namespace)? })
    }
}

pub async fn send(http: &Http, request: RequestBuilder) -> Result<Response> {
    Ok(tokio::time::timeout(TIMEOUT, http.send(request)).await.map_err(|_| timeout_error())??)
}

pub fn successful(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() { Ok(response) } else { Err(BuildError::from_status(status)) }
}

pub fn body(response: Response) -> Chunks {
    let next = async |mut response: Response| {
        let chunk = tokio::time::timeout(TIMEOUT, response.chunk()).await;
        Ok(chunk.map_err(|_| timeout_error())??.map(|chunk| (chunk, response)))
    };
    futures::stream::try_unfold(response, next).boxed()
}

pub async fn json(response: Response) -> Result<Value> {
    let bytes = streams::collect(body(response), MAX_JSON_BYTES).await?;
    serde_json::from_slice(&bytes).map_err(|_| likely_permanent!("the answer is not JSON"))
}

/// A header value that is dropped on a redirect to another host.
pub fn secret_header(value: &str) -> Result<HeaderValue> {
    let header = HeaderValue::from_str(value);
    let mut header = header.map_err(|_| transient!("a token holds a control character"))?;
    header.set_sensitive(true);
    Ok(header)
}

pub fn parse_url(text: &str) -> Result<Url> {
    Url::parse(text).map_err(|error| permanent!("it is not a valid URL: {error}"))
}

fn timeout_error() -> BuildError {
    transient!("the server was silent for {TIMEOUT:?}")
}
