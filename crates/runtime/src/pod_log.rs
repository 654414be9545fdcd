//! Reading the two ends of a container's output, in bounded memory and time.
//!
//! A kubelet serves only its newest file of a log, and does not say whether it has rotated others
//! away. So the top of that file counts as the first lines only if its time proves it.

use std::pin::Pin;
use std::time::Duration;

use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use jiff::{SignedDuration, Timestamp};
use kube::api::LogParams;
use slipway_messages::rest::Log;
use slipway_messages::screen::Screen;
use slipway_resources::time::Saturating;

const TIMEOUT: Duration = Duration::from_secs(8);
/// More than a [`Log`] keeps, so that truncation can be detected.
const KEPT_BYTES: usize = 2 * Log::MAX_BYTES;
/// With this many, the first lines and the last have none in common.
const BOTH_ENDS: usize = Log::MAX_HEAD_LINES + Log::MAX_LINES + 1;
/// The runtime splits a longer line into records, and `tailLines` counts records.
const RECORD_BYTES: usize = 16 * 1024;
/// The most that is read for the first lines. Redraws may use it up.
const HEAD_READ_BYTES: i64 = 1 << 20;
/// Too soon after a container's start, which is rounded down, for its log to have been rotated.
const AT_START: SignedDuration = SignedDuration::from_secs(2);
/// The same for a read that follows the log, which cannot begin until the start has been reported.
const WATCH_WITHIN: SignedDuration = SignedDuration::from_secs(5);
/// The kubelet reports these failures only as text, with status 200.
const NO_LOG: &str = "unable to retrieve container logs for ";
const FOLLOWING_FAILED: [&str; 3] =
    ["rpc error: code = ", "failed to create fsnotify watcher", "failed to watch file "];

/// Requests one line more than a [`Log`] keeps, so that truncation can be detected.
pub fn tail_of(container: &str) -> LogParams {
    let container = Some(container.to_owned());
    let lines = Log::MAX_LINES as i64 + 1;
    LogParams { container, tail_lines: Some(lines), ..LogParams::default() }
}

/// Returns the last 64 KiB of the log. `limitBytes` would keep its beginning instead.
pub async fn read(
    client: &kube::Client,
    namespace: &str,
    pod: &str,
    params: &LogParams,
) -> anyhow::Result<String> {
    let text = in_time(async {
        let mut stream = open(client, namespace, pod, params).await?;
        let mut kept = Vec::new();
        let mut chunk = vec![0; KEPT_BYTES];
        loop {
            match stream.read(&mut chunk).await? {
                0 => return Ok(String::from_utf8_lossy(&kept).into_owned()),
                length => kept.extend_from_slice(&chunk[..length]),
            }
            kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
        }
    });
    let text = text.await?;
    anyhow::ensure!(!text.starts_with(NO_LOG), "{text}");
    Ok(text)
}

/// One run of a container.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub client: &'a kube::Client,
    pub namespace: &'a str,
    pub pod: &'a str,
    pub container: &'a str,
    /// The run before the latest restart in place.
    pub previous: bool,
    /// When the run started, by its pod's status. Without it, no lines are known to be the first.
    pub started_at: Option<Timestamp>,
}

/// Lines that are known to be the first of their run.
#[derive(Clone, Debug)]
pub struct Head {
    text: String,
    printed_at: Timestamp,
    is_whole: bool,
}

/// What one request has returned.
#[derive(Default)]
pub struct Output {
    screen: Screen,
    first_at: Option<Timestamp>,
    /// No fewer than the kubelet has sent.
    records: usize,
    /// The bytes so far of a line that has not ended.
    line_bytes: usize,
    failure: Option<String>,
}

/// A request that the kubelet has accepted. It goes on even if the log is deleted.
pub struct Opened(Pin<Box<dyn AsyncBufRead + Send>>);

