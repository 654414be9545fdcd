//! Prevents server-side request forgery: checks the addresses that users' URLs resolve to.

mod ranges;
mod services;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::LOCATION;
use reqwest::{Client, ClientBuilder, Method, Request, Response, Url, redirect};

const MAX_REDIRECTS: usize = 10;
const MAX_CACHED_CLIENTS: usize = 64;
const API_TIMEOUT: Duration = Duration::from_secs(10);

/// Which addresses users may send Slipway to, beside public ones and their own Services.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "guard")]
pub struct Guard {
    /// Private ranges that users' URLs may lead to, beside public addresses and their own
    /// namespace's Services
    #[arg(long, env = "SLIPWAY_ALLOW_NETWORKS", value_name = "CIDR", value_delimiter = ',')]
    pub allow_networks: Vec<IpNet>,

    /// Ranges that users' URLs may not lead to, even if they are public or allowed
    #[arg(long, env = "SLIPWAY_REFUSE_NETWORKS", value_name = "CIDR", value_delimiter = ',')]
    pub refuse_networks: Vec<IpNet>,

    /// Host names and addresses that users' URLs may lead to in any case
    #[arg(long, env = "SLIPWAY_ALLOW_HOSTS", value_name = "HOST", value_delimiter = ',')]
    pub allow_hosts: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Trying again will not help.
    #[error("{0}")]
    Refused(String),
    /// The API server could not be asked whether the address is a Service of the namespace.
    #[error("{0}")]
    Unchecked(String),
    /// Never includes the URL, which may be signed.
    #[error(transparent)]
    Request(reqwest::Error),
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Allowed,
    IfOwnService,
    Refused,
}

impl Guard {
    fn verdict(&self, host: &str, address: IpAddr) -> Verdict {
        let plain = ranges::embedded_ipv4(address);
        let is_in = |ranges| ranges::is_in(ranges, plain) || ranges::is_in(ranges, address);
        if self.allow_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host)) {
            Verdict::Allowed
        } else if ranges::is_in(&ranges::LOCAL, plain) || is_in(&self.refuse_networks) {
            Verdict::Refused
        } else if ranges::is_in(&ranges::PRIVATE, plain) && !is_in(&self.allow_networks) {
            Verdict::IfOwnService
        } else {
            Verdict::Allowed
        }
    }

    /// Whether a user of `namespace` may send Slipway to `host`, which resolves to `address`.
    pub async fn check(
        &self,
        kube: &kube::Client,
        namespace: &str,
        host: &str,
        address: IpAddr,
    ) -> Result<(), Error> {
        let advice = match self.verdict(host, address) {
            Verdict::Allowed => return Ok(()),
            Verdict::Refused => "; an operator can allow it with --allow-hosts".to_owned(),
            Verdict::IfOwnService => {
                let lookup = services::is_own(kube, namespace, host, address.to_canonical());
                let unchecked = |cause: &dyn std::fmt::Display| {
                    Error::Unchecked(format!(
                        "cannot tell whether {host} is a Service of the namespace {namespace}: {cause}"
                    ))
                };
                let answer = tokio::time::timeout(API_TIMEOUT, lookup).await;
                if answer.map_err(|late| unchecked(&late))?.map_err(|error| unchecked(&error))? {
                    return Ok(());
                }
                format!(
                    ": it is private, and no Service that selects pods of the namespace {namespace} \
                     has it; an operator can allow it with --allow-hosts or --allow-networks"
                )
            }
        };
        Err(Error::Refused(format!("{host} leads to {address}, which is refused{advice}")))
    }
}

/// The guard for the requests of one namespace.
#[derive(Clone)]
struct NamespaceGuard {
    guard: Arc<Guard>,
    kube: kube::Client,
    namespace: String,
}

impl NamespaceGuard {
    async fn check(&self, host: &str, found: &[SocketAddr]) -> Result<(), Error> {
        for address in found {
            self.guard.check(&self.kube, &self.namespace, host, address.ip()).await?;
        }
        Ok(())
    }

