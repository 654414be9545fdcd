//! `/api/v1/events`: server-sent events, resumable from any cursor.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;
use slipway_messages::event::Event;
use slipway_messages::output::MayHoldOutput;
use slipway_store::{Filter, OutboxEvent};
use tokio::time::{Instant, timeout};
use utoipa::IntoParams;

use crate::Server;
use crate::access::Caller;
use crate::feed::StreamPermit;
use crate::filter::JobSelection;
use crate::problem::{Failure, Query, Result};
use crate::sse::{Frame, SseWriter, StreamError};

/// How many cursors one read covers, which bounds its time whatever the filter.
const WINDOW: i64 = 1000;
/// More than a full batch with the largest event that any release has stored.
const READ_BYTES: u32 = 1 << 20;
const REVIEW_INTERVAL: Duration = Duration::from_secs(30);
/// An idle stream checks for work this often, and sends a keep-alive every other time.
const TICK: Duration = Duration::from_secs(7);

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StreamQuery {
    /// Needed unless you may watch jobs in all namespaces.
    namespace: Option<String>,
    /// As kubectl takes it: `PyTorchJob`, `pytorchjobs.kubeflow.org` or `job.batch`.
    kind: Option<String>,
    api_version: Option<String>,
    name: Option<String>,
    uid: Option<String>,
    /// As kubectl's `-l` takes it.
    label_selector: Option<String>,
    /// Start after this cursor; 0 is the start of history. Without one, start now.
    #[param(minimum = 0)]
    cursor: Option<i64>,
    /// `false` ends the stream once it has caught up.
    #[param(default = true)]
    follow: Option<bool>,
}

/// The CloudEvents of the chosen jobs, as they happen.
///
/// Each message's `id` is its cursor. A message of the type `error` holds a problem, and ends the
/// stream.
#[utoipa::path(get, path = "/api/v1/events", tag = "events",
    params(StreamQuery,
        ("Last-Event-ID" = Option<i64>, Header, description = "Takes the place of `cursor`")),
    responses(
        (status = OK, description = "The stream", content_type = "text/event-stream", body = String),
        Failure))]
pub async fn stream_events(
    State(server): State<Arc<Server>>,
    caller: Caller,
    headers: HeaderMap,
    Query(query): Query<StreamQuery>,
) -> Result<impl IntoResponse> {
    let StreamQuery { namespace, kind, api_version, name, label_selector, .. } = query;
    let selection = JobSelection { namespace, kind, api_version, name, label_selector };
    let mut filter = selection.filter(&caller, "watch").await?;
    filter.uid = query.uid.filter(|uid| !uid.is_empty());
    let follow = query.follow.unwrap_or(true);
    if follow {
        check_bus(&server)?;
    }
    let permit = server.feed.acquire(&caller.name)?;
    let end = server.store.last_cursor().await?;
    let cursor = start_cursor(&headers, query.cursor, end)?;
    let cursor = retained_cursor(cursor, server.store.pruned_cursors().await?)?;

    let subscription = Subscription {
        reads_logs: caller.may_read_all_logs(&filter).await?,
        server,
        caller,
        selection,
        filter,
        permit,
        cursor,
        end,
        follow,
        review_at: Instant::now() + REVIEW_INTERVAL,
        must_send_cursor: true,
    };
    let (writer, body) = SseWriter::new();
    tokio::spawn(subscription.serve(writer));
    // nginx would hold events back until its buffer is full.
    let unbuffered = ("x-accel-buffering", "no");
    Ok(([("content-type", "text/event-stream"), ("cache-control", "no-cache"), unbuffered], body))
}

/// No report reaches history without NATS, so a stream would look healthy and stay empty.
fn check_bus(server: &Server) -> Result<()> {
    server.context.bus().check().map_err(Failure::unavailable)
}

fn start_cursor(headers: &HeaderMap, requested: Option<i64>, end: i64) -> Result<i64> {
    let cursor = match headers.get("last-event-id").filter(|value| !value.is_empty()) {
        Some(value) => value.to_str().ok().and_then(|value| value.parse().ok()),
        None => Some(requested.unwrap_or(end)),
    };
    match cursor {
        Some(cursor) if cursor > end => Err(Failure::new(
            StatusCode::GONE,
            format!(
                "History ends at the cursor {end}; it may have been restored from a backup. \
                 Start again from an earlier cursor, and drop repeats by id."
            ),
        )),
        Some(cursor @ 0..) => Ok(cursor),
        _ => Err(Failure::bad_request("cursor and Last-Event-ID must be whole numbers from 0.")),
    }
}

/// Where to read from, given that retention has deleted events up to the cursor `pruned`.
fn retained_cursor(cursor: i64, (before_oldest, pruned): (i64, i64)) -> Result<i64> {
    match cursor {
        0 => Ok(before_oldest),
        _ if cursor >= pruned => Ok(cursor),
        _ => Err(Failure::new(
            StatusCode::GONE,
            format!(
                "Retention has taken events up to the cursor {pruned}. Start again from there, \
                 or from 0 for all that is kept."
            ),
        )),
    }
}