impl Source<'_> {
    /// Fills in the log's `text`, `cut` and `head`. Only a long log takes a second request.
    pub async fn read(self, log: Log) -> anyhow::Result<Log> {
        Ok(self.complete(log, &self.end().await?, None).await)
    }

    /// The last lines so far.
    pub async fn end(self) -> anyhow::Result<Output> {
        self.read_all(last_lines(), |_| false).await
    }

    /// Asks for the last lines, and for all that follow until the container exits.
    pub async fn follow(self) -> anyhow::Result<Opened> {
        in_time(self.open(LogParams { follow: true, ..last_lines() })).await
    }

    /// Follows a container that has just started, until its first lines are all there or `stop`.
    pub async fn watch_head(self, stop: impl Future<Output = ()>) -> Option<Head> {
        let opened = in_time(self.open(LogParams { follow: true, ..first_lines() })).await.ok()?;
        let is_in_time = Timestamp::now() <= self.started_at?.plus(WATCH_WITHIN);
        let output = opened.read_until(stop, Screen::has_whole_head).await;
        output.head().filter(|_| is_in_time || self.is_from_start(&output, None))
    }

    /// Fills in the log from its `end`. `early` is what [`Self::watch_head`] found.
    pub async fn complete(self, log: Log, end: &Output, early: Option<Head>) -> Log {
        let text = end.screen.text();
        let is_whole_file = end.records < BOTH_ENDS;
        if self.is_from_start(end, early.as_ref()) && is_whole_file {
            return log.with_both_ends(&text);
        }
        let head = match early {
            // This is all of the file, so any first lines have been rotated away.
            early if is_whole_file => early,
            Some(early) if early.is_whole => Some(early),
            early => self.read_head(early.as_ref()).await.or(early),
        };
        let log = Log { cut: head.is_some() || !is_whole_file, ..log }.ending_with(&text);
        Log { head: head.map(|head| head.text).unwrap_or_default(), ..log }
    }

    async fn read_head(self, early: Option<&Head>) -> Option<Head> {
        self.started_at?;
        let output = self.read_all(first_lines(), Screen::has_whole_head).await.ok()?;
        output.head().filter(|_| self.is_from_start(&output, early))
    }

    fn is_from_start(self, output: &Output, early: Option<&Head>) -> bool {
        output.first_at.is_some_and(|at| match early {
            Some(early) => at == early.printed_at,
            None => self.started_at.is_some_and(|start| at <= start.plus(AT_START)),
        })
    }

    async fn read_all(
        self,
        params: LogParams,
        is_enough: fn(&Screen) -> bool,
    ) -> anyhow::Result<Output> {
        in_time(async {
            let mut output = Output::default();
            self.open(params).await?.read_into(&mut output, is_enough).await?;
            output.unless_failed()
        })
        .await
    }

    async fn open(self, params: LogParams) -> anyhow::Result<Opened> {
        let Self { client, namespace, pod, container, previous, .. } = self;
        let container = Some(container.to_owned());
        let params = LogParams { container, previous, timestamps: true, ..params };
        open(client, namespace, pod, &params).await.map(Opened)
    }
}

impl Opened {
    /// All that comes before the container exits, the connection breaks, or `stop`.
    pub async fn finish(self, stop: impl Future<Output = ()>) -> anyhow::Result<Output> {
        self.read_until(stop, |_| false).await.unless_failed()
    }

    async fn read_until(
        self,
        stop: impl Future<Output = ()>,
        is_enough: fn(&Screen) -> bool,
    ) -> Output {
        let mut output = Output::default();
        tokio::select! {
            _ = self.read_into(&mut output, is_enough) => {}
            () = stop => {}
        }
        output
    }

    async fn read_into(
        mut self,
        output: &mut Output,
        is_enough: fn(&Screen) -> bool,
    ) -> std::io::Result<()> {
        let mut piece = Vec::new();
        while !is_enough(&output.screen)
            && (&mut self.0).take(RECORD_BYTES as u64).read_until(b'\n', &mut piece).await? > 0
        {
            // A character that the limit has split waits for its other bytes.
            let last = piece.utf8_chunks().last();
            let whole = piece.len() - last.map_or(0, |chunk| chunk.invalid().len());
            output.add(&String::from_utf8_lossy(&piece[..whole]));
            piece.drain(..whole);
        }
        Ok(())
    }
}

impl Output {
    /// Takes a line with its timestamp, or a piece of a long one.
    fn add(&mut self, mut piece: &str) {
        if self.line_bytes == 0 {
            match piece.split_once(' ').and_then(|(time, text)| Some((time.parse().ok()?, text))) {
                Some((time, text)) => {
                    self.first_at.get_or_insert(time);
                    piece = text;
                }
                None if FOLLOWING_FAILED
                    .iter()
                    .chain([&NO_LOG])
                    .any(|it| piece.starts_with(it)) =>
                {
                    self.failure = Some(piece.to_owned());
                    return;
                }
                None => {}
            }
        }
        let before = self.line_bytes.div_ceil(RECORD_BYTES);
        self.line_bytes += piece.len();
        self.records += self.line_bytes.div_ceil(RECORD_BYTES) - before;
        if piece.ends_with('\n') {
            self.line_bytes = 0;
        }
        self.screen.write(piece);
    }

