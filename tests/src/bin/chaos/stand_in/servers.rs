//! The HTTP servers that Slipway calls: a file server for bentos, a registry, and a Notification's
//! endpoint. The last two can be made to answer 503.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use slipway_tests::bento::Sample;
use tokio::net::TcpListener;

use crate::evidence::{items, text};
use crate::observer::SharedEvidence;

const CODE: &str = "# The code of ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FakeServer {
    Registry,
    Endpoint,
}

#[derive(Clone)]
pub struct FakeServers {
    pub url: String,
    evidence_log: SharedEvidence,
    down: Arc<Mutex<Vec<FakeServer>>>,
    /// Blobs by digest, and manifests by path.
    stored: Arc<Mutex<HashMap<String, Bytes>>>,
}

/// The text that identifies one edit of a bento.
pub fn code(name: &str, edit: u64) -> String {
    format!("{name}, edit {edit}")
}

impl FakeServers {
    pub async fn start(evidence_log: &SharedEvidence) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("loopback has a free port");
        let url = format!("http://{}", listener.local_addr().expect("it is bound"));
        let servers = Self {
            url,
            evidence_log: evidence_log.clone(),
            down: Arc::default(),
            stored: Arc::default(),
        };
        let routes = Router::new()
            .route("/bentos/{name}/{edit}", get(bento))
            .route("/v2/{*path}", any(registry))
            .route("/events", post(event));
        tokio::spawn(axum::serve(listener, routes.with_state(servers.clone())).into_future());
        servers
    }

    pub async fn refuse_during(&self, server: FakeServer, work: impl Future<Output = ()>) {
        self.down.lock().push(server);
        work.await;
        let mut down = self.down.lock();
        down.iter().position(|it| *it == server).map(|position| down.remove(position));
    }

    fn ensure_up(&self, server: FakeServer) -> Result<(), StatusCode> {
        if self.down.lock().contains(&server) {
            Err(StatusCode::SERVICE_UNAVAILABLE)
        } else {
            Ok(())
        }
    }

    /// The base image and each environment are there from the start, so only a full build takes a
    /// pod. They have no layers.
    fn prebuilt(&self, path: &str) -> Option<Bytes> {
        let config = json!({
            "config": {"WorkingDir": "/home/bentoml/bento"}, "rootfs": {"diff_ids": []}, "history": [],
        });
        let config = Bytes::from(config.to_string());
        let blob = json!({"mediaType": "", "digest": digest(&config), "size": config.len()});
        self.stored.lock().insert(digest(&config), config);
        let parents = [[0o755, 0, 0]; 3];
        let survey = json!({"parents": parents, "links": [], "has_stock_user": true});
        let notes = json!({"dev.slipway.build": json!({"run": "", "survey": survey}).to_string()});
        let manifest = json!({"config": blob, "layers": [], "annotations": notes});
        (path.starts_with("hub/") || path.contains("/slipway-env-"))
            .then(|| manifest.to_string().into())
    }

    /// Takes a manifest only if it has each of its blobs, as a registry does.
    fn tag(&self, path: String, bytes: Bytes) -> Option<()> {
        let manifest = serde_json::from_slice::<Value>(&bytes).ok()?;
        let mut stored = self.stored.lock();
        let mut code = String::new();
        for blob in items(&manifest["layers"]).iter().chain([&manifest["config"]]) {
            let content = String::from_utf8_lossy(stored.get(text(blob, "/digest"))?);
            code.extend(content.split_once(CODE).and_then(|(_, rest)| rest.lines().next()));
        }
        self.evidence_log.edit(|all| all.images.insert(digest(&bytes), code));
        stored.insert(path, bytes);
        Some(())
    }
}

fn digest(content: &[u8]) -> String {
    Sha256::digest(content).iter().fold("sha256:".to_owned(), |all, it| format!("{all}{it:02x}"))
}

async fn bento(Path((name, edit)): Path<(String, u64)>) -> Vec<u8> {
    Sample::new(&name).with("src/service.py", &format!("{CODE}{}\n", code(&name, edit))).tar()
}

async fn registry(
    State(servers): State<FakeServers>,
    method: Method,
    Path(path): Path<String>,
    Query(query): Query<HashMap<String, String>>,
    body: Bytes,
) -> Result<Response, StatusCode> {
    // Slow, so that faults and edits find builds under way.
    tokio::time::sleep(Duration::from_millis(150)).await;
    servers.ensure_up(FakeServer::Registry)?;
    let blob = path.split_once("/blobs/").map(|(_, digest)| digest);
    match (method, blob) {
        (Method::POST, _) => {
            return Ok(
                (StatusCode::ACCEPTED, [("location", format!("/v2/{path}1"))]).into_response()
            );
        }
        (Method::PUT, Some(_)) if query.get("digest") == Some(&digest(&body)) => {
            servers.stored.lock().insert(digest(&body), body);
        }
        (Method::PUT, None) => servers.tag(path, body).ok_or(StatusCode::BAD_REQUEST)?,
        (Method::GET | Method::HEAD, _) => {
            let found = servers.stored.lock().get(blob.unwrap_or(&path)).cloned();
            let found = found.or_else(|| servers.prebuilt(&path));
            return found.map(IntoResponse::into_response).ok_or(StatusCode::NOT_FOUND);
        }
        _ => return Err(StatusCode::BAD_REQUEST),
    }
    Ok(StatusCode::CREATED.into_response())
}

async fn event(State(servers): State<FakeServers>, body: Bytes) -> Result<(), StatusCode> {
    servers.ensure_up(FakeServer::Endpoint)?;
    let event = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    servers.evidence_log.edit(|all| all.notifications.push(event.into()));
    Ok(())
}
