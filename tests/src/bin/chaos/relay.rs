//! A TCP relay on loopback that can cut, stall or delay the connections through it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

/// What a server sends this long after the client's last word is taken for a watch's news.
const UNASKED_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    /// Connections are dropped.
    Cut,
    /// Bytes wait, and arrive late.
    Stall,
    /// Requests are answered, but watches fall so far behind. The bits choose which.
    Lag(u64, Duration),
}

type State = watch::Receiver<Vec<Hindrance>>;

pub struct Relay {
    pub port: u16,
    state: Arc<watch::Sender<Vec<Hindrance>>>,
}

/// The hindrance ends when this is dropped.
pub struct Hindered(Arc<watch::Sender<Vec<Hindrance>>>, Hindrance);

impl Relay {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("loopback has a free port");
        let port = listener.local_addr().expect("it is bound").port();
        let (sender, state) = watch::channel(Vec::new());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, target, state.clone()));
            }
        });
        Self { port, state: Arc::new(sender) }
    }

    pub fn hinder(&self, hindrance: Hindrance) -> Hindered {
        self.state.send_modify(|all| all.push(hindrance));
        Hindered(self.state.clone(), hindrance)
    }
}

impl Drop for Hindered {
    fn drop(&mut self) {
        self.0.send_modify(|all| {
            all.iter().position(|it| *it == self.1).map(|position| all.remove(position));
        });
    }
}

async fn carry(mut client: TcpStream, target: u16, mut state: State) -> Option<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (asked_at, bit, now) = (Mutex::new(Instant::now()), 1 << fastrand::u8(..64), state.clone());
    let up = pump(from_client, to_server, state.clone(), || {
        *asked_at.lock() = Instant::now();
        Duration::ZERO
    });
    let down = pump(from_server, to_client, state.clone(), || {
        let lag = now.borrow().iter().find_map(|it| match it {
            Hindrance::Lag(bits, lag) if bits & bit != 0 => Some(*lag),
            _ => None,
        });
        lag.filter(|_| asked_at.lock().elapsed() > UNASKED_AFTER).unwrap_or_default()
    });
    tokio::select! {
        biased;
        _ = state.wait_for(|all| all.contains(&Hindrance::Cut)) => None,
        end = up => end,
        end = down => end,
    }
}

/// Calls `delay` for each chunk as it arrives.
async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut state: State,
    delay: impl Fn() -> Duration,
) -> Option<()> {
    let (line, mut chunks) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = line.send((Instant::now() + delay(), buffer[..count].to_vec()));
        }
    };
    let write = async {
        while let Some((due, chunk)) = chunks.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            state.wait_for(|all| !all.contains(&Hindrance::Stall)).await.ok()?;
            to.write_all(&chunk).await.ok()?;
        }
        Some(())
    };
    tokio::select! {
        end = write => end,
        never = async { read.await; std::future::pending().await } => never,
    }
}
