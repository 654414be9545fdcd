//! A TCP proxy on loopback that can cut, stall or delay its connections.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

/// Bytes that a server sends this long after the client's last are assumed to be watch events.
const WATCH_EVENT_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkFault {
    /// Connections are dropped.
    Cut,
    /// Bytes are buffered until the fault ends.
    Stall,
    /// Responses are prompt, but watch events are delayed this long. The bit mask chooses the
    /// connections.
    Lag(u64, Duration),
}

type ActiveFaults = watch::Receiver<Vec<NetworkFault>>;

pub struct Proxy {
    pub port: u16,
    state: Arc<watch::Sender<Vec<NetworkFault>>>,
}

/// The fault ends when this is dropped.
pub struct NetworkFaultGuard(Arc<watch::Sender<Vec<NetworkFault>>>, NetworkFault);

impl Proxy {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("loopback has a free port");
        let port = listener.local_addr().expect("it is bound").port();
        let (sender, state) = watch::channel(Vec::new());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward(client, target, state.clone()));
            }
        });
        Self { port, state: Arc::new(sender) }
    }

    pub fn inject_network_fault(&self, network_fault: NetworkFault) -> NetworkFaultGuard {
        self.state.send_modify(|all| all.push(network_fault));
        NetworkFaultGuard(self.state.clone(), network_fault)
    }
}

impl Drop for NetworkFaultGuard {
    fn drop(&mut self) {
        self.0.send_modify(|all| {
            all.iter().position(|it| *it == self.1).map(|position| all.remove(position));
        });
    }
}

async fn forward(mut client: TcpStream, target: u16, mut state: ActiveFaults) -> Option<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let last_request_at = Mutex::new(Instant::now());
    let bit = 1 << fastrand::u8(..64);
    let now = state.clone();
    let up = copy_delayed(from_client, to_server, state.clone(), || {
        *last_request_at.lock() = Instant::now();
        Duration::ZERO
    });
    let down = copy_delayed(from_server, to_client, state.clone(), || {
        let lag = now.borrow().iter().find_map(|it| match it {
            NetworkFault::Lag(bits, lag) if bits & bit != 0 => Some(*lag),
            _ => None,
        });
        lag.filter(|_| last_request_at.lock().elapsed() > WATCH_EVENT_AFTER).unwrap_or_default()
    });
    tokio::select! {
        biased;
        _ = state.wait_for(|all| all.contains(&NetworkFault::Cut)) => None,
        end = up => end,
        end = down => end,
    }
}

/// Calls `delay` for each chunk as it arrives.
async fn copy_delayed(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut state: ActiveFaults,
    delay: impl Fn() -> Duration,
) -> Option<()> {
    let (sender, mut chunks) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = sender.send((Instant::now() + delay(), buffer[..count].to_vec()));
        }
    };
    let write = async {
        while let Some((due, chunk)) = chunks.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            state.wait_for(|all| !all.contains(&NetworkFault::Stall)).await.ok()?;
            to.write_all(&chunk).await.ok()?;
        }
        Some(())
    };
    tokio::select! {
        end = write => end,
        never = async { read.await; std::future::pending().await } => never,
    }
}
