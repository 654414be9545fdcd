//! What a job asks for, what it is told, and what its pods get.

use anyhow::Context;
use serde_json::json;
use slipway_client::Phase;
use slipway_resources::kinds::{Framework, JOB_KINDS};
use slipway_tests::{Cluster, JobManifest, eventually};

use super::{GPU, apply_queue, cpus, gpus, has_events, lasting_as_the_test, queue_shows, uses};

#[tokio::test]
async fn every_kind_waits_for_its_grant() {
    let cluster = Cluster::shared().await;
    apply_queue(&cluster, json!({"quota": {GPU: 100}, "paused": true})).await;
    let mut jobs = Vec::new();
    for (nth, kind) in JOB_KINDS.iter().enumerate() {
        let roles: &[&str] = match kind.framework {
            Framework::PyTorch | Framework::XgBoost | Framework::ElasticDl => &["Master"],
            Framework::TensorFlow | Framework::Jax | Framework::Paddle => &["Worker"],
            Framework::Mpi => &["Launcher", "Worker"],
            Framework::Xdl | Framework::Mars => &["Scheduler", "Worker"],
            Framework::FromRuntime => {
                let mut job = JobManifest::train_job("train", 1, "true");
                job.json["spec"]["trainer"]["resourcesPerNode"] = json!({"limits": {GPU: 1}});
                jobs.push(job.create(&cluster).await);
                continue;
            }
        };
        let job = JobManifest::new(kind.group, kind.framework, &format!("job-{nth}"));
        let job = roles.iter().fold(job, |job, role| {
            let job = job.role(role, 1, "Never", "true");
            job.pod(role, |pod| pod["containers"][0]["resources"]["limits"] = json!({GPU: 1}))
        });
        jobs.push(job.create(&cluster).await);
    }
    for job in &jobs {
        job.says("QueuePaused").await;
    }
    assert_eq!(cluster.get("pods").await.unwrap()["items"], json!([]));

    apply_queue(&cluster, json!({"quota": {GPU: 100}})).await;
    uses(&cluster, "20").await;
    for job in &jobs {
        eventually("a pod", async || job.pods().await?.pop().context("none yet")).await;
    }
}

#[tokio::test]
async fn a_job_is_counted_as_the_cluster_counts_it_and_placed_by_its_flavor() {
    let cluster = Cluster::shared().await;
    let class = json!({
        "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc",
        "metadata": lasting_as_the_test(&cluster).await, "overhead": {"podFixed": {"cpu": "50m"}},
    });
    let range = json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "usual"},
        "spec": {"limits": [{"type": "Container", "default": {"cpu": "300m"}}]},
    });
    cluster.apply(&format!("{class}\n{range}")).await;
    let flavor = |name| {
        let tolerations = json!([{"key": name, "operator": "Exists"}]);
        json!({"name": name, "nodeLabels": {"model": name}, "tolerations": tolerations, "quota": {GPU: 2}})
    };
    apply_queue(
        &cluster,
        json!({"quota": {"cpu": 8}, "flavors": [flavor("h100"), flavor("a100")]}),
    )
    .await;

    let job = gpus("first", 2).pod("Worker", |pod| {
        let setup =
            json!({"name": "setup", "image": "busybox", "resources": {"limits": {"cpu": 1}}});
        let sidecar = json!({"name": "proxy", "image": "busybox", "restartPolicy": "Always"});
        (pod["initContainers"], pod["runtimeClassName"]) =
            (json!([sidecar, setup]), json!(cluster.namespace));
    });
    let pods = job.create(&cluster).await.has_pods(&["worker-0", "worker-1"]).await;
    let stored = slipway_resources::demand::of_pod(&json!(pods[0].spec));
    assert_eq!(stored.requests["cpu"].to_string(), "1350m");
    uses(&cluster, "2700m").await;

    let second = gpus("second", 1).create(&cluster).await.has_pods(&["worker-0"]).await;
    for (pod, model) in [(&pods[1], "h100"), (&second[0], "a100")] {
        let spec = json!(pod.spec);
        assert_eq!(spec["nodeSelector"], json!({"model": model}));
        assert_eq!(spec["tolerations"][0]["key"], model);
    }
}

