//! Keeps addresses that users give us away from what only Slipway should reach.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};

use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::LOCATION;
use reqwest::{Client, ClientBuilder, Method, Request, Response, Url, redirect};

const MAX_REDIRECTS: usize = 10;

/// This host, link-local ranges, and the metadata services that lie outside those.
static ALWAYS_REFUSED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let v4 = "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16 100.100.100.200/32 168.63.129.16/32";
    let v6 = "::/127 fe80::/10 fd00:ec2::/32 fd20:ce::254/128";
    v4.split(' ').chain(v6.split(' ')).filter_map(|range| range.parse().ok()).collect()
});

/// Which addresses users may send Slipway to.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "guard")]
pub struct Guard {
    /// Ranges that users' URLs may not lead to, beside loopback, link-local and metadata addresses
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
    /// It never holds the URL, which may be signed.
    #[error(transparent)]
    Request(reqwest::Error),
}

impl Guard {
    fn check(&self, host: &str, address: IpAddr) -> Result<(), Error> {
        let address = unwrapped(address);
        let mut ranges = ALWAYS_REFUSED.iter().chain(&self.refuse_networks);
        if ranges.any(|range| range.contains(&address))
            && !self.allow_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
        {
            return Err(Error::Refused(format!(
                "{host} leads to {address}, which is refused; an operator can allow it with \
                 --allow-hosts"
            )));
        }
        Ok(())
    }

    /// Runs before each request, since the resolver sees neither literals nor what a proxy gets.
    async fn check_url(&self, url: &Url) -> Result<(), Error> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        // Behind a proxy, only the proxy may know the name.
        let mut found = tokio::net::lookup_host((host, 0)).await.into_iter().flatten();
        found.try_for_each(|address| self.check(host, address.ip()))
    }
}

/// The IPv4 address that an IPv6 one stands for, if any.
fn unwrapped(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        other => other.to_canonical(),
    }
}

/// Checks the very addresses that are connected to, so that a name cannot change in between.
struct Resolver(Arc<Guard>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.0.clone();
        Box::pin(async move {
            let host = name.as_str();
            let found: Vec<SocketAddr> = tokio::net::lookup_host((host, 0)).await?.collect();
            found.iter().try_for_each(|address| guard.check(host, address.ip()))?;
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

/// An HTTP client that follows redirects of `GET` and `HEAD` only, and leaves the headers marked
/// as sensitive behind when one leads to another origin.
#[derive(Clone)]
pub struct Http {
    client: Client,
    guard: Option<Arc<Guard>>,
}

impl Http {
    /// For addresses that users give. `proxy` is the client's proxy, if it has one.
    pub fn guarded(
        builder: ClientBuilder,
        guard: &Guard,
        proxy: Option<&Url>,
    ) -> reqwest::Result<Self> {
        let mut connections = guard.clone();
        connections.allow_hosts.extend(proxy.and_then(Url::host_str).map(str::to_owned));
        let client = Self::trusted(builder.dns_resolver(Resolver(Arc::new(connections))))?.client;
        Ok(Self { client, guard: Some(Arc::new(guard.clone())) })
    }

    /// For addresses that the operator gives.
    pub fn trusted(builder: ClientBuilder) -> reqwest::Result<Self> {
        Ok(Self { client: builder.redirect(redirect::Policy::none()).build()?, guard: None })
    }

    /// Starts a request, which must be sent with [`Self::send`] to be checked.
    pub fn request(&self, method: Method, url: Url) -> reqwest::RequestBuilder {
        self.client.request(method, url)
    }

    pub async fn send(&self, request: reqwest::RequestBuilder) -> Result<Response, Error> {
        let failed = |error: reqwest::Error| Error::Request(error.without_url());
        let mut request = request.build().map_err(failed)?;
        for _ in 0..=MAX_REDIRECTS {
            if let Some(guard) = &self.guard {
                guard.check_url(request.url()).await?;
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

    #[test]
    fn ranges_are_refused_in_every_spelling_unless_the_host_is_allowed() {
        let guard = Guard {
            refuse_networks: vec!["10.0.0.0/8".parse().unwrap()],
            allow_hosts: vec!["Store".into()],
        };
        let refused = "127.0.0.9 0.0.0.0 :: ::1 169.254.169.254 ::ffff:169.254.169.254 \
                       64:ff9b::7f00:1 fd00:ec2::254 fe80::1 100.100.100.200 10.1.2.3";
        for address in refused.split(' ').map(|text| text.parse().unwrap()) {
            assert!(guard.check("other", address).is_err(), "{address}");
            assert!(guard.check("store", address).is_ok(), "{address}");
        }
        assert!(guard.check("other", "192.168.1.1".parse().unwrap()).is_ok());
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
            let http = Http::guarded(Client::builder().no_proxy(), &guard, None).unwrap();
            let url = format!("http://127.0.0.1:{port}/").parse().unwrap();
            http.send(http.request(Method::GET, url).bearer_auth("token")).await
        };
        let refusal = fetch(&["127.0.0.1"]).await.unwrap_err().to_string();
        assert!(refusal.starts_with("localhost leads to"), "{refusal}");
        let response = fetch(&["127.0.0.1", "localhost"]).await.unwrap();
        assert_eq!(response.text().await.unwrap(), "false");
    }
}