    /// Runs before each request, because the resolver sees neither IP literals nor proxied hosts.
    async fn check_url(&self, url: &Url) -> Result<(), Error> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        // Behind a proxy, only the proxy may know the name.
        let found = tokio::net::lookup_host((host, 0)).await.into_iter().flatten();
        self.check(host, &Vec::from_iter(found)).await
    }
}

/// Checks the addresses that are actually connected to, which defeats DNS rebinding.
impl Resolve for NamespaceGuard {
    fn resolve(&self, name: Name) -> Resolving {
        let checker = self.clone();
        Box::pin(async move {
            let host = name.as_str();
            let found: Vec<SocketAddr> = tokio::net::lookup_host((host, 0)).await?.collect();
            checker.check(host, &found).await?;
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

/// HTTP clients for users' URLs. Each namespace has its own, so that it cannot reuse a pooled
/// connection that only another namespace was allowed to make.
pub struct GuardedClients {
    builder: Box<dyn Fn() -> ClientBuilder + Send + Sync>,
    kube: kube::Client,
    guard: Arc<Guard>,
    /// `guard`, with the proxy's host allowed. The resolver uses this one.
    connection_guard: Arc<Guard>,
    clients: Mutex<HashMap<String, Http>>,
}

impl GuardedClients {
    /// `proxy` is the clients' proxy, if they have one.
    pub fn new(
        builder: impl Fn() -> ClientBuilder + Send + Sync + 'static,
        guard: &Guard,
        proxy: Option<&Url>,
        kube: kube::Client,
    ) -> Self {
        let mut connection_guard = guard.clone();
        connection_guard.allow_hosts.extend(proxy.and_then(Url::host_str).map(str::to_owned));
        let guard = Arc::new(guard.clone());
        let connection_guard = Arc::new(connection_guard);
        let builder = Box::new(builder);
        Self { builder, kube, guard, connection_guard, clients: Mutex::default() }
    }

    pub fn client(&self, namespace: &str) -> reqwest::Result<Http> {
        if let Some(cached) = self.clients.lock().get(namespace) {
            return Ok(cached.clone());
        }
        let checker = |guard: &Arc<Guard>| NamespaceGuard {
            guard: guard.clone(),
            kube: self.kube.clone(),
            namespace: namespace.to_owned(),
        };
        let client =
            Http::trusted((self.builder)().dns_resolver(checker(&self.connection_guard)))?.client;
        let http = Http { client, checker: Some(checker(&self.guard)) };
        let mut clients = self.clients.lock();
        if clients.len() >= MAX_CACHED_CLIENTS {
            clients.clear();
        }
        clients.insert(namespace.to_owned(), http.clone());
        Ok(http)
    }
}

/// An HTTP client that follows redirects of `GET` and `HEAD` only, and drops sensitive headers on a
/// redirect to another origin.
#[derive(Clone)]
pub struct Http {
    client: Client,
    checker: Option<NamespaceGuard>,
}

impl Http {
    /// For addresses that the operator gives.
    pub fn trusted(builder: ClientBuilder) -> reqwest::Result<Self> {
        Ok(Self { client: builder.redirect(redirect::Policy::none()).build()?, checker: None })
    }

    /// Starts a request, which must be sent with [`Self::send`] to be checked.
    pub fn request(&self, method: Method, url: Url) -> reqwest::RequestBuilder {
        self.client.request(method, url)
    }

    pub async fn send(&self, request: reqwest::RequestBuilder) -> Result<Response, Error> {
        let failed = |error: reqwest::Error| Error::Request(error.without_url());
        let mut request = request.build().map_err(failed)?;
        for _ in 0..=MAX_REDIRECTS {
            if let Some(checker) = &self.checker {
                checker.check_url(request.url()).await?;
            }
            let follows = [Method::GET, Method::HEAD].contains(request.method());
            let again = request.try_clone().filter(|_| follows);
            let response = self.client.execute(request).await.map_err(failed)?;
            match again.and_then(|again| redirected(again, &response)) {
                Some(next) => request = next,
                None => return Ok(response),
            }
        }
        Err(Error::Refused(format!("it redirects more than {MAX_REDIRECTS} times")))
    }
}

fn redirected(mut request: Request, response: &Response) -> Option<Request> {
    let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
    let next = request.url().join(location?.to_str().ok()?).ok()?;
    if next.origin() != request.url().origin() {
        let public = request.headers().iter().filter(|(_, value)| !value.is_sensitive());
        *request.headers_mut() =
            public.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
    *request.url_mut() = next;
    Some(request)
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderMap;
    use axum::response::Redirect;
    use axum::routing::get;

    use super::*;

    #[track_caller]
    fn assert_verdict(guard: &Guard, verdict: Verdict, addresses: &str) {
        for address in addresses.split(' ') {
            assert_eq!(guard.verdict("other", address.parse().unwrap()), verdict, "{address}");
        }
    }

    const LOCAL: &str = "127.0.0.9 0.0.0.0 :: ::1 169.254.169.254 ::ffff:169.254.169.254 \
        64:ff9b::7f00:1 2002:a9fe:a9fe:: ::127.0.0.1 fd00:ec2::254 fe80::1 100.100.100.200";

    #[test]
    fn by_default_only_public_addresses_pass_in_any_spelling() {
        let guard = Guard::default();
        assert_verdict(&guard, Verdict::Refused, LOCAL);
        let private = "10.1.2.3 172.31.0.1 192.168.1.1 100.64.0.1 198.18.0.1 34.118.224.1 \
            255.255.255.255 fd12::1 fec0::1 ff02::1 ::ffff:10.1.2.3 ::ffff:0:10.1.2.3 ::10.1.2.3 \
            64:ff9b::10.1.2.3 64:ff9b:1::1 2002:a01:203::1 2001:0:1::1";
        assert_verdict(&guard, Verdict::IfOwnService, private);
        let public = "8.8.8.8 172.32.0.1 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::8.8.8.8";
        assert_verdict(&guard, Verdict::Allowed, public);
    }

    #[test]
    fn an_allowed_network_opens_neither_a_refused_one_nor_the_host_itself() {
        let networks = |list: &str| list.split(' ').map(|it| it.parse().unwrap()).collect();
        let guard = Guard {
            allow_networks: networks("0.0.0.0/0 ::/0"),
            refuse_networks: networks("10.1.0.0/16 8.8.8.0/24"),
            allow_hosts: vec!["Store".into()],
        };
        assert_verdict(&guard, Verdict::Allowed, "10.2.0.1 fd12::1");
        assert_verdict(&guard, Verdict::Refused, LOCAL);
        assert_verdict(&guard, Verdict::Refused, "10.1.2.3 ::ffff:10.1.2.3 8.8.8.8");
        assert_eq!(guard.verdict("store", "127.0.0.1".parse().unwrap()), Verdict::Allowed);
    }

    #[tokio::test]
    async fn a_redirect_is_checked_and_leaves_credentials_behind() {
        crate::install_crypto();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let elsewhere = Redirect::temporary(&format!("http://localhost:{port}/end"));
        let end = async |headers: HeaderMap| headers.contains_key("authorization").to_string();
        let routes = axum::Router::new().route("/", get(elsewhere)).route("/end", get(end));
        tokio::spawn(axum::serve(listener, routes).into_future());

        let fetch = async |allowed: &[&str]| {
            let allow_hosts = allowed.iter().map(ToString::to_string).collect();
            let guard = Guard { allow_hosts, ..Guard::default() };
            // Loopback is judged without Kubernetes.
            let kube = kube::Config::new("http://127.0.0.1:1".parse().unwrap()).try_into().unwrap();
            let clients = GuardedClients::new(|| Client::builder().no_proxy(), &guard, None, kube);
            let http = clients.client("a").unwrap();
            let url = format!("http://127.0.0.1:{port}/").parse().unwrap();
            http.send(http.request(Method::GET, url).bearer_auth("token")).await
        };
        let refusal = fetch(&["127.0.0.1"]).await.unwrap_err().to_string();
        assert!(refusal.starts_with("localhost leads to"), "{refusal}");
        let response = fetch(&["127.0.0.1", "localhost"]).await.unwrap();
        assert_eq!(response.text().await.unwrap(), "false");
    }
}
