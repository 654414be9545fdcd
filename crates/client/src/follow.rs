//! The stream of events, which resumes from its last cursor after a disconnect.

use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use reqwest::Response;
use serde::Serialize;
use slipway_resources::time::backoff;

use crate::sse::{Decoder, SseMessage};
use crate::{Error, Event, Server, server};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// Which events to stream. The default is all that history holds so far.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EventFilter {
    /// Needed unless the caller may watch jobs in all namespaces.
    pub namespace: Option<String>,
    /// As kubectl takes it: `PyTorchJob`, or `pytorchjobs.kubeflow.org`.
    pub kind: Option<String>,
    /// Every job that has had this name.
    pub name: Option<String>,
    /// One job.
    pub uid: Option<String>,
    /// As kubectl's `-l` takes it.
    pub label_selector: Option<String>,
    /// Start after this cursor. 0 is the start of history, and `None` is now.
    pub cursor: Option<u64>,
    /// Keep waiting for new events.
    pub follow: bool,
}

impl Default for EventFilter {
    fn default() -> Self {
        Self {
            namespace: None,
            kind: None,
            name: None,
            uid: None,
            label_selector: None,
            cursor: Some(0),
            follow: false,
        }
    }
}

impl Server {
    /// Opens a stream of events, oldest first, each with its cursor.
    ///
    /// After an error the stream resumes from the last cursor, with backoff, if it is polled again.
    /// Stop at an error that is not [transient](Error::is_transient).
    pub async fn events(
        &self,
        filter: EventFilter,
    ) -> Result<impl Stream<Item = Result<(u64, Event), Error>> + Send + use<>, Error> {
        let mut events = EventStream { server: self.clone(), filter, open: None, failures: 0 };
        events.open = Some(events.connect().await?);
        let batches = stream::unfold(events, |mut events| async move {
            let mut batch = Vec::new();
            match events.read(&mut batch).await {
                Ok(false) => return None,
                Ok(true) => {}
                Err(error) => batch.push(Err(error)),
            }
            Some((stream::iter(batch), events))
        });
        Ok(batches.flatten())
    }
}

struct EventStream {
    server: Server,
    /// Its cursor advances with each event.
    filter: EventFilter,
    open: Option<(Response, Decoder)>,
    /// Reconnections since the stream last delivered anything.
    failures: u32,
}

