//! What the REST API and Kubernetes show, as plain JSON, so that two releases can be compared.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use serde_json::{Value, json};
use slipway_client::{Event, EventFilter};
use slipway_tests::{Cluster, http, soon};

pub async fn rest(cluster: &Cluster, path: &str) -> Value {
    let request = http().get(format!("{}/api/v1/{path}", cluster.access.url));
    let reply = request.bearer_auth(&cluster.access.token).send().await.unwrap();
    let (code, text) = (reply.status(), reply.text().await.unwrap());
    assert_eq!(code, 200, "{path}: {text}");
    serde_json::from_str(&text).unwrap()
}

/// The server's stream of events after a cursor, each with its own.
pub async fn events_after(cluster: &Cluster, cursor: u64) -> Vec<(u64, Event)> {
    let mut filter = EventFilter::default();
    filter.cursor = Some(cursor);
    let events = cluster.server().events(filter).await.unwrap();
    soon("the stream to end", events.try_collect()).await.unwrap()
}

/// Answers of the REST API that must never change, by their paths.
#[derive(Default)]
pub struct Answers(BTreeMap<String, Value>);

impl Answers {
    pub async fn keep(&mut self, cluster: &Cluster, path: String) -> &Value {
        let answer = rest(cluster, &path).await;
        self.0.entry(path).or_insert(answer)
    }

    pub async fn still_hold(&self, cluster: &Cluster) {
        for (path, before) in &self.0 {
            let now = rest(cluster, path).await;
            assert!(includes(&now, before), "{path} was {before:#}\nand is {now:#}");
        }
    }
}

/// A release may add fields, and say more in a cause's summary.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().all(|(key, old)| match (&**key, &new[key], old) {
                ("summary", Value::String(new), Value::String(old)) => {
                    new.starts_with(old.trim_end_matches('.'))
                }
                (_, new, old) => includes(new, old),
            })
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

/// Each pod's UID and containers, by its name. Any restart or replacement changes them.
pub async fn pods(cluster: &Cluster) -> BTreeMap<String, Value> {
    let list = cluster.kubectl(&["get", "pods", "-A", "-o", "json"]).await.success();
    let list: Value = serde_json::from_str(&list).unwrap();
    let pod = |pod: &Value| {
        let (metadata, statuses) =
            (&pod["metadata"], pod["status"]["containerStatuses"].as_array());
        let container = |it: &Value| json!([it["containerID"], it["restartCount"]]);
        let containers = Vec::from_iter(statuses.into_iter().flatten().map(container));
        let facts = json!([metadata["uid"], metadata["deletionTimestamp"], containers]);
        (metadata["name"].as_str().unwrap().to_owned(), facts)
    };
    list["items"].as_array().unwrap().iter().map(pod).collect()
}
