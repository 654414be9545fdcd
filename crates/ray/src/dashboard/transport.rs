//! HTTP to a head pod: straight to its address, or through the API server's proxy.

use std::error::Error;
use std::time::Duration;

use anyhow::Context;
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use slipway_reconcile::journal;

use crate::observe::PodView;
use crate::settings::Route;

const MAX_RESPONSE_BYTES: usize = 32 << 20;
const LARGE_RESPONSE_BYTES: usize = 256 << 10;

/// A namespace has only one large answer in memory at a time.
pub type LargeResponseLock = tokio::sync::Mutex<()>;

pub enum Transport {
    Direct(reqwest::Client),
    Proxy(kube::Client),
}

#[derive(Clone, Copy)]
pub struct HeadClient<'a> {
    pub transport: &'a Transport,
    pub namespace: &'a str,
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

#[derive(Debug)]
pub struct HeadError {
    /// Names the address and the cause.
    pub message: String,
    /// No answer came from the pod itself.
    pub is_unreachable: bool,
}

type BoxError = Box<dyn Error + Send + Sync>;

impl Transport {
    pub async fn new(route: Route) -> anyhow::Result<Self> {
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        if route == Route::Direct || (route == Route::Auto && is_in_pod) {
            // A head runs its users' code, so it may not send us elsewhere.
            let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
            return Ok(Self::Direct(client.no_proxy().tls_certs_only([]).build()?));
        }
        let mut config = kube::Config::infer().await.context("no Kubernetes configuration")?;
        // A 503 here is the head's answer, and not the API server's.
        config.default_retry = false;
        Ok(Self::Proxy(config.try_into()?))
    }
}

impl HeadClient<'_> {
    /// The body of an answer that must be a success.
    pub async fn fetch(&self, request: &Request<'_>) -> Result<Vec<u8>, HeadError> {
        match self.send(request).await? {
            (status, body) if status.is_success() => Ok(body),
            (status, body) => Err(self.refusal(request, status, &body)),
        }
    }

    pub async fn send(&self, request: &Request<'_>) -> Result<(StatusCode, Vec<u8>), HeadError> {
        let why = match tokio::time::timeout(request.timeout, self.exchange(request)).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => {
                let causes =
                    std::iter::successors(Some(&*error as &dyn Error), |error| (*error).source());
                causes.last().map(ToString::to_string).unwrap_or_default()
            }
            Err(_) => format!("no answer in {:?}", request.timeout),
        };
        Err(HeadError { is_unreachable: true, ..self.failure(request, &why) })
    }

    pub fn refusal(&self, request: &Request, status: StatusCode, body: &[u8]) -> HeadError {
        // The API server wraps its own errors, and those of its proxy, in a Status.
        let wrapped = serde_json::from_slice::<kube::core::Status>(body).ok().map(|it| it.message);
        let wrapped = wrapped.filter(|it| !it.is_empty());
        let is_unreachable = wrapped.is_some() && matches!(self.transport, Transport::Proxy(_));
        let text = wrapped.unwrap_or_else(|| String::from_utf8_lossy(body).into());
        let why = format!("{status}: {}", journal::tail(&text, 1024));
        HeadError { is_unreachable, ..self.failure(request, &why) }
    }

    pub fn failure(&self, request: &Request, why: &str) -> HeadError {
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

    async fn exchange(&self, request: &Request<'_>) -> Result<(StatusCode, Vec<u8>), BoxError> {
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
                let (namespace, pod, Request { port, path, .. }) =
                    (self.namespace, &self.pod.meta.name, request);
                let uri = format!("/api/v1/namespaces/{namespace}/pods/{pod}:{port}/proxy{path}");
                let response = client.send(builder.uri(uri).body(body.into())?).await?;
                response.map(|body| body.map_err(BoxError::from).boxed_unsync())
            }
        };
        let status = response.status();
        let mut body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES);
        let (mut bytes, mut large_response_lock) = (Vec::new(), None);
        while let Some(frame) = body.frame().await {
            if bytes.len() > LARGE_RESPONSE_BYTES && large_response_lock.is_none() {
                large_response_lock = Some(self.large_response_lock.lock().await);
            }
            bytes.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
        }
        Ok((status, bytes))
    }
}
