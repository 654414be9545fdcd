//! Several nodes, through the command line.

use anyhow::ensure;
use slipway_sandbox::Access;
use slipway_tests::{Cluster, eventually, run, unique_name};

use super::pods::{IDLE, SERVE, exec, expose, pod, start, with_gpus};
use super::{Down, assert_nothing_left, host_settings, sandbox_command};

/// Needs three nodes with eight GPUs each.
pub async fn assert_one_cluster(cluster: &Cluster) {
    let pods = [("a", "node", IDLE), ("web", "node-2", SERVE), ("c", "node-3", IDLE)];
    start(
        cluster,
        &pods.map(|(name, node, script)| with_gpus(pod(cluster, name, node, script), 8)),
    )
    .await;
    expose(cluster, "web").await;
    let address = cluster.get("pod/web").await.unwrap()["status"]["podIP"].take();
    let address = address.as_str().unwrap();
    assert!(address.starts_with("10.244.4."), "{address}");
    for visitor in ["a", "web", "c"] {
        for host in [address, "web"] {
            assert_eq!(exec(cluster, visitor, &format!("wget -qO- {host}")).await, "node-2\n");
        }
    }

    exec(cluster, "a", "echo weights >/shared/checkpoint").await;
    cluster.apply(&pod(cluster, "reader", "node-3", "cat /shared/checkpoint").to_string()).await;
    assert_eq!(cluster.log_of_succeeded("reader").await, "weights\n");

    cluster.apply(&with_gpus(pod(cluster, "ninth", "node", IDLE), 1).to_string()).await;
    eventually("the scheduler to find no GPU", async || {
        let status = cluster.get("pod/ninth").await?["status"].to_string();
        ensure!(status.contains("Insufficient nvidia.com/gpu"), "{status}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn three_make_one_cluster_and_leave_nothing_in_whatever_state() {
    let before = host_settings();
    let name = unique_name();
    let sandbox =
        async |line: &str| run(sandbox_command(&name, &Vec::from_iter(line.split(' '))), "").await;
    let _down = Down(sandbox_command(&name, &["down"]));
    sandbox("up --no-serve --nodes 3 --gpus 8").await.success();
    assert_one_cluster(&Cluster::join(Access::find(&name).unwrap()).await).await;

    for line in ["restore node", "power-off node-2", "power-off node-2"] {
        sandbox(&format!("node {line}")).await.success();
    }
    sandbox("node cut-off node-3").await.success();
    for (line, complaint) in [
        (
            "node cut-off node-4",
            "there is no node \"node-4\"; the sandbox has node, node-2, node-3",
        ),
        ("node cut-off node-2", "node-2 is powered off"),
        ("node pressure node-3", "node-3 is cut off"),
        ("up --nodes 2", "already up"),
    ] {
        let refused = sandbox(line).await;
        assert!(refused.code == Some(1) && refused.stderr.contains(complaint), "{refused:?}");
    }
    assert_eq!(host_settings(), before);

    sandbox("down").await.success();
    assert_nothing_left(&name).await;
    assert_eq!(host_settings(), before);
}

#[tokio::test]
async fn what_a_sandbox_cannot_be_is_refused_with_the_limit() {
    let name = unique_name();
    let _down = Down(sandbox_command(&name, &["down"]));
    for (line, complaint) in [
        ("up --nodes 0", "1..=16"),
        ("up --nodes 17", "1..=16"),
        ("up --gpus 65", "0..=64"),
        ("up --nodes 2 --api-only", "cannot be used with"),
        ("up --kubernetes 1.29", "choose from 1.30, 1.31, 1.32, 1.33, 1.34"),
        ("node restore node", "is not running"),
    ] {
        let refused = run(sandbox_command(&name, &Vec::from_iter(line.split(' '))), "").await;
        assert!(refused.code != Some(0) && refused.stderr.contains(complaint), "{refused:?}");
    }
}
