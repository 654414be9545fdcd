//! Uploads one blob: in one request if it is small, and otherwise in chunks, resuming after an
//! interruption.
//!
//! Registries differ in the chunk sizes that they accept, and few advertise them, so a refused
//! upload is retried with smaller chunks or with none. No chunk is buffered: to resend one, the
//! content is opened again.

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
use crate::error::{BuildError, ErrorContext, ErrorKind, Result, likely_permanent, transient};
use crate::network::{self, TIMEOUT};
use crate::streams::Chunks;

/// The most that GitHub's registry takes at once.
const SMALL_CHUNK: u64 = 4 << 20;
const NO_CHUNKS: u64 = u64::MAX;
/// Consecutive failures without progress. With back-off, they take about a minute.
const MAX_FAILURES: u32 = 8;
/// Long, because a registry may read a large blob again before it answers.
const STALL_TIMEOUT: Duration = TIMEOUT.saturating_mul(5);

/// The size of chunk to begin with.
pub fn default_chunk_size(host: &str) -> u64 {
    if host == "ghcr.io" {
        SMALL_CHUNK
    } else if host.ends_with(".pkg.dev") || host == "gcr.io" || host.ends_with(".gcr.io") {
        NO_CHUNKS
    } else if ecr::is_ecr(host) {
        // ECR takes 5 to 20 MiB a part.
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
    /// A request was interrupted, so the registry may have more than `offset`, or may have dropped
    /// it all.
    was_interrupted: bool,
}

enum UploadError {
    Interrupted(BuildError),
    Refused(Response),
    /// The content cannot be read, or the address guard refuses the destination.
    Fatal(BuildError),
}

#[derive(Debug, PartialEq, Eq)]
enum Recovery {
    Resume,
    Restart,
    RestartWith { chunk: u64 },
    GiveUp,
}

/// The state of an upload when a request failed.
#[derive(Clone, Copy, Default)]
struct Failure {
    is_chunked: bool,
    /// The requests were larger than [`SMALL_CHUNK`], and could be made smaller.
    can_shrink: bool,
    /// The registry had accepted part of the blob.
    has_progress: bool,
    was_interrupted: bool,
    /// The failures since the upload last reached a new offset.
    earlier_failures: u32,
    /// The previous failure was a 401 or a 403.
    was_denied: bool,
}

impl Failure {
    /// `status` is `None` if the connection was interrupted.
    fn recovery(self, status: Option<u16>) -> Recovery {
        let smaller = Recovery::RestartWith { chunk: SMALL_CHUNK };
        let whole = Recovery::RestartWith { chunk: NO_CHUNKS };
        let may_be_too_large = self.can_shrink && !self.has_progress;
        match status {
            _ if self.earlier_failures >= MAX_FAILURES => Recovery::GiveUp,
            // A proxy that finds a body too large may hang up before its answer is read.
            None if may_be_too_large && self.earlier_failures == 2 => smaller,
            // A token may expire during an upload, but a second denial comes with a new token.
            Some(401 | 403) if self.was_denied => Recovery::GiveUp,
            Some(405 | 501) if self.is_chunked => whole,
            None | Some(401 | 403 | 408 | 429 | 500..) => Recovery::Resume,
            Some(404) => Recovery::Restart,
            Some(413) if may_be_too_large => smaller,
            Some(413) if self.has_progress => Recovery::GiveUp,
            _ if !self.is_chunked => Recovery::GiveUp,
            _ if self.was_interrupted => Recovery::Restart,
            Some(416) if may_be_too_large => smaller,
            _ => whole,
        }
    }
}

/// The offset to resume at, given the registry's `Range` header. ECR's lags behind what it has
/// acknowledged, and `0-0` is also how registries say that they have nothing.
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

    /// `started` is the registry's response to the request that started the upload.
    pub async fn run(mut self, started: Response) -> Result<()> {
        let Self { repository, blob, .. } = self;
        let mut session = Session::of(&started).context(repository)?;
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));
        let mut furthest = 0;
        let mut earlier_failures = 0;
        let mut last_status = None;
        let mut size = repository.chunk_size.load(Relaxed);
        loop {
            let chunk = Some(size.max(session.min_chunk)).filter(|chunk| *chunk < blob.size());
            let (status, error) = match self.send_rest(&mut session, chunk).await {
                Ok(()) => return Ok(()),
                Err(UploadError::Fatal(error)) => return Err(error),
                Err(UploadError::Interrupted(error)) => (None, error.context(repository)),
                Err(UploadError::Refused(it)) => {
                    (Some(it.status().as_u16()), repository.error_from(it).await)
                }
            };
            if session.offset > furthest {
                furthest = session.offset;
                earlier_failures = 0;
                last_status = None;
                backoff.reset();
            }
            let failure = Failure {
                is_chunked: chunk.is_some(),
                can_shrink: size != NO_CHUNKS && size.min(blob.size()) > SMALL_CHUNK,
                has_progress: session.offset > 0,
                was_interrupted: session.was_interrupted,
                was_denied: matches!(last_status, Some(401 | 403)),
                earlier_failures,
            };
            let recovery = failure.recovery(status);
            earlier_failures += 1;
            last_status = status;
            tracing::info!(%error, ?recovery, offset = session.offset, "an upload has stopped");
            match recovery {
                Recovery::GiveUp => return Err(error),
                Recovery::RestartWith { chunk } => {
                    size = chunk;
                    repository.chunk_size.store(chunk, Relaxed);
                }
                Recovery::Resume | Recovery::Restart => backoff.wait().await,
            }
            // The upload may have finished, with only the last response lost. This also renews the
            // login.
            if repository.has(blob).await == Ok(true) {
                return Ok(());
            }
            if recovery == Recovery::Resume && chunk.is_some() {
                self.query_offset(&mut session).await;
            } else {
                let started = repository.begin_upload().await?;
                session = Session::of(&started).context(repository)?;
            }
        }
    }

    /// Asks how much the registry has. Not every registry answers, and then the next chunk shows
    /// whether the upload can resume.
    async fn query_offset(&mut self, session: &mut Session) {
        let repository = self.repository;
        session.was_interrupted = true;
        let Ok(authorization) = repository.authorization_for(&session.url).await else { return };
        let request = repository.http.request(Method::GET, session.url.clone());
        let answer = network::send(&repository.http, authorized(request, authorization)).await;
        if let Ok(answer) = answer.and_then(network::successful) {
            let range = header(&answer, RANGE.as_str());
            session.advance(&answer, resume_at(range, session.offset, self.blob.size()));
            session.was_interrupted = true;
        }
    }

    async fn send_rest(
        &mut self,
        session: &mut Session,
        chunk: Option<u64>,
    ) -> Result<(), UploadError> {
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
    ) -> Result<Response, UploadError> {
        let repository = self.repository;
        let reader = match self.reader.take().filter(|it| it.position <= start || length == 0) {
            Some(reader) => reader,
            None => Reader::new((self.open)().await.map_err(UploadError::Fatal)?),
        };
        let reader = self.reader.insert(reader);
        while length > 0 && reader.position < start {
            reader.next(start - reader.position).await.map_err(UploadError::Fatal)?;
        }

        let authorization =
            repository.authorization_for(&url).await.map_err(UploadError::Interrupted)?;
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
                    Err(error) => return UploadError::Fatal(error),
                };
                left -= piece.len() as u64;
                if timeout(STALL_TIMEOUT, sender.send(Ok(piece))).await.is_err() {
                    return UploadError::Interrupted(stalled());
                }
            }
            drop(sender);
            tokio::time::sleep(STALL_TIMEOUT).await;
            UploadError::Interrupted(stalled())
        };
        tokio::select! {
            error = feed => Err(error),
            sent = repository.http.send(request.body(Body::wrap_stream(body))) => match sent {
                Ok(answer) if answer.status().is_success() => Ok(answer),
                Ok(answer) => Err(UploadError::Refused(answer)),
                Err(error) => Err(match BuildError::from(error) {
                    error if error.kind != ErrorKind::Permanent => UploadError::Interrupted(error),
                    error => UploadError::Fatal(error.context(repository)),
                }),
            },
        }
    }
}

