//! Writing a stream to a reader of any speed, in bounded memory.
//!
//! A reader's connection holds two small pieces at most. The batch that they are copied from counts
//! against a budget for the whole server, and is dropped if the reader is slow to take it.

use std::{io, sync::Arc, time::Duration};

use axum::body::{Body, Bytes};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};

const PIECE_BYTES: usize = 16 * 1024;
const PIECES: usize = 2;
/// How long a reader may keep a batch from the others.
const HOLD: Duration = Duration::from_secs(1);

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

/// The reader has gone, or the rest of a frame can no longer be sent.
#[derive(Debug)]
pub struct Broken;

pub struct Outlet {
    sender: mpsc::UnboundedSender<io::Result<Bytes>>,
    room: Arc<Semaphore>,
    unfinished: Option<Unfinished>,
}

/// A frame of which the reader has the beginning.
#[derive(Clone, Copy)]
struct Unfinished {
    cursor: i64,
    length: usize,
    sent: usize,
}

/// Gives its room back once the connection has written it.
struct Piece {
    bytes: Box<[u8]>,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Outlet {
    pub fn new() -> (Self, Body) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let pieces = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let room = Arc::new(Semaphore::new(PIECES));
        (Self { sender, room, unfinished: None }, Body::from_stream(pieces))
    }

    /// Ends when the reader has gone.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let sender = self.sender.clone();
        async move { sender.closed().await }
    }

    /// Waits until the reader can take more.
    pub async fn ready(&self) {
        drop(self.room.acquire().await);
    }

    /// Returns how many frames the reader took whole in time. The next call must start with the
    /// first that it did not.
    pub async fn send(&mut self, frames: &[Frame]) -> Result<usize, Broken> {
        let mut sent = match (self.unfinished, frames.first()) {
            (None, _) => 0,
            (Some(it), Some(next)) if (it.cursor, it.length) == (next.cursor, next.text.len()) => {
                it.sent
            }
            _ => return Err(Broken),
        };
        let (deadline, mut whole) = (Instant::now() + HOLD, 0);
        while whole < frames.len() {
            let room = timeout_at(deadline, self.room.clone().acquire_owned()).await;
            let Ok(Ok(room)) = room else { break };
            let mut piece = Vec::new();
            while let Some(frame) = frames.get(whole).filter(|_| piece.len() < PIECE_BYTES) {
                let length = frame.text.len();
                let end = length.min(sent + PIECE_BYTES - piece.len());
                piece.extend_from_slice(&frame.text.as_bytes()[sent..end]);
                (whole, sent) = if end == length { (whole + 1, 0) } else { (whole, end) };
                let unfinished = Unfinished { cursor: frame.cursor, length, sent };
                self.unfinished = (sent > 0).then_some(unfinished);
            }
            let piece = Bytes::from_owner(Piece { bytes: piece.into(), _room: room });
            self.sender.send(Ok(piece)).map_err(|_| Broken)?;
        }
        Ok(whole)
    }

    /// Ends the stream. Within a frame it breaks the connection instead, so the client resumes.
    pub fn end_with(self, last: String) {
        match self.unfinished {
            Some(_) => self.break_off(),
            None => drop(self.sender.send(Ok(last.into()))),
        }
    }

    pub fn break_off(self) {
        let _ = self.sender.send(Err(io::ErrorKind::ConnectionAborted.into()));
    }
}
