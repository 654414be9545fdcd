//! What takes Kubernetes' own timers, on the oldest version and on the newest.

use anyhow::ensure;
use serde_json::json;
use slipway_tests::{Cluster, Kubernetes, Options, Private, eventually, fleet};

use super::faults::{assert_kubelet_restarts, assert_pressure_evicts};
use super::nodes::assert_one_cluster;
use super::pods::{IDLE, pod, reaches, start, with_gpus};

async fn three_nodes(version: &str) -> Private {
    let kubernetes = Some(Kubernetes::named(version).unwrap());
    let cluster = Private::start_with(Options { gpus: 8, kubernetes, ..fleet(3, &[]) }).await;
    let node = cluster.get("node/node-3").await.unwrap();
    let running = node["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap();
    assert!(running.starts_with(&format!("v{version}.")), "{running}");
    cluster
}

async fn assert_kubelet_ends_pods(cluster: &Cluster) {
    let fill = format!("head -c 2000000 /dev/zero >/tmp/file; {IDLE}");
    let mut volume = pod(cluster, "volume", "node", &fill);
    volume["spec"]["volumes"] = json!([{"name": "small", "emptyDir": {"sizeLimit": "1Mi"}}]);
    volume["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "small", "mountPath": "/tmp"}]);
    let mut layer = pod(cluster, "layer", "node", &fill);
    layer["spec"]["containers"][0]["resources"] = json!({"limits": {"ephemeral-storage": "1Mi"}});
    cluster.apply(&format!("{volume}\n{layer}")).await;

    let ordinary = with_gpus(pod(cluster, "ordinary", "node-2", IDLE), 8);
    start(cluster, &[ordinary, pod(cluster, "drained", "node-3", IDLE)]).await;
    let mut critical = with_gpus(pod(cluster, "critical", "node-2", IDLE), 8);
    critical["spec"]["nodeName"] = json!("node-2");
    critical["spec"]["priorityClassName"] = json!("system-node-critical");
    start(cluster, &[critical]).await;
    assert_eq!(reaches(cluster, "ordinary", "Failed").await["reason"], "Preempting");

    cluster.kubectl(&["drain", "node-3", "--force"]).await.success();
    assert!(cluster.get("pod/drained").await.is_err());
    cluster.kubectl(&["uncordon", "node-3"]).await.success();
    for name in ["volume", "layer"] {
        assert_eq!(reaches(cluster, name, "Failed").await["reason"], "Evicted");
    }
}

async fn assert_lost_nodes_are_noticed(cluster: &Private) {
    let impatient = |name: &str| {
        let mut pod = pod(cluster, name, name, IDLE);
        let key = "node.kubernetes.io/unreachable";
        pod["spec"]["tolerations"] = json!([{"key": key, "effect": "NoExecute", "operator": "Exists", "tolerationSeconds": 1}]);
        pod
    };
    let lost = ["node", "node-2"];
    start(cluster, &lost.map(impatient)).await;
    cluster.power_off("node").await;
    cluster.cut_off("node-2").await;
    for name in lost {
        eventually(&format!("the pod on {name} to be evicted"), async || {
            let pod = cluster.get(&format!("pod/{name}")).await?;
            ensure!(pod["status"].to_string().contains("DeletionByTaintManager"), "{pod}");
            Ok(())
        })
        .await;
    }
    tokio::join!(cluster.restore("node"), cluster.restore("node-2"));
    cluster
        .kubectl(&["wait", "--for=delete", "pod/node", "pod/node-2", "--timeout=2m"])
        .await
        .success();
}

async fn nodes_behave_as_real_ones(version: &str) {
    let cluster = three_nodes(version).await;
    let clear = async || cluster.kubectl(&["delete", "pods", "--all"]).await.success();
    assert_one_cluster(&cluster).await;
    clear().await;
    assert_kubelet_ends_pods(&cluster).await;
    clear().await;
    assert_kubelet_restarts(&cluster).await;
    assert_pressure_evicts(&cluster).await;
    assert_lost_nodes_are_noticed(&cluster).await;
}

#[tokio::test]
async fn nodes_behave_as_real_ones_on_1_30() {
    nodes_behave_as_real_ones("1.30").await;
}

#[tokio::test]
async fn nodes_behave_as_real_ones_on_1_34() {
    nodes_behave_as_real_ones("1.34").await;
}
