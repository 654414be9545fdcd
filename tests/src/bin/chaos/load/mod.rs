//! The work of a run, and the namespaces, queues and Notification that it needs.

pub mod builds;
pub mod external;
pub mod extreme_tenant;
pub mod jobs;
pub mod ray;
pub mod ray_jobs;

use serde_json::{Value, json};

use crate::evidence::{NAME, Submitted, UID, Work, text};
use crate::observer::SharedEvidence;
use crate::system::System;

/// The namespace with no queue. It also has the builds and the Notification.
pub const UNQUEUED: &str = "free";
/// Each has a queue of its name, and the two lend each other their quota.
pub const QUEUED: [&str; 2] = ["north", "south"];
/// The quota of each queue, in CPUs. Every pod requests one.
pub const QUOTA: usize = 4;
pub const QUEUES: &str = "/apis/slipway.dev/v1alpha1/queues";

pub async fn prepare(system: &System) {
    for name in QUEUED.iter().chain([&UNQUEUED]) {
        let namespace = json!({"metadata": {"name": name}});
        system.api.send("POST", "/api/v1/namespaces", &namespace).await.expect("a new namespace");
    }
    let own = |kind: &str, name: &str, spec: Value| {
        let metadata = json!({"name": name});
        json!({"apiVersion": "slipway.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
    };
    for name in QUEUED {
        let spec =
            json!({"namespaces": [name], "quota": {"cpu": QUOTA.to_string()}, "pool": "all"});
        system.api.send("POST", QUEUES, &own("Queue", name, spec)).await.expect("a new queue");
    }
    let notification =
        own("Notification", "all", json!({"url": format!("{}/events", system.servers.url)}));
    let path = format!("/apis/slipway.dev/v1alpha1/namespaces/{UNQUEUED}/notifications");
    system.api.send("POST", &path, &notification).await.expect("a new Notification");
}

/// Returns the object's UID and its path.
async fn create(
    system: &System,
    evidence_log: &SharedEvidence,
    collection: &str,
    manifest: &Value,
    work: Work,
) -> (String, String) {
    let name = text(manifest, NAME).to_owned();
    let path = format!("{collection}/{name}");
    let object: Value = match system.api.send("POST", collection, manifest).await {
        // The client sends a request again if a busy API server gives up on it.
        Err(kube::Error::Api(status)) if status.is_already_exists() => {
            system.api.get(&path).await.expect("it exists")
        }
        answer => answer.expect("it is accepted").parse().expect("the answer is JSON"),
    };
    let uid = text(&object, UID).to_owned();
    let submitted = Submitted { name, path: path.clone(), work, deleted: false };
    evidence_log.edit(|all| all.submitted.insert(uid.clone(), submitted));
    (uid, path)
}
