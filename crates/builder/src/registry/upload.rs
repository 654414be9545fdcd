//! Sends one blob: whole if it is small, and otherwise in chunks, going on after a cut.
//!
//! Registries differ in the chunks that they take and few say so, so a refusal is answered with
//! smaller chunks or with none. No chunk is kept in memory: the content is opened again instead.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use oci_spec::image::Descriptor;
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, LOCATION, RANGE};
use reqwest::{Body, Method, Response, Url};
use slipway_runtime::Backoff;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Repository, authorized, ecr, header};
use crate::error::{BuildError, ErrorKind, Result};
use crate::network::{self, PATIENCE};
use crate::streams::Chunks;

/// The most that GitHub's registry takes at once.
const SMALL_CHUNK: u64 = 4 << 20;
const NO_CHUNKS: u64 = u64::MAX;
/// In a row, with no progress. With the pauses between them, about a minute.
const MAX_SETBACKS: u32 = 8;
/// A registry may read a large blob through again before it answers.
const STALL: Duration = PATIENCE.saturating_mul(5);

/// The size of chunk to begin with.
pub fn usual_chunk_size(host: &str) -> u64 {
    if host == "ghcr.io" {
        SMALL_CHUNK
    } else if host.ends_with(".pkg.dev") || host == "gcr.io" || host.ends_with(".gcr.io") {
        NO_CHUNKS
    } else if ecr::is_ecr(host) {
        // Its parts are of 5 to 20 MiB.
        16 << 20
    } else {
        64 << 20
    }
}

/// An upload that the registry has begun.
struct Session {
    url: Url,
    /// How much the registry is known to have.
    offset: u64,
    min_chunk: u64,
    /// A request was cut, so the registry may have more than `offset`, or have dropped it all.
    is_shaken: bool,
}

enum Stop {
    Cut(BuildError),
    Answer(Response),
    /// The content cannot be read, or may not be sent there.
    Source(BuildError),
}

#[derive(Debug, PartialEq, Eq)]
enum Remedy {
    Resume,
    Restart,
    RestartWith { chunk: u64 },
    GiveUp,
}

/// Where an upload stood when it stopped.
#[derive(Clone, Copy, Default)]
struct Setback {
    is_chunked: bool,
    /// Its requests were larger than [`SMALL_CHUNK`], and need not be.
    can_shrink: bool,
    /// The registry had taken some of it.
    is_under_way: bool,
    is_shaken: bool,
    /// Earlier ones, since it last got further than ever.
    earlier: u32,
    was_denied: bool,
}

impl Setback {
    /// A connection that was cut has no `status`.
    fn remedy(self, status: Option<u16>) -> Remedy {
        let (smaller, whole) =
            (Remedy::RestartWith { chunk: SMALL_CHUNK }, Remedy::RestartWith { chunk: NO_CHUNKS });
        let may_be_too_large = self.can_shrink && !self.is_under_way;
        match status {
            _ if self.earlier >= MAX_SETBACKS => Remedy::GiveUp,
            // A proxy that finds a body too large may hang up before its answer is read.
            None if may_be_too_large && self.earlier == 2 => smaller,
            // A token may expire on the way, but a new one does not at once.
            Some(401 | 403) if self.was_denied => Remedy::GiveUp,
            Some(405 | 501) if self.is_chunked => whole,
            None | Some(401 | 403 | 408 | 429 | 500..) => Remedy::Resume,
            Some(404) => Remedy::Restart,
            Some(413) if may_be_too_large => smaller,
            Some(413) if self.is_under_way => Remedy::GiveUp,
            _ if !self.is_chunked => Remedy::GiveUp,
            _ if self.is_shaken => Remedy::Restart,
            Some(416) if may_be_too_large => smaller,
            _ => whole,
        }
    }
}

/// Where to go on, given the registry's `Range`. ECR's lags behind what it has acknowledged, and
/// `0-0` is also how registries say that they have nothing.
fn resume_at(range: &str, acknowledged: u64, size: u64) -> u64 {
    let last = range.rsplit_once('-').and_then(|(_, last)| last.parse::<u64>().ok());
    last.filter(|last| (1..size).contains(last)).map_or(0, |last| last + 1).max(acknowledged)
}

pub struct Upload<'a, Open> {
    repository: &'a Repository,
    blob: &'a Descriptor,
    open: Open,
    reader: Option<Reader>,
}