#[tokio::test]
async fn a_waiting_job_has_no_pods_and_says_why_and_when() {
    let cluster = Cluster::shared().await;
    let queue = &cluster.namespace;
    apply_queue(&cluster, json!({"quota": {GPU: 3}})).await;
    let first = gpus("first", 2).policy("activeDeadlineSeconds", 3600).create(&cluster).await;
    first.has_pods(&["worker-0", "worker-1"]).await;
    let second = gpus("second", 2).create(&cluster).await;
    second.says("WaitingForQuota").await;
    let third = gpus("third", 2).create(&cluster).await;
    third.says("WaitingForQuota").await;
    let version = third.api.get("third").await.unwrap().metadata.resource_version;

    let never = gpus("huge", 4).create(&cluster).await.says("NeverFits").await;
    assert!(never.ends_with("needs 4 example.com/gpu; at most 3."), "{never}");
    let mut lost = gpus("lost", 1);
    lost.json["metadata"]["labels"]["slipway.dev/queue"] = json!("nowhere");
    lost.create(&cluster).await.says("NoSuchQueue").await;
    assert_eq!(cluster.get("pods").await.unwrap()["items"].as_array().unwrap().len(), 2);

    queue_shows(&cluster, queue, "three waiters", |queue| queue.waiters.len() == 3).await;
    let table = cluster.slipway(&["queues", queue]).await.success();
    let row = |name| table.lines().find(|line| line.contains(name)).unwrap();
    assert!(
        row("second").contains(" in 5")
            && row("second").ends_with("needs 2 example.com/gpu; 1 free"),
        "{table}"
    );
    assert!(row("third").contains(" unknown "), "{table}");
    let description = cluster.slipway(&["describe", "third"]).await.success();
    assert!(
        description.contains("Position:      2") && description.contains("1 free"),
        "{description}"
    );
    eventually("the Queue's status", async || {
        let status = cluster.get(&format!("queue/{queue}")).await?["status"].take();
        anyhow::ensure!(
            status["waiting"] == 3 && status["resources"][0]["used"] == "2",
            "{status}"
        );
        Ok(())
    })
    .await;

    cluster.slipway(&["delete", "first"]).await.success();
    second.has_pods(&["worker-0", "worker-1"]).await;
    has_events(&cluster, &second, "created queued admitted").await;
    queue_shows(&cluster, queue, "a new front", |queue| queue.waiters[0].name == "third").await;
    assert_eq!(third.api.get("third").await.unwrap().metadata.resource_version, version);
}

#[tokio::test]
async fn a_running_job_is_adopted_grows_only_with_a_grant_and_outlives_its_queue() {
    let cluster = Cluster::shared().await;
    let job = cpus("early", 2).create(&cluster).await;
    job.has_active(2).await;
    let pods = job.pods().await.unwrap();
    apply_queue(&cluster, json!({"quota": {"cpu": "30m"}})).await;
    uses(&cluster, "20m").await;
    let other = cpus("other", 1).create(&cluster).await;
    other.has_pods(&["worker-0"]).await;

    let scale = |replicas| json!({"spec": {"jaxReplicaSpecs": {"Worker": {"replicas": replicas}}}});
    job.patch(scale(3)).await;
    assert!(job.says("WaitingForQuota").await.starts_with("The job needs a larger grant."));
    job.has_pods(&["worker-0", "worker-1"]).await;
    other.patch(json!({"spec": {"runPolicy": {"suspend": true}}})).await;
    job.has_pods(&["worker-0", "worker-1", "worker-2"]).await;
    job.patch(scale(1)).await;
    uses(&cluster, "10m").await;

    cluster.kubectl(&["delete", "queue", &cluster.namespace]).await.success();
    let record =
        job.until("to leave its queue", |it| it.claim.as_ref().unwrap().queue().is_none()).await;
    assert_eq!(record.phase, Phase::Running);
    let kept = job.has_pods(&["worker-0"]).await.remove(0).metadata;
    assert_eq!((&kept.uid, kept.deletion_timestamp), (&pods[0].metadata.uid, None));
}

#[tokio::test]
async fn a_job_whose_pods_find_no_nodes_gives_its_grant_back_and_tries_again() {
    let cluster = Cluster::shared().await;
    let flavors =
        |os| json!([{"name": os, "nodeLabels": {"kubernetes.io/os": os}, "quota": {"cpu": 1}}]);
    apply_queue(&cluster, json!({"flavors": flavors("windows"), "startTimeoutSeconds": 2})).await;
    let job = cpus("wide", 2).create(&cluster).await;
    job.says("BackOff").await;
    job.has_pods(&[]).await;
    uses(&cluster, "0").await;

    apply_queue(&cluster, json!({"flavors": flavors("linux")})).await;
    let record = job.reaches(Phase::Running).await;
    assert_eq!(record.retries, 0);
    assert!(record.transitions.iter().any(|step| step.reason == "StartTimeout"), "{record:#?}");
}
