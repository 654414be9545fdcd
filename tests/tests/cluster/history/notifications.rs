//! Delivery to endpoints that fail, hang or are refused.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::ensure;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use slipway_resources::lifecycle::EventName::{Created, Failed};
use slipway_tests::{Cluster, Signal, eventually};

use super::{notify, verified};
use crate::services::rig::{LIFE, Rig, new_job, object_in};

/// `/silent` never answers, `/flaky` and `/locked` fail until they are mended, `/picky` refuses the
/// job `first`, and any other path accepts.
#[derive(Default)]
pub struct Endpoints {
    mended: AtomicBool,
    /// Each path, with the id, the time, the signature and the body.
    accepted: Mutex<Vec<(String, [String; 4])>>,
}

impl Endpoints {
    pub async fn start() -> (Arc<Self>, u16) {
        let endpoints = Arc::new(Self::default());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let routes = axum::Router::new().route("/{path}", axum::routing::post(Self::receive));
        tokio::spawn(axum::serve(listener, routes.with_state(endpoints.clone())).into_future());
        (endpoints, port)
    }

    async fn receive(
        State(endpoints): State<Arc<Self>>,
        Path(path): Path<String>,
        headers: HeaderMap,
        body: String,
    ) -> StatusCode {
        let is_broken = !endpoints.mended.load(Ordering::SeqCst);
        match path.as_str() {
            "silent" => std::future::pending().await,
            "flaky" if is_broken => return StatusCode::BAD_GATEWAY,
            "locked" if is_broken => return StatusCode::UNAUTHORIZED,
            "picky" if body.contains("/first") => return StatusCode::BAD_REQUEST,
            _ => {}
        }
        let [id, time, signature] = ["id", "timestamp", "signature"]
            .map(|name| headers[format!("webhook-{name}")].to_str().unwrap().to_owned());
        endpoints.accepted.lock().unwrap().push((path, [id, time, signature, body]));
        StatusCode::NO_CONTENT
    }

    /// Waits for so many different events at a path.
    pub async fn requests(&self, path: &str, count: usize) -> Vec<[String; 4]> {
        eventually(&format!("{count} events at {path}"), async || {
            let mut accepted = self.accepted.lock().unwrap().clone();
            accepted.retain(|(at, _)| at == path);
            accepted.dedup_by(|a, b| a.1[0] == b.1[0]);
            ensure!(accepted.len() >= count, "{accepted:?}");
            Ok(accepted.into_iter().map(|(_, request)| request).collect())
        })
        .await
    }

    async fn read(&self, path: &str, count: usize, pointer: &str) -> Vec<Value> {
        let read = |request: [String; 4]| {
            verified(request.each_ref().map(String::as_str)).pointer(pointer).cloned().unwrap()
        };
        self.requests(path, count).await.into_iter().map(read).collect()
    }
}

async fn status(cluster: &Cluster, name: &str, state: &str, error: &str) -> Value {
    eventually(&format!("{name} to be {state}"), async || {
        let status = cluster.get(&format!("notification/{name}")).await?["status"].take();
        let last_error = status["lastError"].as_str().unwrap_or_default();
        ensure!(status["state"] == state && last_error.contains(error), "{status}");
        Ok(status)
    })
    .await
}

#[tokio::test]
async fn delivery_outlives_a_restart_and_a_dead_endpoint_delays_no_other() {
    let (rig, (endpoints, port)) = tokio::join!(Rig::start(), Endpoints::start());
    let cluster = &rig.cluster;
    let url = |path: &str| format!("http://127.0.0.1:{port}/{path}");
    for name in ["silent", "flaky", "sound", "locked", "picky"] {
        notify(cluster, name, name, &url(name), json!({})).await;
    }
    let slack = json!({"format": "Slack", "selector": {"matchLabels": {"team": "a"}}});
    notify(cluster, "slack", "slack", &url("slack"), slack).await;
    notify(cluster, "borrowed", "sound", &url("borrowed"), json!({})).await;
    // The same endpoint, under a name that the operator has not allowed.
    notify(cluster, "refused", "refused", &format!("http://localhost:{port}/refused"), json!({}))
        .await;
    let flags = ["--allow-hosts=127.0.0.1", "--lease-seconds=8"];
    let notifier = cluster.serve("notifier", &flags).await;

    let other = Cluster::join(cluster.access.clone()).await;
    let mut labelled = rig.job("second", &[Created, Failed]);
    labelled.labels.insert("team".into(), "a".into());
    rig.store(&new_job(&object_in(&other).await, "foreign", &[Created, Failed])).await;
    for report in [rig.job("first", &[Created, Failed]), rig.job("fine", &LIFE), labelled] {
        rig.store(&report).await;
    }
    assert_eq!(endpoints.read("sound", 2, "/data/name").await, ["first", "second"]);
    let title = format!("PyTorchJob {}/second: failed", cluster.namespace);
    assert_eq!(endpoints.read("slack", 1, "/text").await, [title]);
    let failing = status(cluster, "flaky", "Retrying", "502").await;
    assert!(failing["nextAttemptTime"].is_string() && !failing.to_string().contains("flaky"));
    status(cluster, "borrowed", "Invalid", "slipway.dev/notification=borrowed").await;
    status(cluster, "refused", "Retrying", "--allow-hosts").await;

    assert_eq!(endpoints.read("picky", 1, "/data/name").await, ["second"]);
    let picky = status(cluster, "picky", "Ready", "").await;
    let (count, last) = (&picky["setAside"], picky["lastSetAside"].to_string());
    assert!(count == 1 && last.contains("400") && last.contains("/first"), "{picky}");
    eventually("as many tries at an endpoint that takes nothing", async || {
        let locked = status(cluster, "locked", "Retrying", "401").await;
        ensure!(locked["failures"].as_i64() >= Some(4));
        Ok(())
    })
    .await;

    notifier.stop(Signal::KILL).await;
    rig.store(&rig.job("third", &[Created, Failed])).await;
    endpoints.mended.store(true, Ordering::SeqCst);
    let _notifier = cluster.serve("notifier", &flags).await;
    for path in ["flaky", "locked", "sound"] {
        assert_eq!(endpoints.read(path, 3, "/data/name").await, ["first", "second", "third"]);
    }
    let mended = status(cluster, "flaky", "Ready", "").await;
    assert!(mended["failures"] == 0 && mended["lastError"].is_null(), "{mended}");
    for path in ["borrowed", "refused"] {
        assert!(endpoints.requests(path, 0).await.is_empty());
    }
}