impl<'a, Open, Opening> Upload<'a, Open>
where
    Open: Fn() -> Opening,
    Opening: Future<Output = Result<Chunks>>,
{
    pub fn new(repository: &'a Repository, blob: &'a Descriptor, open: Open) -> Self {
        Self { repository, blob, open, reader: None }
    }

    /// `begun` is the registry's answer to the request that began it.
    pub async fn run(mut self, begun: Response) -> Result<()> {
        let Self { repository, blob, .. } = self;
        let mut session = Session::of(&begun).map_err(|error| repository.blame(error))?;
        let mut pauses = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));
        let (mut furthest, mut earlier, mut last_status) = (0, 0, None);
        let mut size = repository.chunk_size.load(Relaxed);
        loop {
            let chunk = Some(size.max(session.min_chunk)).filter(|chunk| *chunk < blob.size());
            let (status, error) = match self.send_rest(&mut session, chunk).await {
                Ok(()) => return Ok(()),
                Err(Stop::Source(error)) => return Err(error),
                Err(Stop::Cut(error)) => (None, repository.blame(error)),
                Err(Stop::Answer(it)) => (Some(it.status().as_u16()), repository.refusal(it).await),
            };
            if session.offset > furthest {
                (furthest, earlier, last_status) = (session.offset, 0, None);
                pauses.reset();
            }
            let failure = Setback {
                is_chunked: chunk.is_some(),
                can_shrink: size != NO_CHUNKS && size.min(blob.size()) > SMALL_CHUNK,
                is_under_way: session.offset > 0,
                is_shaken: session.is_shaken,
                was_denied: matches!(last_status, Some(401 | 403)),
                earlier,
            };
            let remedy = failure.remedy(status);
            (earlier, last_status) = (earlier + 1, status);
            tracing::info!(%error, ?remedy, offset = session.offset, "an upload has stopped");
            match remedy {
                Remedy::GiveUp => return Err(error),
                Remedy::RestartWith { chunk } => {
                    size = chunk;
                    repository.chunk_size.store(chunk, Relaxed);
                }
                Remedy::Resume | Remedy::Restart => pauses.wait().await,
            }
            // Only the last answer may have been lost. This also renews the login.
            if repository.has(blob).await == Ok(true) {
                return Ok(());
            }
            if remedy == Remedy::Resume && chunk.is_some() {
                self.catch_up(&mut session).await;
            } else {
                let begun = repository.begin_upload().await?;
                session = Session::of(&begun).map_err(|error| repository.blame(error))?;
            }
        }
    }

    /// Not every registry answers this. The next chunk then shows whether it can go on.
    async fn catch_up(&mut self, session: &mut Session) {
        let repository = self.repository;
        session.is_shaken = true;
        let Ok(authorization) = repository.authorization_for(&session.url).await else { return };
        let request = repository.http.request(Method::GET, session.url.clone());
        let answer = network::send(&repository.http, authorized(request, authorization)).await;
        if let Ok(answer) = answer.and_then(network::successful) {
            let range = header(&answer, RANGE.as_str());
            session.advance(&answer, resume_at(range, session.offset, self.blob.size()));
            session.is_shaken = true;
        }
    }

    async fn send_rest(&mut self, session: &mut Session, chunk: Option<u64>) -> Result<(), Stop> {
        let size = self.blob.size();
        while let Some(chunk) = chunk.filter(|_| session.offset < size) {
            let length = chunk.min(size - session.offset);
            let url = session.url.clone();
            let answer = self.transmit(Method::PATCH, url, session.offset, length).await?;
            session.advance(&answer, session.offset + length);
        }
        let mut url = session.url.clone();
        url.query_pairs_mut().append_pair("digest", self.blob.digest().as_ref());
        self.transmit(Method::PUT, url, session.offset, size - session.offset).await.map(drop)
    }

    /// One request, with a part of the content as its body.
    async fn transmit(
        &mut self,
        method: Method,
        url: Url,
        start: u64,
        length: u64,
    ) -> Result<Response, Stop> {
        let repository = self.repository;
        let reader = match self.reader.take().filter(|it| it.position <= start || length == 0) {
            Some(reader) => reader,
            None => Reader::new((self.open)().await.map_err(Stop::Source)?),
        };
        let reader = self.reader.insert(reader);
        while length > 0 && reader.position < start {
            reader.next(start - reader.position).await.map_err(Stop::Source)?;
        }

        let authorization = repository.authorization_for(&url).await.map_err(Stop::Cut)?;
        let mut request = authorized(repository.http.request(method.clone(), url), authorization)
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(CONTENT_LENGTH, length);
        if method == Method::PATCH {
            request = request.header(CONTENT_RANGE, format!("{start}-{}", start + length - 1));
        }
        let (sender, mut receiver) = mpsc::channel::<Result<Bytes>>(2);
        let body = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let feed = async move {
            let mut left = length;
            while left > 0 && !sender.is_closed() {
                let piece = match reader.next(left).await {
                    Ok(piece) => piece,
                    Err(error) => return Stop::Source(error),
                };
                left -= piece.len() as u64;
                if timeout(STALL, sender.send(Ok(piece))).await.is_err() {
                    return Stop::Cut(stalled());
                }
            }
            drop(sender);
            tokio::time::sleep(STALL).await;
            Stop::Cut(stalled())
        };
        tokio::select! {
            stop = feed => Err(stop),
            sent = repository.http.send(request.body(Body::wrap_stream(body))) => match sent {
                Ok(answer) if answer.status().is_success() => Ok(answer),
                Ok(answer) => Err(Stop::Answer(answer)),
                Err(error) => Err(match BuildError::from(error) {
                    error if error.kind == ErrorKind::Permanent => {
                        Stop::Source(repository.blame(error))
                    }
                    error => Stop::Cut(error),
                }),
            },
        }
    }
}

