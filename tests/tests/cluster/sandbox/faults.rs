//! What each fault does to a node, to its pods and to their peers.

use anyhow::ensure;
use serde_json::Value;
use slipway_tests::{Cluster, Options, Private, eventually, fleet, run};

use super::pods::{IDLE, SERVE, exec, expose, pod, reaches, start, with_gpus};
use super::processes_of;

/// Counts for as long as it runs, to the shared directory and down one connection. It hands the
/// socket over, since BusyBox's `nc` now and then blocks for good when it relays a pipe.
const TALK: &str = "until nc listener 80 -e sh -c \
    'i=0; while i=$((i + 1)); do echo $i; sleep 0.1; done | tee /shared/said'; do sleep 0.1; done";
/// Ends when that connection does.
const LISTEN: &str = "sleep 100000 | nc -l -p 80 -e sh -c 'cat >/shared/heard; : >/shared/hung-up'";

async fn nodes(count: u8) -> Private {
    Private::start_with(Options { gpus: 8, serve: false, ..fleet(count, &[]) }).await
}

/// Has a pod with GPUs on `node` talk to one on `node-2`.
async fn start_talking(cluster: &Cluster) {
    start(cluster, &[pod(cluster, "listener", "node-2", LISTEN)]).await;
    expose(cluster, "listener").await;
    start(cluster, &[with_gpus(pod(cluster, "talker", "node", TALK), 8)]).await;
    grows(cluster, "heard", 1).await;
}

fn lines(cluster: &Cluster, file: &str) -> usize {
    let text = std::fs::read_to_string(cluster.access.shared_dir().join(file));
    text.unwrap_or_default().lines().count()
}

fn has_hung_up(cluster: &Cluster) -> bool {
    cluster.access.shared_dir().join("hung-up").exists()
}

async fn grows(cluster: &Cluster, file: &str, by: usize) {
    let wanted = lines(cluster, file) + by;
    eventually(&format!("{wanted} lines in {file}"), async || {
        let (said, heard) = (lines(cluster, "said"), lines(cluster, "heard"));
        let hung_up = has_hung_up(cluster);
        ensure!(lines(cluster, file) >= wanted, "said {said}, heard {heard}, hung up: {hung_up}");
        Ok(())
    })
    .await;
}

async fn gpus_of(cluster: &Cluster, node: &str) -> Value {
    let node = cluster.get(&format!("node/{node}")).await.unwrap();
    node["status"]["allocatable"]["nvidia.com/gpu"].clone()
}

#[tokio::test]
async fn a_node_loses_power_in_silence_and_reboots() {
    let cluster = nodes(2).await;
    start_talking(&cluster).await;
    let is_talking =
        || processes_of(&cluster.access.name).iter().any(|line| line.starts_with("tee"));
    assert!(is_talking());
    cluster.power_off("node").await;
    assert!(!is_talking());

    // Images, DNS and Services need no particular node, also when the control plane calls.
    start(&cluster, &[pod(&cluster, "web", "node-2", SERVE)]).await;
    let address = expose(&cluster, "web").await;
    assert_eq!(exec(&cluster, "listener", "wget -qO- web").await, "node-2\n");
    eventually("the Service to answer the control plane", async || {
        let mut curl = cluster.access.command_inside("curl");
        curl.args(["--fail", "--max-time", "2", "--noproxy", "*", &address]);
        run(curl, "").await.ok()
    })
    .await;
    assert!(!has_hung_up(&cluster));
    assert_eq!(cluster.get("pod/talker").await.unwrap()["status"]["phase"], "Running");

    cluster.restore("node").await;
    let status = reaches(&cluster, "talker", "Failed").await;
    assert_eq!(status["containerStatuses"][0]["state"]["terminated"]["reason"], "Unknown");
    start(&cluster, &[with_gpus(pod(&cluster, "successor", "node", IDLE), 8)]).await;
    assert_eq!(exec(&cluster, "successor", "wget -qO- web").await, "node-2\n");
}

#[tokio::test]
async fn a_node_that_is_cut_off_runs_on_and_its_connections_resume() {
    let cluster = nodes(2).await;
    start_talking(&cluster).await;
    cluster.cut_off("node").await;
    // By then, data sent earlier has been read.
    grows(&cluster, "said", 5).await;
    let heard = lines(&cluster, "heard");
    let log = cluster.kubectl(&["logs", "talker", "--request-timeout=2s"]).await;
    assert_ne!(log.code, Some(0), "{log:?}");
    grows(&cluster, "said", 5).await;
    assert_eq!(lines(&cluster, "heard"), heard);

    cluster.restore("node").await;
    grows(&cluster, "heard", 10).await;
    assert!(!has_hung_up(&cluster));
}

/// Needs eight GPUs on `node`.
pub async fn assert_kubelet_restarts(cluster: &Private) {
    start(cluster, &[with_gpus(pod(cluster, "steady", "node", IDLE), 8)]).await;
    for after in ["first", "second"] {
        cluster.kill_kubelet("node").await;
        start(cluster, &[pod(cluster, after, "node", IDLE)]).await;
    }
    let log = std::fs::read_to_string(cluster.access.logs().join("node-kubelet.log")).unwrap();
    assert!(log.contains("starts again in 1s") && log.contains("starts again in 2s"), "{log}");
    exec(cluster, "steady", "true").await;
    assert_eq!(cluster.get("pod/steady").await.unwrap()["status"]["phase"], "Running");
    assert_eq!(gpus_of(cluster, "node").await, "8");
}

#[tokio::test]
async fn a_kubelet_that_crashes_comes_back_to_its_pods_and_gpus() {
    assert_kubelet_restarts(&nodes(1).await).await;
}

/// Needs two nodes, and no other pod on `node-2`.
pub async fn assert_pressure_evicts(cluster: &Private) {
    let pods = [pod(cluster, "spared", "node", IDLE), pod(cluster, "pressed", "node-2", IDLE)];
    start(cluster, &pods).await;
    cluster.put_under_pressure("node-2").await;
    let status = reaches(cluster, "pressed", "Failed").await;
    assert_eq!(status["reason"], "Evicted", "{status}");
    assert!(status["message"].as_str().unwrap().contains("low on resource: pids"), "{status}");
    cluster.restore("node-2").await;
    start(cluster, &[pod(cluster, "relieved", "node-2", IDLE)]).await;
    exec(cluster, "spared", "true").await;
}

#[tokio::test]
async fn pressure_evicts_the_pods_of_one_node() {
    assert_pressure_evicts(&nodes(2).await).await;
}
