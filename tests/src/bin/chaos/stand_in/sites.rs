//! The HTTP servers that Slipway calls: a shelf of bentos, a registry, and a Notification's
//! endpoint. Each can be made to answer 503.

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
use crate::witness::Record;

const CODE: &str = "# The code of ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Registry,
    Endpoint,
}

#[derive(Clone)]
pub struct Sites {
    pub url: String,
    record: Record,
    down: Arc<Mutex<Vec<Site>>>,
    /// Blobs by digest, and manifests by path.
    stored: Arc<Mutex<HashMap<String, Bytes>>>,
}

/// What tells one edit of a bento from any other.
pub fn code(name: &str, edit: u64) -> String {
    format!("{name}, edit {edit}")
}

impl Sites {
    pub async fn start(record: &Record) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("loopback has a free port");
        let url = format!("http://{}", listener.local_addr().expect("it is bound"));
        let sites =
            Self { url, record: record.clone(), down: Arc::default(), stored: Arc::default() };
        let routes = Router::new()
            .route("/bentos/{name}/{edit}", get(bento))
            .route("/v2/{*path}", any(registry))
            .route("/events", post(event));
        tokio::spawn(axum::serve(listener, routes.with_state(sites.clone())).into_future());
        sites
    }

    pub async fn refuse_during(&self, site: Site, work: impl Future<Output = ()>) {
        self.down.lock().push(site);
        work.await;
        let mut down = self.down.lock();
        down.iter().position(|it| *it == site).map(|position| down.remove(position));
    }

    fn answer(&self, site: Site) -> Result<(), StatusCode> {
        if self.down.lock().contains(&site) { Err(StatusCode::SERVICE_UNAVAILABLE) } else { Ok(()) }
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
        let (manifest, mut stored) =
            (serde_json::from_slice::<Value>(&bytes).ok()?, self.stored.lock());
        let mut code = String::new();
        for blob in items(&manifest["layers"]).iter().chain([&manifest["config"]]) {
            let content = String::from_utf8_lossy(stored.get(text(blob, "/digest"))?);
            code.extend(content.split_once(CODE).and_then(|(_, rest)| rest.lines().next()));
        }
        self.record.edit(|all| all.images.insert(digest(&bytes), code));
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
    State(sites): State<Sites>,
    method: Method,
    Path(path): Path<String>,
    Query(query): Query<HashMap<String, String>>,
    body: Bytes,
) -> Result<Response, StatusCode> {
    // Slow, so that faults and edits find builds under way.
    tokio::time::sleep(Duration::from_millis(150)).await;
    sites.answer(Site::Registry)?;
    let blob = path.split_once("/blobs/").map(|(_, digest)| digest);
    match (method, blob) {
        (Method::POST, _) => {
            return Ok(
                (StatusCode::ACCEPTED, [("location", format!("/v2/{path}1"))]).into_response()
            );
        }
        (Method::PUT, Some(_)) if query.get("digest") == Some(&digest(&body)) => {
            sites.stored.lock().insert(digest(&body), body);
        }
        (Method::PUT, None) => sites.tag(path, body).ok_or(StatusCode::BAD_REQUEST)?,
        (Method::GET | Method::HEAD, _) => {
            let found = sites.stored.lock().get(blob.unwrap_or(&path)).cloned();
            let found = found.or_else(|| sites.prebuilt(&path));
            return found.map(IntoResponse::into_response).ok_or(StatusCode::NOT_FOUND);
        }
        _ => return Err(StatusCode::BAD_REQUEST),
    }
    Ok(StatusCode::CREATED.into_response())
}

async fn event(State(sites): State<Sites>, body: Bytes) -> Result<(), StatusCode> {
    sites.answer(Site::Endpoint)?;
    let event = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    sites.record.edit(|all| all.posts.push(event.into()));
    Ok(())
}
