//! HTTP requests to a head pod, either direct or through the API server's proxy.

use std::error::Error;
use std::time::Duration;

use anyhow::Context;
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use slipway_reconcile::journal;

use crate::observe::PodView;
use crate::settings::Route;

const READ_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 32 << 20;
const LARGE_RESPONSE_BYTES: usize = 256 << 10;

/// Held while a large response is read, so that each namespace has only one in memory at a time.
pub type LargeResponseLock = tokio::sync::Mutex<()>;

pub enum Transport {
    Direct(reqwest::Client),
    Proxy(kube::Client),
}

#[derive(Clone, Copy)]
pub struct HeadClient<'a> {
    pub transport: &'a Transport,
    pub pod: &'a PodView,
    pub large_response_lock: &'a LargeResponseLock,
}

pub struct Request<'a> {
    pub method: Method,
    pub port: u16,
    pub path: &'a str,
    pub token: Option<&'a str>,
    pub body: String,
    pub timeout: Duration,
}

impl<'a> Request<'a> {
    pub fn get(port: u16, path: &'a str, token: Option<&'a str>) -> Self {
        Self { method: Method::GET, port, path, token, body: String::new(), timeout: READ_TIMEOUT }
    }
}

#[derive(Debug)]
pub struct HeadError {
    /// Includes the URL and the cause.
    pub message: String,
    /// Whether the pod itself sent no response.
    pub is_unreachable: bool,
}

type BoxError = Box<dyn Error + Send + Sync>;

impl Transport {
    pub async fn new(route: Route) -> anyhow::Result<Self> {
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        if route == Route::Direct || (route == Route::Auto && is_in_pod) {
            // A head runs its users' code, so its redirects are not followed.
            let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
            return Ok(Self::Direct(client.no_proxy().tls_certs_only([]).build()?));
        }
        let mut config = kube::Config::infer().await.context("no Kubernetes configuration")?;
        // A 503 comes from the head and not from the API server, so it is not retried.
        config.default_retry = false;
        Ok(Self::Proxy(config.try_into()?))
    }
}

impl HeadClient<'_> {
    /// Returns the response's body. A status other than 2xx is an error.
    pub async fn fetch(&self, request: &Request<'_>) -> Result<Vec<u8>, HeadError> {
        match self.send(request).await? {
            (status, body) if status.is_success() => Ok(body),
            (status, body) => Err(self.status_error(request, status, &body)),
        }
    }

    pub async fn send(&self, request: &Request<'_>) -> Result<(StatusCode, Vec<u8>), HeadError> {
        let why = match tokio::time::timeout(request.timeout, self.round_trip(request)).await {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(error)) => anyhow::Error::from_boxed(error).root_cause().to_string(),
            Err(_) => format!("no answer in {:?}", request.timeout),
        };
        Err(HeadError { is_unreachable: true, ..self.error(request, &why) })
    }

    pub fn status_error(&self, request: &Request, status: StatusCode, body: &[u8]) -> HeadError {
        // The API server wraps its own errors, and those of its proxy, in a Status.
        let wrapped = serde_json::from_slice::<kube::core::Status>(body).ok().map(|it| it.message);
        let wrapped = wrapped.filter(|it| !it.is_empty());
        let is_unreachable = wrapped.is_some() && matches!(self.transport, Transport::Proxy(_));
        let text = wrapped.unwrap_or_else(|| String::from_utf8_lossy(body).into());
        let why = format!("{status}: {}", journal::tail(&text, 1024));
        HeadError { is_unreachable, ..self.error(request, &why) }
    }

    pub fn error(&self, request: &Request, why: &str) -> HeadError {
        let route = match self.transport {
            Transport::Direct(_) => "",
            Transport::Proxy(_) => " through the API server's proxy",
        };
        let why = journal::head(why, 2048);
        let message = format!("{} {}{route} failed: {why}", request.method, self.url(request));
        HeadError { message, is_unreachable: false }
    }

    fn url(&self, Request { port, path, .. }: &Request) -> String {
        match &self.pod.ip {
            ip if ip.contains(':') => format!("http://[{ip}]:{port}{path}"),
            ip => format!("http://{ip}:{port}{path}"),
        }
    }

    async fn round_trip(&self, request: &Request<'_>) -> Result<(StatusCode, Vec<u8>), BoxError> {
        let mut builder = http::Request::builder()
            .method(&request.method)
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(token) = request.token {
            builder = builder.header("x-ray-authorization", format!("Bearer {token}"));
        }
        let body = request.body.clone().into_bytes();
        let response = match self.transport {
            Transport::Direct(client) => {
                let built = builder.uri(self.url(request)).body(body)?;
                let response =
                    http::Response::<reqwest::Body>::from(client.execute(built.try_into()?).await?);
                response.map(|body| body.map_err(BoxError::from).boxed_unsync())
            }
            Transport::Proxy(client) => {
                let namespace = &self.pod.cluster.namespace;
                let pod = &self.pod.meta.name;
                let Request { port, path, .. } = request;
                let uri = format!("/api/v1/namespaces/{namespace}/pods/{pod}:{port}/proxy{path}");
                let response = client.send(builder.uri(uri).body(body.into())?).await?;
                response.map(|body| body.map_err(BoxError::from).boxed_unsync())
            }
        };
        let status = response.status();
        let mut body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES);
        let mut bytes = Vec::new();
        let mut guard = None;
        while let Some(frame) = body.frame().await {
            if bytes.len() > LARGE_RESPONSE_BYTES && guard.is_none() {
                guard = Some(self.large_response_lock.lock().await);
            }
            bytes.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
        }
        Ok((status, bytes))
    }
}