    fn unless_failed(self) -> anyhow::Result<Self> {
        match self.failure {
            Some(failure) if self.records == 0 => anyhow::bail!("{failure}"),
            _ => Ok(self),
        }
    }

    fn head(&self) -> Option<Head> {
        let text = Log::first_lines(&self.screen.text()).to_owned();
        Some(Head { text, printed_at: self.first_at?, is_whole: self.screen.has_whole_head() })
    }
}

fn last_lines() -> LogParams {
    LogParams { tail_lines: Some(BOTH_ENDS as i64), ..LogParams::default() }
}

fn first_lines() -> LogParams {
    LogParams { limit_bytes: Some(HEAD_READ_BYTES), ..LogParams::default() }
}

async fn open(
    client: &kube::Client,
    namespace: &str,
    pod: &str,
    params: &LogParams,
) -> anyhow::Result<Pin<Box<dyn AsyncBufRead + Send>>> {
    let request = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    Ok(Box::pin(client.request_stream(request.logs(pod, params)?).await?))
}

async fn in_time<T>(read: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let answer = tokio::time::timeout(TIMEOUT, read).await;
    answer.map_err(|_| anyhow::anyhow!("the node gave no answer in {TIMEOUT:?}"))?
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::ops::Range;

    use axum::http::{Request, Response};
    use kube::client::Body;

    use super::*;

    /// The lines with these numbers, one printed in each second.
    fn lines(numbers: Range<i64>) -> Vec<String> {
        let line = |number| format!("{} {number}\n", Timestamp::from_second(number).unwrap());
        numbers.map(line).collect()
    }

    /// Reads from a kubelet whose newest file has these lines, of a container that started at 0.
    async fn kept(file: Vec<String>, early: Option<Range<i64>>) -> anyhow::Result<Log> {
        let kubelet = tower::service_fn(move |request: Request<Body>| {
            let is_tail = request.uri().query().unwrap().contains("tailLines");
            let skipped = if is_tail { file.len().saturating_sub(BOTH_ENDS) } else { 0 };
            let body = Body::from(file[skipped..].concat().into_bytes());
            async { Ok::<_, Infallible>(Response::new(body)) }
        });
        let source = Source {
            client: &kube::Client::new(kubelet, "team"),
            namespace: "team",
            pod: "p",
            container: "c",
            previous: false,
            started_at: Some(Timestamp::UNIX_EPOCH),
        };
        let mut watched = Output::default();
        early.into_iter().flat_map(lines).for_each(|line| watched.add(&line));
        Ok(source.complete(Log::default(), &source.end().await?, watched.head()).await)
    }

    #[tokio::test]
    async fn only_lines_that_are_known_to_be_the_first_are_kept_as_such() {
        let span = |text: &str| {
            let numbers = Vec::from_iter(text.lines().map(|line| line.parse::<i64>().unwrap()));
            numbers.first().map_or(0..0, |first| *first..first + numbers.len() as i64)
        };
        for (file, early, head, text, cut) in [
            (0..5, None, 0..0, 0..5, false),
            (0..1100, None, 0..100, 100..1100, true),
            (0..5000, None, 0..200, 4000..5000, true),
            (9..5000, None, 0..0, 4000..5000, true),
            (9..5000, Some(9..12), 9..209, 4000..5000, true),
            (9..20, Some(9..12), 0..0, 9..20, false),
            (900..5000, Some(9..12), 9..12, 4000..5000, true),
            (900..905, Some(9..500), 9..209, 900..905, true),
        ] {
            let log = kept(lines(file.clone()), early).await.unwrap();
            assert_eq!((span(&log.head), span(&log.text), log.cut), (head, text, cut), "{file:?}");
        }
    }

    #[tokio::test]
    async fn a_long_line_keeps_its_characters_and_the_kubelets_errors_are_not_output() {
        let long = format!("{}\n", "é".repeat(9000));
        let file =
            vec![format!("1970-01-01T00:00:00Z {long}"), "rpc error: code = NotFound".into()];
        assert_eq!(kept(file, None).await.unwrap().text, long);
        assert!(kept(vec![format!("{NO_LOG}containerd://1")], None).await.is_err());
    }
}
