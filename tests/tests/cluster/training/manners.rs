//! How a reconciler treats an API server that is overloaded, which a stand-in plays.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use axum::response::IntoResponse;
use axum::{Json, Router};
use futures::future::join_all;
use http::{StatusCode, header};
use k8s_openapi::api::core::v1::Pod;
use kube::core::ApiResource;
use serde_json::{Value, json};
use slipway_reconcile::Kube;
use tokio::sync::Barrier;

const IN_FLIGHT: usize = 4;

async fn create_pods(server: Router, count: usize) {
    slipway_runtime::install_crypto();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, server).into_future());
    let kube = Kube::new(kube::Config::new(url.parse().unwrap()).try_into().unwrap(), IN_FLIGHT);
    let (resource, pod) = (ApiResource::erase::<Pod>(&()), json!({}));
    let pods = kube.objects(&resource, "a");
    for answer in join_all((0..count).map(|_| pods.create::<Value>(&pod))).await {
        assert_eq!(answer.unwrap(), "made");
    }
}

#[tokio::test]
async fn a_request_that_is_told_to_wait_waits_and_comes_again() {
    let arrivals = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let seen = arrivals.clone();
    let server = Router::new().fallback(async move || {
        seen.lock().push(Instant::now());
        match seen.lock().len() {
            1 => (StatusCode::TOO_MANY_REQUESTS, [(header::RETRY_AFTER, "2")]).into_response(),
            _ => Json("made").into_response(),
        }
    });
    create_pods(server, 1).await;
    let [first, second] = arrivals.lock()[..] else { panic!("not two requests") };
    assert!(second - first >= Duration::from_secs(2), "{:?}", second - first);
}

#[tokio::test]
async fn requests_in_flight_are_bounded() {
    let state = Arc::new((Barrier::new(IN_FLIGHT), AtomicUsize::new(0), AtomicUsize::new(0)));
    let shared = state.clone();
    let server = Router::new().fallback(async move || {
        let (full, open, most) = &*shared;
        most.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
        full.wait().await;
        open.fetch_sub(1, SeqCst);
        Json("made")
    });
    create_pods(server, 25 * IN_FLIGHT).await;
    assert_eq!(state.2.load(SeqCst), IN_FLIGHT);
}
