//! TLS with a certificate that is renewed on disk.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 256;

/// The last sound pair of `tls.crt` and `tls.key` in a directory.
pub struct Certificate {
    directory: PathBuf,
    files: [Vec<u8>; 2],
    config: Arc<ServerConfig>,
}

impl Certificate {
    pub fn load(directory: &Path) -> Result<Self> {
        let files = read(directory)?;
        let config = configure(&files)
            .with_context(|| format!("cannot use the certificate in {}", directory.display()))?;
        Ok(Self { directory: directory.to_owned(), files, config })
    }

    /// Looks at the files each time, which is cheap: the API server keeps its connections open.
    fn current(&mut self) -> Arc<ServerConfig> {
        if !read(&self.directory).is_ok_and(|files| files == self.files) {
            match Self::load(&self.directory) {
                Ok(renewed) => *self = renewed,
                Err(error) => tracing::warn!("keeping the previous certificate: {error:#}"),
            }
        }
        self.config.clone()
    }
}

fn read(directory: &Path) -> Result<[Vec<u8>; 2]> {
    let read = |name| {
        let path = directory.join(name);
        std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    Ok([read("tls.crt")?, read("tls.key")?])
}

fn configure([chain, key]: &[Vec<u8>; 2]) -> Result<Arc<ServerConfig>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>();
    let key = PrivateKeyDer::from_pem_slice(key).context("tls.key holds no private key")?;
    let provider = CryptoProvider::get_default().context("no TLS provider is installed")?;
    let config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain.context("tls.crt is not PEM")?, key)?;
    Ok(Arc::new(config))
}

/// Shakes hands in the background, so that one slow client holds up no other.
pub struct Listener {
    socket: TcpListener,
    certificate: Certificate,
    handshakes: JoinSet<io::Result<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Listener {
    pub fn new(address: SocketAddr, certificate: Certificate) -> io::Result<Self> {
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
            let has_room = self.handshakes.len() < MAX_HANDSHAKES;
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.socket), if has_room => {
                    let acceptor = TlsAcceptor::from(self.certificate.current());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_counts_once_both_files_have_changed() {
        slipway_runtime::install_crypto();
        let directory = tempfile::tempdir().unwrap();
        let write = |name, pem| std::fs::write(directory.path().join(name), pem).unwrap();
        let [first, second] =
            [(); 2].map(|()| rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap());
        write("tls.crt", first.cert.pem());
        write("tls.key", first.signing_key.serialize_pem());
        let mut certificate = Certificate::load(directory.path()).unwrap();
        let original = certificate.current();

        write("tls.crt", second.cert.pem());
        assert!(Arc::ptr_eq(&original, &certificate.current()));
        write("tls.key", second.signing_key.serialize_pem());
        assert!(!Arc::ptr_eq(&original, &certificate.current()));
    }
}
