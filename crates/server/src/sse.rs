//! Writes server-sent events to a client of any speed, in bounded memory.
//!
//! A connection buffers at most two small chunks. The batch that they are copied from counts
//! against a budget for the whole server, and is dropped if the client is slow to read it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};

use crate::problem::Failure;

const CHUNK_BYTES: usize = 16 * 1024;
const MAX_CHUNKS: usize = 2;
/// How long a slow client may hold a batch, and so a share of the budget.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// One server-sent event, and the cursor to resume from after it.
pub struct Frame {
    pub cursor: i64,
    pub text: String,
}

impl Frame {
    /// `data` is JSON on one line.
    pub fn new(cursor: i64, data: Option<&str>) -> Self {
        let data = data.map(|data| format!("data: {data}\n")).unwrap_or_default();
        Self { cursor, text: format!("id: {cursor}\n{data}\n") }
    }
}

/// Why a stream ends early.
pub enum StreamError {
    /// The client has disconnected, or the rest of a frame can no longer be sent.
    Disconnected,
    /// The client is sent this as the last event.
    Failed(Failure),
}

impl From<Failure> for StreamError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct SseWriter {
    sender: mpsc::UnboundedSender<io::Result<Bytes>>,
    permits: Arc<Semaphore>,
    partial: Option<PartialFrame>,
}

/// A frame that has been sent in part.
#[derive(Clone, Copy)]
struct PartialFrame {
    cursor: i64,
    length: usize,
    sent: usize,
}

/// Releases its permit once the connection has written it.
struct Chunk {
    bytes: Box<[u8]>,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl SseWriter {
    pub fn new() -> (Self, Body) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let chunks = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let permits = Arc::new(Semaphore::new(MAX_CHUNKS));
        (Self { sender, permits, partial: None }, Body::from_stream(chunks))
    }

    /// Resolves when the client has disconnected.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let sender = self.sender.clone();
        async move { sender.closed().await }
    }

    /// Waits until the connection has space for a chunk.
    pub async fn ready(&self) {
        drop(self.permits.acquire().await);
    }

    /// Returns how many frames were sent whole before the timeout. The next call must start with
    /// the first frame that was not.
    pub async fn send(&mut self, frames: &[Frame]) -> Result<usize, StreamError> {
        let mut sent = match (self.partial, frames.first()) {
            (None, _) => 0,
            (Some(it), Some(next)) if (it.cursor, it.length) == (next.cursor, next.text.len()) => {
                it.sent
            }
            _ => return Err(StreamError::Disconnected),
        };
        let deadline = Instant::now() + SEND_TIMEOUT;
        let mut whole = 0;
        while whole < frames.len() {
            let permit = timeout_at(deadline, self.permits.clone().acquire_owned()).await;
            let Ok(Ok(permit)) = permit else { break };
            let mut chunk = Vec::new();
            while let Some(frame) = frames.get(whole).filter(|_| chunk.len() < CHUNK_BYTES) {
                let length = frame.text.len();
                let end = length.min(sent + CHUNK_BYTES - chunk.len());
                chunk.extend_from_slice(&frame.text.as_bytes()[sent..end]);
                whole += usize::from(end == length);
                sent = if end == length { 0 } else { end };
                let partial = PartialFrame { cursor: frame.cursor, length, sent };
                self.partial = (sent > 0).then_some(partial);
            }
            let chunk = Bytes::from_owner(Chunk { bytes: chunk.into(), _permit: permit });
            self.sender.send(Ok(chunk)).map_err(|_| StreamError::Disconnected)?;
        }
        Ok(whole)
    }

    /// Ends the stream. Within a frame it breaks the connection instead, so the client resumes.
    pub fn end_with(self, last: String) {
        match self.partial {
            Some(_) => self.abort(),
            None => drop(self.sender.send(Ok(last.into()))),
        }
    }

    pub fn abort(self) {
        let _ = self.sender.send(Err(io::ErrorKind::ConnectionAborted.into()));
    }
}
