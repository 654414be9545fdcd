//! The Kubernetes Events that every service records.

use anyhow::ensure;
use serde_json::json;
use slipway_reconcile::{Key, KubeEvent, Meta, Metrics, Recorder};
use slipway_resources::kinds::JOB_KINDS;
use slipway_tests::{Cluster, eventually};

use super::rig::context;

#[tokio::test]
async fn a_repeat_raises_a_count_and_another_message_is_an_event_of_its_own() {
    let cluster = Cluster::shared().await;
    let metrics = Metrics::register(&context(&cluster, &[]).await, "test");
    let recorder = Recorder::start(cluster.client.clone(), "test", &metrics);
    let key = Key::new(&cluster.namespace, "job");
    let long = "é".repeat(4000);
    let steps = [
        ("first", json!([["first", null]])),
        ("second", json!([["first", null], ["second", null]])),
        ("first", json!([["first", 2], ["second", null]])),
        (&long, json!([["first", 2], ["second", null], ["éééééé", null]])),
    ];
    for (message, expected) in steps {
        let event = KubeEvent::warning("SameReason", message);
        recorder.record(&JOB_KINDS[0].api_resource(), &key, &Meta::default(), event);
        eventually("the Event to be written", async || {
            let events = cluster.get("events").await?;
            let found = events["items"].as_array().unwrap().iter().map(|event| {
                let start: String = event["message"].as_str().unwrap().chars().take(6).collect();
                json!([start, event["series"]["count"]])
            });
            let found = json!(Vec::from_iter(found));
            ensure!(found == expected, "{found}");
            Ok(())
        })
        .await;
    }
}
