//! Ray services, clusters and jobs, and KubeRay's API.

mod api;
mod children;
mod clients;
mod clusters;
mod commands;
mod faults;
mod jobs;
mod manifests;
mod restarts;
pub mod slow;
mod waiting;

use serde_json::{Value, json};
use slipway_tests::Cluster;

const HEAD: &str = "rayClusterConfig/headGroupSpec/template";
const GROUP: &str = "rayClusterConfig/workerGroupSpecs/0";

/// Edits a cluster's first group as Ray's autoscaler does.
async fn scale(cluster: &Cluster, name: &str, replicas: u32, to_delete: &[&str]) {
    let replace = |field: &str, value: Value| json!({"op": "replace", "path": format!("/spec/workerGroupSpecs/0/{field}"), "value": value});
    let patch = json!([
        replace("replicas", json!(replicas)),
        replace("scaleStrategy", json!({"workersToDelete": to_delete}))
    ]);
    cluster
        .kubectl(&["patch", "raycluster", name, "--type=json", "-p", &patch.to_string()])
        .await
        .success();
}

async fn merge(cluster: &Cluster, object: &str, patch: Value) {
    let part =
        if patch.get("status").is_some() { "--subresource=status" } else { "--subresource=" };
    cluster
        .kubectl(&["patch", object, part, "--type=merge", "-p", &patch.to_string()])
        .await
        .success();
}

async fn first_group(cluster: &Cluster, name: &str) -> Value {
    cluster.get(&format!("raycluster/{name}")).await.unwrap()["spec"]["workerGroupSpecs"][0].take()
}
