//! A file server inside a sandbox's network, which can be made to fail.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::{StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio_util::io::ReaderStream;

use super::Sample;
use crate::Cluster;

/// Serves until the test ends, and returns `HOST:PORT`.
pub fn serve_inside(cluster: &Cluster, routes: Router) -> String {
    let listener = cluster.access.listen_inside().expect("the sandbox has a node");
    let listener = listener.set_nonblocking(true).and_then(|()| listener.try_into());
    let listener: tokio::net::TcpListener = listener.expect("the socket works");
    let address = listener.local_addr().expect("it is bound").to_string();
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

pub struct FileServer {
    pub address: String,
    directory: TempDir,
    state: Arc<Mutex<ServerState>>,
}

#[derive(Default)]
struct ServerState {
    faults: HashMap<String, StatusCode>,
    requests: usize,
}

impl FileServer {
    pub fn start(cluster: &Cluster) -> Self {
        // BentoML refuses to build below a hidden directory.
        let directory =
            TempDir::with_prefix("file-server-").expect("there is a temporary directory");
        let root = directory.path().to_owned();
        let state = Arc::new(Mutex::new(ServerState::default()));
        let shared = state.clone();
        let answer = async move |uri: Uri| {
            let name = uri.path().trim_start_matches('/');
            shared.lock().requests += 1;
            let fault = shared.lock().faults.get(name).copied();
            fault.map_or(Ok(()), Err)?;
            let file =
                tokio::fs::File::open(root.join(name)).await.or(Err(StatusCode::NOT_FOUND))?;
            Ok::<_, StatusCode>(Body::from_stream(ReaderStream::with_capacity(file, 1 << 20)))
        };
        Self { address: serve_inside(cluster, Router::new().fallback(answer)), directory, state }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The URL has a fake signature, `hush`, so that tests can check that it does not leak.
    pub fn url(&self, name: &str) -> String {
        format!("http://{}/{name}?signature=hush", self.address)
    }

    pub fn put(&self, name: &str, content: &[u8]) -> String {
        std::fs::write(self.path(name), content).expect("the file can be written");
        self.url(name)
    }

    /// Serves the bento, and returns the spec of a request for it.
    pub fn offer(&self, bento: &Sample) -> Value {
        json!({"bentoTag": bento.tag, "downloadUrl": self.put(&bento.tag, &bento.tar())})
    }

    /// Answers requests for the file with this status. `None` serves the file again.
    pub fn fail(&self, name: &str, status: Option<StatusCode>) {
        let faults = &mut self.state.lock().faults;
        faults.remove(name);
        faults.extend(status.map(|status| (name.to_owned(), status)));
    }

    pub fn requests(&self) -> usize {
        self.state.lock().requests
    }
}
