//! `/api/v1/events`: server-sent events, resumable from any cursor.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{
        IntoResponse,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::{StreamExt, stream};
use serde::Deserialize;
use slipway_store::Filter;
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;

use crate::{
    Server,
    access::Caller,
    feed::Seat,
    filter::Choice,
    problem::{Failure, Query, Result},
};

/// How many cursors one read covers, which bounds its time and memory whatever the filter.
const WINDOW: i64 = 1000;
const REVIEW_EVERY: Duration = Duration::from_secs(30);

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StreamQuery {
    /// Needed unless you may watch jobs in all namespaces.
    namespace: Option<String>,
    /// As kubectl takes it: `PyTorchJob`, or `pytorchjobs.kubeflow.org`.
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
    let choice = Choice { namespace, kind, api_version, name, label_selector };
    let mut filter = choice.filter(&server.access, &caller, "watch").await?;
    filter.uid = query.uid.filter(|uid| !uid.is_empty());
    let follow = query.follow.unwrap_or(true);
    if follow {
        // No report reaches history without NATS, so the stream would only be silent.
        server.context.bus().check().map_err(Failure::unavailable)?;
    }
    let seat = server.feed.seat(&caller.name)?;
    let end = server.store.last_cursor().await?;
    let cursor = kept(start(&headers, query.cursor, end)?, server.store.pruned_cursors().await?)?;

    let review_at = Instant::now() + REVIEW_EVERY;
    let reader = Reader {
        server,
        caller,
        choice,
        filter,
        seat,
        cursor,
        end,
        follow,
        review_at,
        owes_cursor: true,
    };
    let batches = stream::unfold(Some(reader), async |reader| {
        let mut reader = reader?;
        match reader.next().await {
            Ok(batch) => Some((batch?, Some(reader))),
            Err(failure) => {
                let last = Event::default().event("error").json_data(failure.into_problem());
                Some((Vec::from_iter(last), None))
            }
        }
    });
    // Gives the client a cursor to resume from before any event has come.
    let events = stream::iter([Event::default().id(cursor.to_string())])
        .chain(batches.flat_map(stream::iter))
        .map(Ok::<_, Infallible>);
    // nginx would hold events back until its buffer is full.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())))
}

fn start(headers: &HeaderMap, asked: Option<i64>, end: i64) -> Result<i64> {
    let cursor = match headers.get("last-event-id").filter(|value| !value.is_empty()) {
        Some(value) => value.to_str().ok().and_then(|value| value.parse().ok()),
        None => Some(asked.unwrap_or(end)),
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

/// Where to read from, now that retention has taken events up to the cursor `pruned`.
fn kept(cursor: i64, (before_oldest, pruned): (i64, i64)) -> Result<i64> {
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

struct Reader {
    server: Arc<Server>,
    caller: Caller,
    choice: Choice,
    filter: Filter,
    seat: Seat,
    /// Everything up to here has been sent.
    cursor: i64,
    /// History is known to reach this far.
    end: i64,
    follow: bool,
    review_at: Instant,
    /// A client whose filter matches nothing must move on too, or retention would overtake it.
    owes_cursor: bool,
}

impl Reader {
    /// The next events, which may be none. `None` ends the stream.
    async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        let shutdown = self.server.context.shutdown().clone();
        match shutdown.run_until_cancelled(self.read()).await {
            Some(batch) => batch,
            None if self.follow => Ok(None),
            // A quiet end would pass for the end of history.
            None => Err(Failure::unavailable("The server is stopping; resume from your cursor.")),
        }
    }

    async fn read(&mut self) -> Result<Option<Vec<Event>>> {
        if self.cursor >= self.end {
            if !self.follow {
                return Ok(None);
            }
            let newer = self.seat.last_cursor.wait_for(|&last| last > self.cursor);
            if let Ok(Ok(last)) = timeout_at(self.review_at, newer).await {
                self.end = *last;
            }
        }
        if Instant::now() >= self.review_at {
            self.review().await?;
        }
        let through = self.end.min(self.cursor + WINDOW);
        let found =
            self.server.store.events_between(&self.filter, self.cursor + 1..=through).await?;
        self.cursor = through;
        let message = |event: slipway_store::OutboxEvent| {
            Event::default().id(event.cursor.to_string()).data(event.payload)
        };
        let is_told = found.last().is_some_and(|last| last.cursor == through);
        let is_due = through == self.end && std::mem::take(&mut self.owes_cursor);
        let mark = (is_due && !is_told).then(|| Event::default().id(through.to_string()));
        Ok(Some(found.into_iter().map(message).chain(mark).collect()))
    }

    /// A stream must not outlive its token, or the caller's rights.
    async fn review(&mut self) -> Result<()> {
        let filter = self.choice.filter(&self.server.access, &self.caller, "watch").await?;
        self.filter.visible = filter.visible;
        (self.review_at, self.owes_cursor) = (Instant::now() + REVIEW_EVERY, true);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_wins_over_the_query_and_the_default_is_now() {
        let from = |header: &str, asked| {
            let mut headers = HeaderMap::new();
            headers.insert("last-event-id", header.parse().unwrap());
            start(&headers, asked, 9).map_err(|failure| failure.into_problem().status)
        };
        assert_eq!(from("", None), Ok(9));
        assert_eq!(from("", Some(0)), Ok(0));
        assert_eq!(from("4", Some(0)), Ok(4));
        assert_eq!(from("10", None), Err(410));
        assert_eq!(from("x", None), Err(400));
        assert_eq!(from("", Some(-1)), Err(400));
    }
}