impl EventStream {
    async fn connect(&self) -> Result<(Response, Decoder), Error> {
        let response = self.server.call(Method::GET, &["events"], &self.filter).await?;
        let content_type = response.headers().get(CONTENT_TYPE);
        if !content_type.is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream")) {
            return Err(Error::Unreadable("it is not a stream of events".into()));
        }
        Ok((response, Decoder::default()))
    }

    /// Reads one chunk, and returns whether there may be more. An error leaves the connection
    /// closed.
    async fn read(&mut self, batch: &mut Vec<Result<(u64, Event), Error>>) -> Result<bool, Error> {
        let (mut response, mut decoder) = match self.open.take() {
            Some(open) => open,
            None => {
                self.failures = self.failures.saturating_add(1);
                tokio::time::sleep(backoff(FIRST_BACKOFF, MAX_BACKOFF, self.failures)).await;
                self.connect().await?
            }
        };
        let chunk = response.chunk().await.map_err(|error| self.server.unreachable(error))?;
        let Some(chunk) = chunk else { return Ok(self.filter.follow) };
        for frame in decoder.push(&chunk)? {
            match self.accept(frame) {
                // The token has expired. The next connection renews it.
                Err(Error::Refused { status: StatusCode::UNAUTHORIZED, .. }) => return Ok(true),
                accepted => batch.extend(accepted?.map(Ok)),
            }
        }
        self.open = Some((response, decoder));
        Ok(true)
    }

    fn accept(&mut self, frame: SseMessage) -> Result<Option<(u64, Event)>, Error> {
        if frame.event.as_deref() == Some("error") {
            return Err(server::problem_error(StatusCode::BAD_GATEWAY, frame.data.as_bytes()));
        }
        // A frame without an id is a keep-alive, so the connection is healthy.
        let Some(id) = frame.id else {
            self.failures = 0;
            return Ok(None);
        };
        let cursor = id.parse::<u64>().map_err(|error| Error::Unreadable(error.into()))?;
        self.filter.cursor = Some(cursor);
        if frame.data.is_empty() {
            return Ok(None);
        }
        self.failures = 0;
        let event =
            serde_json::from_str(&frame.data).map_err(|error| Error::Unreadable(error.into()))?;
        Ok(Some((cursor, event)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use axum::extract::Query;
    use axum::response::IntoResponse;
    use axum::routing::get;

    use super::*;
    use crate::{Credentials, EventData, EventName};

    /// A server whose stream breaks in a new way each time.
    async fn faulty(Query(query): Query<HashMap<String, String>>) -> impl IntoResponse {
        let event =
            Event::new("id".into(), EventName::Running, Default::default(), EventData::default());
        let event = serde_json::to_string(&event).unwrap();
        let problem = |status| format!(r#"{{"status": {status}, "title": "", "detail": "no"}}"#);
        let body = match query.get("cursor").map(String::as_str) {
            None => "id: 4\n\n".to_owned(),
            Some("4") => format!("id: 5\ndata: {event}\n\nid: 6\ndata: {{\"cut"),
            Some("5") => {
                format!("id: 6\ndata: {event}\n\nevent: error\ndata: {}\n\n", problem(503))
            }
            _ => format!("id: 7\ndata: {event}\n\nevent: error\ndata: {}\n\n", problem(403)),
        };
        ([(CONTENT_TYPE, "text/event-stream")], body)
    }

    #[tokio::test]
    async fn a_broken_stream_resumes_after_the_last_whole_event() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/prefix/", listener.local_addr().unwrap());
        let routes = axum::Router::new().route("/prefix/api/v1/events", get(faulty));
        tokio::spawn(axum::serve(listener, routes).into_future());

        let filter = EventFilter { cursor: None, follow: true, ..EventFilter::default() };
        let server = Server::new(&url, Credentials::default()).unwrap();
        let events = server.events(filter).await.unwrap();
        let cursors =
            events.map(|item| item.map(|(cursor, _)| cursor).map_err(|it| it.is_transient()));
        assert_eq!(
            cursors.take(5).collect::<Vec<_>>().await,
            [Ok(5), Ok(6), Err(true), Ok(7), Err(false)]
        );
    }

    #[tokio::test]
    async fn a_stream_that_outlives_its_token_goes_on_with_the_plugins_next() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_owned();
        let issue = move |token: &str| {
            std::fs::write(&path, serde_json::json!({"status": {"token": token}}).to_string())
                .unwrap();
        };
        issue("old");
        let serve = async move |headers: http::HeaderMap, query: Query<HashMap<String, String>>| {
            let expired = r#"{"status": 401, "title": "", "detail": "expired"}"#;
            if !query.contains_key("cursor") {
                issue("new");
                let body = format!("id: 6\n\nevent: error\ndata: {expired}\n\n");
                ([(CONTENT_TYPE, "text/event-stream")], body).into_response()
            } else if headers["authorization"] == "Bearer new" {
                faulty(query).await.into_response()
            } else {
                (StatusCode::UNAUTHORIZED, expired).into_response()
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = axum::Router::new().route("/api/v1/events", get(serve));
        tokio::spawn(axum::serve(listener, routes).into_future());

        let mut config = kube::Config::new(http::Uri::from_static("https://127.0.0.1:1"));
        let plugin = serde_json::json!({"exec": {
            "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never",
            "command": "cat", "args": [file.path()],
        }});
        config.auth_info = serde_json::from_value(plugin).unwrap();
        let server = Server::new(&url, Credentials::from_kubeconfig(&config).unwrap()).unwrap();
        let filter = EventFilter { cursor: None, follow: true, ..EventFilter::default() };
        let mut events = std::pin::pin!(server.events(filter).await.unwrap());
        assert_eq!(events.next().await.unwrap().unwrap().0, 7);
    }
}
