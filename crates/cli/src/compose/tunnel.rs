//! Carries TCP from the containers' network to the host's loopback, where kind, k3d and the sandbox
//! have their API server. No container can be on both networks, so two share a Unix socket. That
//! opens no port on the host, and TLS passes through whole.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};

use crate::terminal;

/// The compose file's name for the containers' end.
pub const HOST: &str = "tunnel";
pub const PORT: u16 = 6443;
/// A file in the volume, with the address that the host's end connects to.
/// It is empty if the tunnel is not needed.
pub const TARGET: &str = "tunnel-target";
pub const SOCKET_DIR: &str = "tunnel";
const SOCKET: &str = "tunnel/socket";

pub async fn container_end(volume: &Path) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await?;
    let accept = async || with_nodelay(listener.accept().await?.0);
    relay(accept, || UnixStream::connect(volume.join(SOCKET))).await
}

pub async fn host_end(volume: &Path) -> Result<()> {
    // An earlier run may have left its socket behind.
    let _ = std::fs::remove_file(volume.join(SOCKET));
    let listener = UnixListener::bind(volume.join(SOCKET))?;
    let connect = || {
        // Read for each connection, since `up` may have found the server on another port.
        let target = std::fs::read_to_string(volume.join(TARGET));
        async move { with_nodelay(TcpStream::connect(target?).await?) }
    };
    relay(async || Ok(listener.accept().await?.0), connect).await
}

fn with_nodelay(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

async fn relay<Inbound: Stream, Outbound: Stream, Connecting>(
    accept: impl AsyncFn() -> io::Result<Inbound>,
    connect: impl Fn() -> Connecting,
) -> Result<()>
where
    Connecting: Future<Output = io::Result<Outbound>> + Send + 'static,
{
    // A container's first process ignores a signal that it has no handler for.
    let mut stop = signal(SignalKind::terminate())?;
    loop {
        let mut inbound = tokio::select! {
            inbound = accept() => inbound?,
            _ = stop.recv() => return Ok(()),
        };
        let outbound = connect();
        tokio::spawn(async move {
            match outbound.await {
                Ok(mut outbound) => {
                    drop(tokio::io::copy_bidirectional(&mut inbound, &mut outbound).await)
                }
                Err(error) => terminal::note(&format!("cannot pass a connection on: {error}")),
            }
        });
    }
}
