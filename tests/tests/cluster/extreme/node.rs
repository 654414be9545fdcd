//! Plays the scheduler and the kubelet, since no real node may have a mutated pod.

use std::pin::pin;

use futures::{AsyncBufReadExt, StreamExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_resources::ray::label;
use slipway_tests::extreme::{SCHEDULER, name};
use slipway_tests::{Cluster, Kubelet, RawApi};
use tokio::task::JoinSet;

/// Only what is needed, since the rest may be too deep to read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    generation: i64,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    scheduler_name: String,
    scheduling_gates: Vec<IgnoredAny>,
    active_deadline_seconds: i64,
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
}

#[derive(Deserialize)]
struct Change {
    object: Pod,
}

/// It runs every pod but Ray's, until it is dropped.
pub fn start(cluster: &Cluster) -> JoinSet<()> {
    let (api, mut task) = (RawApi(cluster.client.clone()), JoinSet::new());
    task.spawn(async move {
        // Each new watch begins with every pod.
        loop {
            let uri =
                format!("/api/v1/pods?watch=1&resourceVersion=0&labelSelector=!{}", label::CLUSTER);
            let request = http::Request::get(uri).body(Vec::new()).unwrap();
            let Ok(changes) = api.0.request_stream(request).await else { return };
            let act = async |line: std::io::Result<String>| {
                // Any other line is the error with which the API server ends a watch.
                if let Ok(Ok(Change { object })) = line.map(|line| serde_json::from_str(&line)) {
                    object.advance(&api).await;
                }
            };
            pin!(changes.lines()).for_each_concurrent(4, act).await;
        }
    });
    task
}

impl Pod {
    /// A write that fails was made from an old version, and a newer one is on its way.
    async fn advance(&self, api: &RawApi) {
        let Metadata { name, namespace, uid, .. } = &self.metadata;
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        let is_deleted = self.metadata.deletion_timestamp.is_some();
        let is_stopped = is_deleted || self.spec.active_deadline_seconds == 1;
        let removal = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        let (method, part, body) = match (&*self.status.phase, self.exit_code()) {
            ("Pending", _) if self.spec.node_name.is_empty() => {
                if is_deleted || !self.spec.scheduling_gates.is_empty() {
                    return;
                }
                let metadata = json!({"name": name, "uid": uid});
                (
                    "POST",
                    "/binding",
                    json!({"metadata": metadata, "target": {"name": Kubelet::NODE}}),
                )
            }
            _ if self.spec.node_name.is_empty() => return,
            ("Pending" | "Running", _) if is_stopped => {
                ("PATCH", "/status", self.report(Some(143)))
            }
            ("Pending", _) => ("PATCH", "/status", self.report(None)),
            ("Running", code @ Some(_)) => ("PATCH", "/status", self.report(code)),
            _ if is_deleted => ("DELETE", "", removal.clone()),
            _ => return,
        };
        let answer = api.send(method, &format!("{path}{part}"), &body).await;
        // A status that Kubernetes cannot parse takes no report, so its pod needs an operator's force.
        if is_deleted && answer.is_err_and(|error| error.to_string().contains("parsing time")) {
            let _ = api.send("DELETE", &path, &removal).await;
        }
    }

    /// Of the mutated pods, some succeed, some fail and some run on.
    fn exit_code(&self) -> Option<i32> {
        if self.spec.scheduler_name == SCHEDULER {
            let sum: usize = self.metadata.name.bytes().map(usize::from).sum();
            return [Some(0), Some(1), None][sum % 3];
        }
        (!self.metadata.name.starts_with(name::LONG_GRACE)).then_some(0)
    }

    fn report(&self, exit_code: Option<i32>) -> Value {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let ended = |reason: &str| json!({"terminated": {"exitCode": exit_code, "reason": reason, "startedAt": now, "finishedAt": now}});
        let (phase, state) = match exit_code {
            None => ("Running", json!({"running": {"startedAt": now}})),
            Some(0) => ("Succeeded", ended("Completed")),
            Some(_) => ("Failed", ended("Error")),
        };
        let container = |Container { name }: &Container| json!({"name": name, "state": state, "image": "", "imageID": "", "ready": true, "restartCount": 0});
        let status = json!({
            "phase": phase, "observedGeneration": self.metadata.generation,
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": Value::from_iter(self.spec.containers.iter().map(container)),
        });
        json!({"metadata": {"resourceVersion": self.metadata.resource_version}, "status": status})
    }
}