impl Session {
    fn of(begun: &Response) -> Result<Self> {
        Ok(Self {
            url: location(begun)
                .ok_or_else(|| BuildError::likely_permanent("it gave no upload address"))?,
            offset: 0,
            min_chunk: header(begun, "oci-chunk-min-length").parse().unwrap_or(0),
            is_shaken: false,
        })
    }

    fn advance(&mut self, answer: &Response, offset: u64) {
        self.url = location(answer).unwrap_or_else(|| self.url.clone());
        (self.offset, self.is_shaken) = (offset, false);
    }
}

fn location(answer: &Response) -> Option<Url> {
    let given = Some(header(answer, LOCATION.as_str())).filter(|text| !text.is_empty());
    answer.url().join(given?).ok()
}

fn stalled() -> BuildError {
    BuildError::transient("an upload stalled")
}

struct Reader {
    chunks: Chunks,
    rest: Bytes,
    position: u64,
}

impl Reader {
    fn new(chunks: Chunks) -> Self {
        Self { chunks, rest: Bytes::new(), position: 0 }
    }

    async fn next(&mut self, most: u64) -> Result<Bytes> {
        while self.rest.is_empty() {
            let next = timeout(STALL, self.chunks.try_next()).await.map_err(|_| stalled())??;
            self.rest =
                next.ok_or_else(|| BuildError::transient("a layer is short of its size"))?;
        }
        let count = most.min(self.rest.len() as u64);
        self.position += count;
        Ok(self.rest.split_to(count as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_chunk_leads_to_smaller_ones_or_none_and_a_refused_blob_to_nothing() {
        let blob = Setback::default();
        let first = Setback { is_chunked: true, can_shrink: true, ..blob };
        let later = Setback { is_under_way: true, ..first };
        let (small, whole) =
            (Remedy::RestartWith { chunk: SMALL_CHUNK }, Remedy::RestartWith { chunk: NO_CHUNKS });
        let cases = [
            (Some(416), first, &small),
            (Some(413), Setback { can_shrink: true, ..blob }, &small),
            (None, Setback { earlier: 2, ..first }, &small),
            (Some(413), Setback { can_shrink: false, ..first }, &whole),
            (Some(405), later, &whole),
            (Some(400), later, &whole),
            (Some(416), Setback { is_shaken: true, ..later }, &Remedy::Restart),
            (Some(404), later, &Remedy::Restart),
            (None, Setback { earlier: 2, ..later }, &Remedy::Resume),
            (Some(401), blob, &Remedy::Resume),
            (Some(403), Setback { was_denied: true, ..later }, &Remedy::GiveUp),
            (Some(502), Setback { earlier: MAX_SETBACKS, ..later }, &Remedy::GiveUp),
            (Some(413), later, &Remedy::GiveUp),
            (Some(400), blob, &Remedy::GiveUp),
        ];
        for (index, (status, failure, expected)) in cases.into_iter().enumerate() {
            assert_eq!(&failure.remedy(status), expected, "case {index}");
        }
    }

    #[test]
    fn a_stated_range_is_believed_only_between_what_was_acknowledged_and_the_end() {
        let stated = ["0-69", "bytes=0-99", "0-9", "0-100", "", "0-18446744073709551615"];
        assert_eq!(stated.map(|range| resume_at(range, 50, 100)), [70, 100, 50, 50, 50, 50]);
        assert_eq!(resume_at("0-0", 0, 100), 0);
    }
}