impl Session {
    fn of(started: &Response) -> Result<Self> {
        Ok(Self {
            url: location(started).ok_or_else(|| likely_permanent!("it gave no upload address"))?,
            offset: 0,
            min_chunk: header(started, "oci-chunk-min-length").parse().unwrap_or(0),
            was_interrupted: false,
        })
    }

    fn advance(&mut self, answer: &Response, offset: u64) {
        self.url = location(answer).unwrap_or_else(|| self.url.clone());
        self.offset = offset;
        self.was_interrupted = false;
    }
}

fn location(answer: &Response) -> Option<Url> {
    let given = Some(header(answer, LOCATION.as_str())).filter(|text| !text.is_empty());
    answer.url().join(given?).ok()
}

fn stalled() -> BuildError {
    transient!("an upload stalled")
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
            let next =
                timeout(STALL_TIMEOUT, self.chunks.try_next()).await.map_err(|_| stalled())??;
            self.rest = next.ok_or_else(|| transient!("a layer is short of its size"))?;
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
        let blob = Failure::default();
        let first = Failure { is_chunked: true, can_shrink: true, ..blob };
        let later = Failure { has_progress: true, ..first };
        let (small, whole) = (
            Recovery::RestartWith { chunk: SMALL_CHUNK },
            Recovery::RestartWith { chunk: NO_CHUNKS },
        );
        let cases = [
            (Some(416), first, &small),
            (Some(413), Failure { can_shrink: true, ..blob }, &small),
            (None, Failure { earlier_failures: 2, ..first }, &small),
            (Some(413), Failure { can_shrink: false, ..first }, &whole),
            (Some(405), later, &whole),
            (Some(400), later, &whole),
            (Some(416), Failure { was_interrupted: true, ..later }, &Recovery::Restart),
            (Some(404), later, &Recovery::Restart),
            (None, Failure { earlier_failures: 2, ..later }, &Recovery::Resume),
            (Some(401), blob, &Recovery::Resume),
            (Some(403), Failure { was_denied: true, ..later }, &Recovery::GiveUp),
            (Some(502), Failure { earlier_failures: MAX_FAILURES, ..later }, &Recovery::GiveUp),
            (Some(413), later, &Recovery::GiveUp),
            (Some(400), blob, &Recovery::GiveUp),
        ];
        for (index, (status, failure, expected)) in cases.into_iter().enumerate() {
            assert_eq!(&failure.recovery(status), expected, "case {index}");
        }
    }

    #[test]
    fn a_stated_range_is_believed_only_between_what_was_acknowledged_and_the_end() {
        let stated = ["0-69", "bytes=0-99", "0-9", "0-100", "", "0-18446744073709551615"];
        assert_eq!(stated.map(|range| resume_at(range, 50, 100)), [70, 100, 50, 50, 50, 50]);
        assert_eq!(resume_at("0-0", 0, 100), 0);
    }
}
