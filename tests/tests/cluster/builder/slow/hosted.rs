//! Stands in for a hosted registry. It keeps that registry's rules, and stores in the sandbox's.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use slipway_tests::Cluster;
use slipway_tests::bento::serve_inside;

use crate::builder::http;

pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rules {
    /// Passwords expire, repositories must exist, and parts have 5 to 20 MiB. It answers a part
    /// with 201, and the range that it states stops at the first.
    Ecr,
    /// A login may push only to `ACCOUNT/NAME`.
    DockerHub,
    /// Chunks have at most 4 MiB. Its 10 GB for a layer are 14 MiB here, and its ten minutes for
    /// a request are over after 6 MiB.
    Ghcr,
    /// No chunks.
    ArtifactRegistry,
}

#[derive(Clone)]
pub struct Hosted {
    pub address: String,
    backend: String,
    state: Arc<Mutex<State>>,
}

pub struct State {
    pub rules: Rules,
    /// ECR's passwords or the others' tokens, as long as they hold.
    pub logins: BTreeSet<String>,
    pub repositories: BTreeSet<String>,
    /// The connection is cut, and every login expires, when `received` reaches this.
    pub cut_at: Option<usize>,
    /// The bytes of all uploads.
    pub received: usize,
    pub expired_logins: usize,
    pub refused_chunks: usize,
    uploads: Vec<Upload>,
}

#[derive(Default)]
struct Upload {
    bytes: Vec<u8>,
    parts: Vec<usize>,
}

fn error(status: u16, code: &str, message: &str) -> Response {
    let body = json!({"errors": [{"code": code, "message": message}]});
    (StatusCode::from_u16(status).unwrap(), body.to_string()).into_response()
}

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).map_or("", |it| it.to_str().unwrap())
}

/// Ends the connection with no answer.
fn hang_up() -> ! {
    std::panic::resume_unwind(Box::new(()))
}

