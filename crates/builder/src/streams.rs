//! SHA-256 digests, and adapters between blocking archive code and asynchronous streams.

use std::io::{self, BufWriter, Read, Write};

use bytes::Bytes;
use futures::stream::{BoxStream, StreamExt};
use ring::digest::{Context, SHA256};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::error::{BuildError, Result, permanent, transient};

pub const CHUNK_BYTES: usize = 256 * 1024;
const CHUNKS_IN_FLIGHT: usize = 8;

pub type Chunks = BoxStream<'static, Result<Bytes>>;

/// Formats a number of bytes for a message.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|(shift, _)| self.0 >> shift > 0) {
            Some((shift, unit)) => write!(f, "{:.1} {unit}", self.0 as f64 / f64::from(1 << shift)),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

/// Digests and counts what is written to it.
pub struct Hasher {
    context: Context,
    pub size: u64,
}

impl Hasher {
    pub fn new() -> Self {
        Self { context: Context::new(&SHA256), size: 0 }
    }

    /// Returns the digest as `sha256:HEX`.
    pub fn finish(self) -> String {
        let digest = self.context.finish();
        let hex = digest.as_ref().iter().map(|byte| format!("{byte:02x}"));
        std::iter::once("sha256:".to_owned()).chain(hex).collect()
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.context.update(bytes);
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn digest(bytes: &[u8]) -> String {
    let mut hasher = Hasher::new();
    hasher.context.update(bytes);
    hasher.finish()
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| permanent!("{error}"))?
}

/// Runs `write` on a blocking thread, and streams its output. Dropping the stream stops it.
pub fn produce(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Chunks {
    let (sender, mut receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, ChannelWriter(sender.clone()));
        if let Err(error) = write(&mut out).and_then(|()| out.flush()) {
            let _ = sender.blocking_send(Err(error.into()));
        }
    });
    futures::stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

struct ChannelWriter(mpsc::Sender<Result<Bytes>>);

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `read` on a blocking thread, with the stream as its input. If both fail, the stream's error
/// is returned, since it caused the other.
pub async fn consume<T: Send + 'static>(
    mut chunks: Chunks,
    read: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, mut receiver) = mpsc::channel::<Bytes>(CHUNKS_IN_FLIGHT);
    let forward = async move {
        while let Some(chunk) = chunks.next().await {
            if sender.send(chunk?).await.is_err() {
                break;
            }
        }
        Ok::<_, BuildError>(())
    };
    let received = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    let mut input = SyncIoBridge::new(StreamReader::new(received.map(io::Result::Ok)));
    let (forwarded, result) = tokio::join!(forward, blocking(move || read(&mut input)));
    forwarded.and(result)
}

pub async fn collect(mut chunks: Chunks, limit: usize) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    while let Some(chunk) = chunks.next().await {
        all.extend_from_slice(&chunk?);
        if all.len() > limit {
            return Err(permanent!("the answer is over {} KiB", limit >> 10));
        }
    }
    Ok(all)
}

/// Fails unless the stream has exactly `size` bytes.
pub fn exactly(size: u64, chunks: Chunks) -> Chunks {
    let next = |(mut chunks, left): (Chunks, u64)| async move {
        match chunks.next().await.transpose()? {
            None if left == 0 => Ok(None),
            Some(chunk) if chunk.len() as u64 <= left => {
                let left = left - chunk.len() as u64;
                Ok(Some((chunk, (chunks, left))))
            }
            _ => Err(transient!("a layer does not have its stated size")),
        }
    };
    futures::stream::try_unfold((chunks, size), next).boxed()
}
