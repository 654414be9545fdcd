//! A TCP relay on loopback that can stall or cut the connections through it.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Bytes wait, and arrive late.
    Stalled,
    /// Connections are dropped.
    Cut,
}

pub struct Relay {
    pub port: u16,
    flow: watch::Sender<Flow>,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("loopback has a free port");
        let port = listener.local_addr().expect("it is bound").port();
        let (flow, state) = watch::channel(Flow::Open);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, target, state.clone()));
            }
        });
        Self { port, flow }
    }

    pub fn set(&self, flow: Flow) {
        self.flow.send_replace(flow);
    }
}

async fn carry(mut client: TcpStream, target: u16, mut flow: watch::Receiver<Flow>) -> Option<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let up = pump(from_client, to_server, flow.clone());
    let down = pump(from_server, to_client, flow.clone());
    tokio::select! {
        biased;
        _ = flow.wait_for(|flow| *flow == Flow::Cut) => None,
        end = up => end,
        end = down => end,
    }
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut flow: watch::Receiver<Flow>,
) -> Option<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let count = from.read(&mut buffer).await.ok().filter(|count| *count > 0)?;
        flow.wait_for(|flow| *flow == Flow::Open).await.ok()?;
        to.write_all(&buffer[..count]).await.ok()?;
    }
}
