//! Manifests of work that Slipway does not run, whose pods each have one GPU and run until told.

use serde_json::{Value, json};
use slipway_tests::Cluster;

use super::UNTIL_TOLD;

pub const NVIDIA: &str = "nvidia.com/gpu";

pub fn template(app: &str, restart_policy: &str) -> Value {
    let container = json!({
        "name": "main", "image": "busybox", "command": ["sh", "-c", UNTIL_TOLD],
        "resources": {"limits": {NVIDIA: 1}},
    });
    let spec = json!({"restartPolicy": restart_policy, "terminationGracePeriodSeconds": 1, "containers": [container]});
    json!({"metadata": {"labels": {"app": app}}, "spec": spec})
}

pub fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn pod(name: &str) -> Value {
    object("v1", "Pod", name, template(name, "Never")["spec"].take())
}

pub fn group_member(group: &str, index: u32, size: u32) -> Value {
    let mut pod = pod(&format!("{group}-{index}"));
    pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] = group.into();
    pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] =
        size.to_string().into();
    pod
}

/// A single failed pod fails it.
pub fn job(name: &str, pods: u32) -> Value {
    let spec = json!({"parallelism": pods, "completions": pods, "backoffLimit": 0, "template": template(name, "Never")});
    object("batch/v1", "Job", name, spec)
}

/// A Deployment or a StatefulSet.
pub fn replicated(kind: &str, name: &str, replicas: u32) -> Value {
    let selector = json!({"matchLabels": {"app": name}});
    object(
        "apps/v1",
        kind,
        name,
        json!({"replicas": replicas, "selector": selector, "template": template(name, "Always")}),
    )
}

/// Installs a CRD that takes any spec, for a kind whose controller the test plays.
pub async fn define(cluster: &Cluster, api_version: &str, kind: &str) {
    let (group, version) = api_version.split_once('/').unwrap();
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": version, "served": true, "storage": true, "schema": schema});
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    let name = format!("{plural}.{group}");
    cluster
        .apply(
            &object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &name, spec).to_string(),
        )
        .await;
    cluster
        .kubectl(&["wait", "--for=condition=Established", &format!("crd/{name}")])
        .await
        .success();
}

/// Applies `child` with `owner`, such as `notebook/a`, as its controller.
pub async fn apply_under(cluster: &Cluster, owner: &str, mut child: Value) {
    let owner = cluster.get(owner).await.unwrap();
    child["metadata"]["ownerReferences"] = json!([{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": true,
        "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
    }]);
    cluster.apply(&child.to_string()).await;
}
