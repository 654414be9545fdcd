//! What Slipway has recorded and published.

use anyhow::{Result, ensure};
use async_nats::jetstream::{self, consumer::pull};
use futures::StreamExt;
use serde_json::{Value, json};
use slipway_messages::event::STREAM;
use slipway_tests::{Cluster, JobManifest, Kubelet, LiveJob, eventually};

use crate::tools::{http, items};

pub const LIFE: [&str; 3] = ["created", "running", "succeeded"];
pub const QUEUED_LIFE: [&str; 5] = ["created", "queued", "admitted", "running", "succeeded"];

/// Puts the test's namespace under a queue with room for so many of its pods.
pub async fn add_queue(cluster: &Cluster, pods: u32) {
    let budget = json!({"resource": "pods", "hours": 1000, "period": "day"});
    let spec = json!({"namespaces": [cluster.namespace], "quota": {"pods": pods.to_string()}, "budgets": [budget]});
    let queue = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "team"}, "spec": spec});
    cluster.apply(&queue.to_string()).await;
    eventually("admission to take up the queue", async || {
        ensure!(cluster.get("queues.slipway.dev/team").await?["status"]["state"] == "Active");
        Ok(())
    })
    .await;
}

/// A route below `/api/v1/` of the sandbox's server.
pub async fn ask(cluster: &Cluster, route: &str) -> Result<Value> {
    let request = http().get(format!("{}/api/v1/{route}", cluster.access.url));
    Ok(request.bearer_auth(&cluster.access.token).send().await?.error_for_status()?.json().await?)
}

/// Waits until history has the last of these events, and checks that it has exactly these.
pub async fn assert_recorded(cluster: &Cluster, uid: &str, expected: &[&str]) {
    let read =
        async || Ok(items(&ask(cluster, &format!("jobs/{uid}/events")).await?["items"]).to_vec());
    assert_events(expected, read).await;
}

/// The same for the public stream, read as a consumer reads it.
pub async fn assert_published(nats: &async_nats::Client, uid: &str, expected: &[&str]) {
    let read = async || {
        let stream = jetstream::new(nats.clone()).get_stream(STREAM).await?;
        let consumer = stream.create_consumer(pull::Config::default()).await?;
        let (mut messages, mut events) =
            (consumer.fetch().max_messages(900).messages().await?, Vec::new());
        while let Some(Ok(message)) = messages.next().await {
            let event: Value = serde_json::from_slice(&message.payload)?;
            let is_ours = event["data"]["uid"] == uid && event["data"]["sequence"].is_number();
            // Delivery is at least once.
            if is_ours && !events.contains(&event) {
                events.push(event);
            }
        }
        Ok(events)
    };
    assert_events(expected, read).await;
}

async fn assert_events(expected: &[&str], read: impl AsyncFn() -> Result<Vec<Value>>) {
    let name = |event: &Value| event["type"].as_str().unwrap().replace("dev.slipway.job.", "");
    let events = eventually(&format!("the events {expected:?}"), async || {
        let events = read().await?;
        ensure!(events.last().map(name).as_deref() == expected.last().copied(), "{events:#?}");
        Ok(events)
    })
    .await;
    assert_eq!(events.iter().map(name).collect::<Vec<_>>(), expected);
    for (event, sequence) in events.iter().zip(1..) {
        assert_eq!(event["data"]["sequence"], sequence);
        assert!(event["data"]["missedTransitions"].is_null(), "{event}");
    }
}

/// Takes a job through its life in a sandbox with no node.
pub async fn run_job(cluster: &Cluster, name: &str) -> LiveJob {
    let job = JobManifest::workers(name, 1, "Never", "true").create(cluster).await;
    let (kubelet, pod) = (Kubelet::new(cluster), format!("{name}-worker-0"));
    kubelet.start(&pod).await;
    kubelet.exit(&pod, 0).await;
    job.reaches(slipway_client::Phase::Succeeded).await;
    job
}
