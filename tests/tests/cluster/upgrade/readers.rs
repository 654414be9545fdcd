//! Two readers of events that each keep a cursor: a Notification, and a durable NATS consumer.

use std::sync::Arc;

use anyhow::{Context, ensure};
use async_nats::jetstream::{self, consumer::PullConsumer, consumer::pull};
use axum::http::StatusCode;
use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use slipway_messages::event::STREAM;
use slipway_tests::bento::serve_inside;
use slipway_tests::{Cluster, eventually};

/// The endpoint of a Notification of all events in a namespace.
#[derive(Default)]
pub struct Endpoint {
    pub is_down: bool,
    accepted: Vec<String>,
}

pub struct Notified(pub Arc<Mutex<Endpoint>>);

impl Notified {
    pub async fn subscribe(cluster: &Cluster) -> Self {
        let endpoint = Arc::new(Mutex::new(Endpoint::default()));
        let shared = endpoint.clone();
        let receive = async move |body: String| {
            let mut endpoint = shared.lock();
            if endpoint.is_down {
                return StatusCode::BAD_GATEWAY;
            }
            let event: Value = serde_json::from_str(&body).unwrap();
            endpoint.accepted.push(event["id"].as_str().unwrap().to_owned());
            StatusCode::NO_CONTENT
        };
        let address = serve_inside(cluster, axum::Router::new().fallback(receive));
        let notification = json!({
            "apiVersion": "slipway.dev/v1alpha1", "kind": "Notification",
            "metadata": {"name": "all"}, "spec": {"url": format!("http://{address}/")},
        });
        cluster.apply(&notification.to_string()).await;
        Self::is(cluster, "Ready").await;
        Self(endpoint)
    }

    /// Waits for the Notification's state, and returns its status.
    pub async fn is(cluster: &Cluster, state: &str) -> Value {
        eventually(&format!("the Notification to be {state}"), async || {
            let status = cluster.get("notification/all").await?["status"].take();
            ensure!(status["state"] == state, "{status}");
            Ok(status)
        })
        .await
    }

    /// Waits until it has had as many events as these, which it must have had once each, in order.
    pub async fn has_had(&self, ids: &[String]) {
        let accepted = eventually("the Notification to catch up", async || {
            let accepted = self.0.lock().accepted.clone();
            ensure!(accepted.len() >= ids.len(), "it has had {} of {}", accepted.len(), ids.len());
            Ok(accepted)
        })
        .await;
        assert_eq!(accepted, ids);
    }
}

/// It follows the whole public stream, usage included.
pub struct Durable {
    /// Every message that it has acknowledged, in order.
    pub read: Vec<Value>,
}

impl Durable {
    const NAME: &str = "billing";

    async fn stream(cluster: &Cluster) -> jetstream::stream::Stream {
        eventually("the public stream", async || {
            let client = async_nats::connect(cluster.access.nats_urls()).await?;
            Ok(jetstream::new(client).get_stream(STREAM).await?)
        })
        .await
    }

    pub async fn create(cluster: &Cluster) -> Self {
        let config = pull::Config { durable_name: Some(Self::NAME.into()), ..Default::default() };
        Self::stream(cluster).await.create_consumer(config).await.unwrap();
        Self { read: Vec::new() }
    }

    /// Connects, and resumes at the cursor that NATS has kept until it has read what is wanted.
    pub async fn read_until(
        &mut self,
        cluster: &Cluster,
        what: &str,
        has: impl Fn(&[Value]) -> bool,
    ) {
        let consumer: PullConsumer =
            Self::stream(cluster).await.get_consumer(Self::NAME).await.unwrap();
        while !has(&self.read) {
            let message = eventually(what, async || {
                let mut batch = consumer.fetch().max_messages(1).messages().await?;
                batch.next().await.context("there is no more")?.map_err(anyhow::Error::from_boxed)
            })
            .await;
            message.double_ack().await.unwrap();
            self.read.push(serde_json::from_slice(&message.payload).unwrap());
        }
    }
}
