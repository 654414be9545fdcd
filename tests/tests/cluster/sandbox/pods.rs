//! Plain pods on chosen nodes.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Cluster, eventually};

pub const IDLE: &str = "sleep 100000";
/// Answers with its node's name.
pub const SERVE: &str = "echo $NODE >/tmp/index.html && httpd -f -h /tmp";

/// Runs `script` once, with the sandbox's shared directory at `/shared`.
pub fn pod(cluster: &Cluster, name: &str, node: &str, script: &str) -> Value {
    let container = json!({
        "name": "main",
        "image": "busybox",
        "command": ["sh", "-c", format!("trap 'exit 143' TERM; ({script}) & wait $!")],
        "env": [{"name": "NODE", "value": node}],
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"name": name}},
        "spec": {
            "restartPolicy": "Never",
            "nodeSelector": {"kubernetes.io/hostname": node},
            "containers": [container],
            "volumes": [{"name": "shared", "hostPath": {"path": cluster.access.shared_dir()}}],
        },
    })
}

pub fn with_gpus(mut pod: Value, gpus: u32) -> Value {
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": gpus}});
    pod
}

/// Creates the pods, and waits until all of them run.
pub async fn start(cluster: &Cluster, pods: &[Value]) {
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}).to_string()).await;
    for pod in pods {
        reaches(cluster, pod["metadata"]["name"].as_str().unwrap(), "Running").await;
    }
}

/// Returns the pod's status.
pub async fn reaches(cluster: &Cluster, pod: &str, phase: &str) -> Value {
    eventually(&format!("pod {pod} to be {phase}"), async || {
        let status = cluster.get(&format!("pod/{pod}")).await?["status"].take();
        ensure!(status["phase"] == phase, "{status}");
        Ok(status)
    })
    .await
}

/// Makes a Service of the pod's name, and returns its address.
pub async fn expose(cluster: &Cluster, pod: &str) -> String {
    let expose = ["expose", "pod", pod, "--port=80", "--output=jsonpath={.spec.clusterIP}"];
    cluster.kubectl(&expose).await.success()
}

/// Waits until `script` succeeds in the pod, and returns what it printed.
pub async fn exec(cluster: &Cluster, pod: &str, script: &str) -> String {
    eventually(&format!("`{script}` in pod {pod}"), async || {
        cluster.kubectl(&["exec", pod, "--", "timeout", "5", "sh", "-c", script]).await.ok()
    })
    .await
}
