//! Nodes and a queue, in Slipway's terms or in Kueue's.

use serde_json::json;

use crate::cluster::{Contender, TestCluster};

pub const LABEL: &str = "kueue.x-k8s.io/queue-name";
/// Each pod asks for one CPU, so the nodes hold 12,800.
const NODES: usize = 50;
const CPUS_PER_NODE: usize = 256;

/// No kubelet runs on them, and they have no address.
pub async fn add_nodes(target: &TestCluster) {
    for name in (0..NODES).map(node_of) {
        let room = json!({"cpu": CPUS_PER_NODE, "memory": "1Ti", "pods": CPUS_PER_NODE});
        let node = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "status": {"allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        target.ensure("/api/v1/nodes", &node).await;
        // The API server taints a new node, and no controller is there to lift that.
        let untainted = json!({"spec": {"taints": null}});
        let path = format!("/api/v1/nodes/{name}");
        target.api.send("PATCH", &path, &untainted).await.expect("the node exists");
    }
}

/// Spreads pods over the nodes by their number.
pub fn node_of(number: usize) -> String {
    format!("node-{}", number % NODES)
}

/// Gives the namespace a queue of the same name, with quota for so many pods.
pub async fn add_queue(target: &TestCluster, namespace: &str, pods: usize) {
    let object = |group: &str, kind: &str, spec| json!({"apiVersion": group, "kind": kind, "metadata": {"name": namespace}, "spec": spec});
    if target.contender == Contender::Slipway {
        let group = "slipway.dev/v1alpha1";
        let spec = json!({"namespaces": [namespace], "quota": {"cpu": pods}});
        target.create(&format!("/apis/{group}/queues"), &object(group, "Queue", spec)).await;
        return;
    }
    let group = "kueue.x-k8s.io/v1beta2";
    let flavor = json!({"name": namespace, "resources": [{"name": "cpu", "nominalQuota": pods}]});
    let resources = json!([{"coveredResources": ["cpu"], "flavors": [flavor]}]);
    for (path, kind, spec) in [
        ("resourceflavors", "ResourceFlavor", json!({})),
        (
            "clusterqueues",
            "ClusterQueue",
            json!({"namespaceSelector": {}, "resourceGroups": resources}),
        ),
        (
            &format!("namespaces/{namespace}/localqueues"),
            "LocalQueue",
            json!({"clusterQueue": namespace}),
        ),
    ] {
        target.create(&format!("/apis/{group}/{path}"), &object(group, kind, spec)).await;
    }
}
