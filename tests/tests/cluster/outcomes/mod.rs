//! Outcomes stay true under what real kubelets and nodes do. `--full` runs these on Kubernetes
//! 1.30 too.

mod ddp;
mod kubelet;
mod leftovers;
mod lost_nodes;
mod slow;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use slipway_client::{JobRecord, Outcome};
use slipway_tests::{Cluster, eventually};

const FOREVER: &str = "sleep 100000";
/// Succeeds, but only in a later attempt.
const ONCE: &str = "[ $SLIPWAY_ATTEMPT != 1 ] || sleep 100000";
const GPUS: u8 = 8;

fn take_gpus(pod: &mut Value, count: u8) {
    pod["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": count}});
}

fn endings(record: &JobRecord) -> Vec<(Outcome, &str)> {
    record.attempts.iter().map(|attempt| (attempt.outcome, &*attempt.reason)).collect()
}

pub async fn node_of(cluster: &Cluster, pod: &str) -> String {
    eventually(&format!("pod {pod} to have a node"), async || {
        cluster.pods().get(pod).await?.spec.and_then(|spec| spec.node_name).context("it has none")
    })
    .await
}

/// Waits until the pod of that attempt has printed the words, and returns its log.
pub async fn prints(cluster: &Cluster, pod: &str, attempt: u32, words: &str) -> String {
    eventually(&format!("attempt {attempt} of {pod} to print {words:?}"), async || {
        let found = cluster.get(&format!("pod/{pod}")).await?;
        let present = &found["metadata"]["annotations"]["slipway.dev/attempt"];
        ensure!(present.as_str() == Some(&attempt.to_string()), "it is at attempt {present}");
        let log = cluster.kubectl(&["logs", pod, "--request-timeout=10s"]).await.ok()?;
        ensure!(log.contains(words), "{log}");
        Ok(log)
    })
    .await
}

/// Has the node's kubelet make room for a critical pod that needs all its GPUs, and then frees them.
async fn preempt_on(cluster: &Cluster, node: &str) {
    let container = json!({"name": "critical", "image": "busybox", "command": ["true"]});
    let mut spec = json!({
        "nodeName": node, "priorityClassName": "system-node-critical", "restartPolicy": "Never",
        "containers": [container],
    });
    take_gpus(&mut spec, GPUS);
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "critical"}, "spec": spec});
    cluster.apply(&pod.to_string()).await;
    cluster.log_of_succeeded("critical").await;
    cluster.kubectl(&["delete", "pod", "critical"]).await.success();
}
