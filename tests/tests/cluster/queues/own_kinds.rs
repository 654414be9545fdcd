//! Ray's clusters and services, and builds, under a queue.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::bento::{FileServer, Sample, request};
use slipway_tests::ray::{Behaviour, has_events, manifest};
use slipway_tests::{Cluster, Kubelet, eventually};

use super::{GPU, apply_queue, has_pods, uses, without_node};

/// Waits until the object has this phase and reason, and returns it.
async fn says(cluster: &Cluster, object: &str, phase: &str, reason: &str) -> Value {
    eventually(&format!("{object} to say {reason}"), async || {
        let found = cluster.get(object).await?;
        let record = &found["status"]["slipway"];
        ensure!(record["phase"] == phase && record["reason"] == reason, "{record:#}");
        Ok(found)
    })
    .await
}

#[tokio::test]
async fn a_ray_cluster_and_a_service_share_one_quota() {
    let (cluster, _services) = without_node().await;
    let kubelet = Kubelet::new(&cluster);
    apply_queue(&cluster, json!({"quota": {GPU: 3}})).await;
    let mut service = manifest("s", Behaviour::Healthy);
    let spec = &mut service["spec"]["rayClusterConfig"];
    spec["enableInTreeAutoscaling"] = true.into();
    spec["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["resources"] =
        json!({"limits": {GPU: 1}});
    let mut bare = json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "c"}, "spec": spec});
    bare["spec"]["workerGroupSpecs"][0]["replicas"] = 1.into();
    cluster.apply(&bare.to_string()).await;
    has_pods(&cluster, 2).await;
    uses(&cluster, "1").await;

    // It gets as much of its growth as fits. No head is made ready, so no dashboard is called.
    bare["spec"]["workerGroupSpecs"][0]["replicas"] = 5.into();
    cluster.apply(&bare.to_string()).await;
    let pods = has_pods(&cluster, 4).await;
    uses(&cluster, "3").await;
    cluster.apply(&service.to_string()).await;
    let queued = says(&cluster, "rayservice/s", "Queued", "WaitingForQuota").await;
    let listed = cluster.slipway(&["list"]).await.success();
    assert!(
        listed.lines().any(|it| it.contains("RayService") && it.contains("Queued")),
        "{listed}"
    );

    // The pods of a deleted cluster keep its quota.
    kubelet.bind(&pods[3]).await;
    cluster.kubectl(&["delete", "raycluster", "c"]).await.success();
    cluster.kubectl(&["delete", "pods", "--all", "--wait=false"]).await.success();
    has_pods(&cluster, 1).await;
    says(&cluster, "rayservice/s", "Queued", "WaitingForPreemption").await;
    kubelet.terminate(&pods[3]).await;
    has_pods(&cluster, 2).await;
    uses(&cluster, "1").await;
    let uid = queued["metadata"]["uid"].as_str().unwrap();
    has_events(&cluster, uid, "created queued admitted").await;

    // A suspended service holds its quota for the pods that outlive its cluster.
    let worker = has_pods(&cluster, 2).await.remove(1);
    kubelet.bind(&worker).await;
    cluster.slipway(&["suspend", "rayservice/s"]).await.success();
    says(&cluster, "rayservice/s", "Suspended", "SuspendComplete").await;
    cluster.kubectl(&["delete", "pods", "--all", "--wait=false"]).await.success();
    has_pods(&cluster, 1).await;
    let held = cluster.get("rayservice/s").await.unwrap();
    assert!(held["status"]["slipway"]["claim"]["grant"].is_object(), "{held:#}");
    kubelet.terminate(&worker).await;
    uses(&cluster, "0").await;
}

/// The builder needs a registry, which only a sandbox with a node has. No pod finds a node here.
#[tokio::test]
async fn a_build_pod_waits_for_quota_and_gives_it_back_when_its_request_is_deleted() {
    let cluster = Cluster::shared().await;
    let server = FileServer::start(&cluster);
    let flavor = json!({"name": "spot", "nodeLabels": {"pool": "spot"}, "quota": {GPU: 1}});
    apply_queue(&cluster, json!({"flavors": [flavor]})).await;
    let ask = async |name: &str| {
        let mut spec = server.offer(&Sample::new(name).running(&format!("echo {name}")));
        spec["imageBuilderContainerResources"] = json!({"limits": {GPU: "1"}});
        cluster.apply(&request(name, spec).to_string()).await;
    };
    ask("v1").await;
    let first = has_pods(&cluster, 1).await;
    let pod = cluster.get(&format!("pod/{}", first[0])).await.unwrap();
    assert_eq!(pod["spec"]["nodeSelector"]["pool"], "spot");
    ask("v2").await;
    let queued = says(&cluster, "bentorequest/v2", "Queued", "WaitingForQuota").await;
    assert_eq!(has_pods(&cluster, 1).await, first);

    cluster.kubectl(&["delete", "bentorequest", "v1"]).await.success();
    says(&cluster, "bentorequest/v2", "Running", "Building").await;
    let uid = queued["metadata"]["uid"].as_str().unwrap();
    has_events(&cluster, uid, "created running queued admitted").await;
    cluster.kubectl(&["delete", "bentorequest", "v2"]).await.success();
    uses(&cluster, "0").await;
}