impl Hosted {
    /// All but ECR take the user `robot` with the password `word`.
    pub fn start(cluster: &Cluster, rules: Rules) -> Self {
        let state = Arc::new(Mutex::new(State {
            rules,
            logins: BTreeSet::new(),
            repositories: BTreeSet::new(),
            cut_at: None,
            received: 0,
            expired_logins: 0,
            refused_chunks: 0,
            uploads: Vec::new(),
        }));
        let own = Self { address: String::new(), backend: cluster.registry().to_owned(), state };
        let served = own.clone();
        let routes = Router::new().fallback(async move |it: Request| served.answer(it).await);
        Self { address: serve_inside(cluster, routes), ..own }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The name by which the sandbox's node can pull the image.
    pub fn stored(&self, image: &str) -> String {
        format!("{}/{}", self.backend, image.split_once('/').unwrap().1)
    }

    async fn answer(&self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let path = head.uri.path().trim_start_matches("/v2/");
        let name = path.split("/blobs/").next().unwrap().split("/manifests/").next().unwrap();
        let early = self.state().admit(&head, name);
        if let Some(answer) = early {
            let _ = axum::body::to_bytes(body, usize::MAX).await;
            return answer;
        }
        let Some((_, id)) = path.split_once("/blobs/uploads/") else {
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            let url = format!("http://{}{}", self.backend, head.uri);
            let request = http().request(head.method, url).headers(head.headers).body(body);
            return relayed(request.send().await.unwrap());
        };
        if head.method == Method::POST {
            let mut state = self.state();
            state.uploads.push(Upload::default());
            return state.progress(202, name, state.uploads.len() - 1);
        }
        let id = id.parse().unwrap();
        if head.method == Method::GET {
            return self.state().progress(204, name, id);
        }
        let refusal = self.state().refuse_part(&head, id);
        let (mut pieces, mut count) = (body.into_data_stream(), 0);
        while let Some(Ok(piece)) = pieces.next().await {
            count += piece.len();
            if refusal.is_none() {
                self.state().receive(id, &piece, count);
            }
        }
        if let Some(refusal) = refusal {
            self.state().refused_chunks += 1;
            return refusal;
        }
        self.state().uploads[id].parts.extend(Some(count).filter(|count| *count > 0));
        if head.method == Method::PATCH {
            let state = self.state();
            return state.progress(if state.rules == Rules::Ecr { 201 } else { 202 }, name, id);
        }
        let upload = std::mem::take(&mut self.state().uploads[id]);
        let has_small_part = upload.parts.iter().rev().skip(1).any(|part| *part < 5 * MIB);
        if has_small_part && self.state().rules == Rules::Ecr {
            self.state().refused_chunks += 1;
            return error(400, "BLOB_UPLOAD_INVALID", "a part is under 5 MiB");
        }
        let begin = http().post(format!("http://{}/v2/{name}/blobs/uploads/", self.backend));
        let begun = begin.send().await.unwrap();
        let location = begun.headers()["location"].to_str().unwrap();
        let url = format!("{location}&{}", head.uri.query().unwrap());
        relayed(http().put(url).body(upload.bytes).send().await.unwrap())
    }
}

fn relayed(answer: reqwest::Response) -> Response {
    (answer.status(), answer.headers().clone(), Body::from_stream(answer.bytes_stream()))
        .into_response()
}

impl State {
    /// Serves token requests, and refuses unauthorized callers.
    fn admit(&mut self, head: &Parts, name: &str) -> Option<Response> {
        let given = header(head, "authorization");
        if head.uri.path() == "/token" {
            if given != format!("Basic {}", BASE64_STANDARD.encode("robot:word")) {
                return Some(error(401, "UNAUTHORIZED", "incorrect password"));
            }
            let token = slipway_tests::unique_name();
            self.logins.insert(format!("Bearer {token}"));
            return Some(json!({"token": token}).to_string().into_response());
        }
        let is_known = self.logins.contains(given);
        self.expired_logins += usize::from(!is_known && !given.is_empty());
        let challenge = |text: String, message| {
            ([("www-authenticate", text)], error(401, "UNAUTHORIZED", message)).into_response()
        };
        let bearer = format!(r#"Bearer realm="http://{}/token""#, header(head, "host"));
        let is_own = name.strip_prefix("robot/").is_some_and(|rest| !rest.contains('/'));
        Some(match self.rules {
            Rules::Ecr if given.is_empty() => challenge("Basic realm=ecr".into(), "log in"),
            Rules::Ecr if !is_known => error(403, "DENIED", "the token has expired"),
            Rules::Ecr if !self.repositories.contains(name) => error(404, "NAME_UNKNOWN", name),
            _ if !is_known => challenge(bearer, "log in"),
            Rules::DockerHub if !is_own => challenge(bearer, "insufficient scope"),
            _ => return None,
        })
    }

    fn refuse_part(&self, head: &Parts, id: usize) -> Option<Response> {
        let length: usize = header(head, "content-length").parse().unwrap();
        let (upload, is_chunk) = (&self.uploads[id], head.method == Method::PATCH);
        let (start, end) = (upload.bytes.len(), upload.bytes.len() + length);
        Some(match self.rules {
            Rules::Ghcr if end > 14 * MIB && (start > 0 || !is_chunk) => {
                error(413, "SIZE_INVALID", "a layer is too large")
            }
            _ if !is_chunk => return None,
            _ if header(head, "content-range") != format!("{start}-{}", end - 1) => {
                error(416, "RANGE_INVALID", "out of order")
            }
            Rules::Ecr if length > 20 * MIB => error(400, "BLOB_UPLOAD_INVALID", "over 20 MiB"),
            Rules::Ghcr if length > 4 * MIB => error(416, "RANGE_INVALID", "over 4 MiB"),
            Rules::ArtifactRegistry if start > 0 => error(405, "UNSUPPORTED", "no chunks"),
            _ => return None,
        })
    }

    /// `count` is how much the request has brought so far.
    fn receive(&mut self, id: usize, piece: &[u8], count: usize) {
        self.received += piece.len();
        let upload = &mut self.uploads[id];
        upload.bytes.extend(piece);
        if self.rules == Rules::Ghcr && count > 6 * MIB {
            hang_up();
        }
        if self.cut_at.take_if(|at| self.received >= *at).is_some() {
            // ECR keeps only whole parts.
            if self.rules == Rules::Ecr {
                upload.bytes.truncate(upload.parts.iter().sum());
            }
            self.logins.clear();
            hang_up();
        }
    }

    fn progress(&self, status: u16, name: &str, id: usize) -> Response {
        let Upload { bytes, parts } = &self.uploads[id];
        let stale = parts.first().copied().filter(|_| self.rules == Rules::Ecr);
        let range = format!("0-{}", stale.unwrap_or(bytes.len()).saturating_sub(1));
        let headers = [("location", format!("/v2/{name}/blobs/uploads/{id}")), ("range", range)];
        (StatusCode::from_u16(status).unwrap(), headers).into_response()
    }
}