struct Subscription {
    server: Arc<Server>,
    caller: Caller,
    selection: JobSelection,
    filter: Filter,
    reads_logs: bool,
    permit: StreamPermit,
    /// Everything up to here has been sent.
    cursor: i64,
    /// History is known to reach this far.
    end: i64,
    follow: bool,
    review_at: Instant,
    /// The cursor is due to be sent even without an event. Otherwise the cursor of a client whose
    /// filter matches nothing would fall behind retention.
    must_send_cursor: bool,
}

impl Subscription {
    async fn serve(mut self, mut writer: SseWriter) {
        let shutdown = self.server.context.shutdown().clone();
        let gone = writer.closed();
        let ending = tokio::select! {
            ending = shutdown.run_until_cancelled(self.send_events(&mut writer)) => ending,
            () = gone => return,
        };
        let failure = match ending {
            Some(Ok(())) => return,
            Some(Err(StreamError::Disconnected)) => return writer.abort(),
            Some(Err(StreamError::Failed(failure))) => failure,
            None if self.follow => return writer.end_with(":\n\n".to_owned()),
            // Without an error, the client would take the end of the stream for the end of history.
            None => Failure::unavailable("The server is stopping; resume from your cursor."),
        };
        writer.end_with(format!("event: error\ndata: {}\n\n", json!(failure.into_problem())));
    }

    async fn send_events(
        &mut self,
        writer: &mut SseWriter,
    ) -> std::result::Result<(), StreamError> {
        // Gives the client a cursor to resume from before any event has come.
        writer.send(&[Frame::new(self.cursor, None)]).await?;
        let mut last_sent_at = Instant::now();
        while self.follow || self.cursor < self.end {
            if self.cursor >= self.end {
                let newer = self.permit.last_cursor.wait_for(|&last| last > self.cursor);
                match timeout(TICK, newer).await {
                    Ok(Ok(last)) => self.end = *last,
                    _ => check_bus(&self.server)?,
                }
            }
            writer.ready().await;
            if Instant::now() >= self.review_at {
                self.review().await?;
            }
            let server = self.server.clone();
            // The size of a read is unknown beforehand, so the maximum is reserved and the rest
            // released.
            let share = server.feed.budget.acquire_many(READ_BYTES).await;
            let mut share = share.map_err(Failure::unavailable)?;
            let (mut frames, through) = self.read().await?;
            if frames.is_empty() && last_sent_at.elapsed() >= 2 * TICK {
                frames.push(Frame { cursor: through, text: ":\n\n".to_owned() });
            }
            let bytes: usize = frames.iter().map(|frame| frame.text.len()).sum();
            drop(share.split(share.num_permits().saturating_sub(bytes)));
            let whole = writer.send(&frames).await?;
            // Frames that a slow client did not accept are read from Postgres again later.
            self.cursor = match whole {
                _ if whole == frames.len() => through,
                0 => self.cursor,
                _ => frames[whole - 1].cursor,
            };
            if !frames.is_empty() {
                last_sent_at = Instant::now();
            }
        }
        Ok(())
    }

    /// The next frames, which may be none, and the last cursor that the read covered.
    async fn read(&mut self) -> Result<(Vec<Frame>, i64)> {
        let mut frames = Vec::new();
        let mut through = self.cursor;
        if self.cursor < self.end {
            let _read_permit = self.server.feed.reads.acquire().await;
            let cursors = self.cursor + 1..=self.end.min(self.cursor + WINDOW);
            let batch = self.server.store.events_between(&self.filter, cursors).await?;
            frames.extend(batch.events.into_iter().filter_map(|event| self.frame(event)));
            through = batch.through;
        }
        let cursor_is_sent = frames.last().is_some_and(|last| last.cursor == through);
        if through >= self.end && std::mem::take(&mut self.must_send_cursor) && !cursor_is_sent {
            frames.push(Frame::new(through, None));
        }
        Ok((frames, through))
    }

    fn frame(&self, OutboxEvent { cursor, mut payload, .. }: OutboxEvent) -> Option<Frame> {
        let read = serde_json::from_str::<Event>(&payload).ok().filter(|_| !payload.contains('\n'));
        let Some(mut event) = read else {
            tracing::warn!(cursor, "passing over an event that cannot be read");
            return None;
        };
        let original = event.data.message.clone();
        event.withhold_output();
        if !self.reads_logs && event.data.message != original {
            payload = serde_json::to_string(&event).ok()?;
        }
        Some(Frame::new(cursor, Some(&payload)))
    }

    /// Reviews access again, so that a stream ends when its token expires or its rights are
    /// revoked.
    async fn review(&mut self) -> Result<()> {
        self.filter.visible = self.selection.filter(&self.caller, "watch").await?.visible;
        self.reads_logs = self.caller.may_read_all_logs(&self.filter).await?;
        self.review_at = Instant::now() + REVIEW_INTERVAL;
        self.must_send_cursor = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_wins_over_the_query_and_the_default_is_now() {
        let from = |header: &str, requested| {
            let mut headers = HeaderMap::new();
            headers.insert("last-event-id", header.parse().unwrap());
            start_cursor(&headers, requested, 9).map_err(|failure| failure.into_problem().status)
        };
        assert_eq!(from("", None), Ok(9));
        assert_eq!(from("", Some(0)), Ok(0));
        assert_eq!(from("4", Some(0)), Ok(4));
        assert_eq!(from("10", None), Err(410));
        assert_eq!(from("x", None), Err(400));
        assert_eq!(from("", Some(-1)), Err(400));
    }
}
