//! TLS with a certificate that is renewed while it serves.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 256;

/// A certificate and its key, ready to serve with.
#[derive(Clone)]
pub struct ServingCertificate {
    config: Arc<ServerConfig>,
    pub expires: Timestamp,
}

impl ServingCertificate {
    pub fn new([chain, key]: &[Vec<u8>; 2]) -> Result<Self> {
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>();
        let chain = chain.context("tls.crt is not PEM")?;
        let expires = chain.first().and_then(expiry).context("tls.crt holds no certificate")?;
        let key = PrivateKeyDer::from_pem_slice(key).context("tls.key holds no private key")?;
        let provider = CryptoProvider::get_default().context("no TLS provider is installed")?;
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        Ok(Self { config: Arc::new(config), expires })
    }
}

fn expiry(certificate: &CertificateDer) -> Option<Timestamp> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()
}

/// Runs TLS handshakes in background tasks, so that a slow client does not block others.
pub struct Listener {
    socket: TcpListener,
    certificate: watch::Receiver<Option<ServingCertificate>>,
    handshakes: JoinSet<io::Result<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Listener {
    pub fn new(
        address: SocketAddr,
        certificate: watch::Receiver<Option<ServingCertificate>>,
    ) -> io::Result<Self> {
        let socket = std::net::TcpListener::bind(address)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket: socket.try_into()?, certificate, handshakes: JoinSet::new() })
    }
}

impl axum::serve::Listener for Listener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let has_capacity = self.handshakes.len() < MAX_HANDSHAKES;
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.socket), if has_capacity => {
                    let Some(certificate) = self.certificate.borrow().clone() else { continue };
                    let acceptor = TlsAcceptor::from(certificate.config);
                    self.handshakes.spawn(async move {
                        stream.set_nodelay(true)?;
                        Ok((timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??, peer))
                    });
                }
                Some(ended) = self.handshakes.join_next() => {
                    match ended.unwrap_or_else(|error| Err(error.into())) {
                        Ok(connection) => return connection,
                        Err(error) => tracing::debug!(%error, "a TLS handshake failed"),
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}
