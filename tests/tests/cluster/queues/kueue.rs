//! Manifests that were written for Kueue, a Kueue that still runs, and devices claimed through DRA.

use anyhow::ensure;
use serde_json::json;
use slipway_client::Phase;
use slipway_resources::kueue::{RESUME_ANNOTATION, label};
use slipway_tests::{Cluster, JobManifest, LiveJob, eventually};

use super::{GPU, apply_queue, gpus, has_events, without_node, workers};

fn for_kueue(name: &str, suspend: bool) -> JobManifest {
    let mut job = gpus(name, 1).policy("suspend", suspend);
    job.json["metadata"]["labels"][label::QUEUE] = json!("main");
    job
}

async fn is_marked(cluster: &Cluster, job: &str) -> bool {
    let job = cluster.get(&format!("jaxjob/{job}")).await.unwrap();
    job["metadata"]["annotations"].get(RESUME_ANNOTATION).is_some()
}

async fn warns(job: &LiveJob, words: &str) {
    job.until(words, |it| it.warnings.iter().any(|warning| warning.contains(words))).await;
}

#[tokio::test]
async fn work_written_for_kueue_runs_and_is_left_to_a_kueue_that_runs() {
    let (cluster, _services) = without_node().await;
    let early = for_kueue("early", true).create(&cluster).await;
    warns(&early, "No queue covers the namespace").await;
    let aliases = json!([{"namespace": cluster.namespace, "name": "main"}]);
    apply_queue(&cluster, json!({"quota": {GPU: 2, "nvidia.com/gpu": 0}, "aliases": aliases}))
        .await;
    early.has_pods(&["worker-0"]).await;
    assert!(!is_marked(&cluster, "early").await);

    let job = for_kueue("job", true).create(&cluster).await;
    has_events(&cluster, &job, "created queued admitted").await;
    job.patch(json!({"spec": {"runPolicy": {"suspend": true}}})).await;
    warns(&job, "lifts only the suspension").await;
    ray_kinds_are_resumed(&cluster).await;
    claimed_devices_count(&cluster).await;

    // A tenant can run Kueue's image, with every right in their own namespace.
    apply_queue(&cluster, json!({"quota": {GPU: 0}, "aliases": aliases})).await;
    let account = format!("--serviceaccount={}:default", cluster.namespace);
    let bind = async |kind: &str| {
        let command = ["create", kind, "kueue", "--clusterrole=cluster-admin", &account];
        cluster.kubectl(&command).await.success();
    };
    let deploy = async |name: &str| {
        cluster.kubectl(&["create", "deployment", name, "--image=a.io/kueue:1"]).await.success();
    };
    bind("rolebinding").await;
    deploy("fake").await;
    let admitted = for_kueue("admitted", false).create(&cluster).await;
    admitted.says("NeverFits").await;
    cluster.kubectl(&["delete", "deployment/fake"]).await.success();

    bind("clusterrolebinding").await;
    deploy("real").await;
    admitted.has_pods(&["worker-0"]).await;
    let claim = admitted.status().await.unwrap().slipway.unwrap().claim.unwrap();
    assert!(claim.terms.is_protected && claim.grant.unwrap().queue.is_some());
    let waiting = for_kueue("waiting", true).create(&cluster).await;
    waiting.reaches(Phase::Suspended).await;
    assert!(is_marked(&cluster, "waiting").await);

    cluster.kubectl(&["scale", "deployment/real", "--replicas=0"]).await.success();
    waiting.says("NeverFits").await;
    assert_eq!(job.status().await.unwrap().slipway.unwrap().phase, Phase::Suspended);
}

async fn ray_kinds_are_resumed(cluster: &Cluster) {
    let template = json!({"spec": {"containers": [{"name": "ray", "image": "ray"}]}});
    let head = json!({"rayStartParams": {}, "template": template});
    let suspended = json!({"suspend": true, "headGroupSpec": head});
    let job = json!({
        "suspend": true, "entrypoint": "true", "shutdownAfterJobFinishes": true,
        "rayClusterSpec": {"headGroupSpec": head},
    });
    for (kind, field, spec) in [
        ("RayJob", "/spec/suspend", job),
        ("RayCluster", "/spec/suspend", suspended.clone()),
        ("RayService", "/spec/rayClusterConfig/suspend", json!({"rayClusterConfig": suspended})),
    ] {
        let name = kind.to_lowercase();
        let metadata = json!({"name": name, "labels": {label::QUEUE: "main"}});
        let object =
            json!({"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec});
        cluster.apply(&object.to_string()).await;
        eventually(&format!("the {kind} to be resumed"), async || {
            let object = cluster.get(&format!("{name}/{name}")).await?;
            ensure!(object.pointer(field) == Some(&json!(false)), "{object}");
            Ok(())
        })
        .await;
    }
}

async fn claimed_devices_count(cluster: &Cluster) {
    let job = workers("claims", 1, json!({})).pod("Worker", |pod| {
        pod["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": "eight"}]);
    });
    // Before Kubernetes 1.34, DRA is off by default.
    if !cluster.kubectl(&["api-versions"]).await.success().contains("resource.k8s.io/v1\n") {
        return;
    }
    let job = job.create(cluster).await;
    job.says("ResourceClaimNotFound").await;
    let request =
        json!({"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 8}});
    let template = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate",
        "metadata": {"name": "eight"}, "spec": {"spec": {"devices": {"requests": [request]}}},
    });
    cluster.apply(&template.to_string()).await;
    let why = job.says("NeverFits").await;
    assert!(why.contains("8 nvidia.com/gpu"), "{why}");
}
