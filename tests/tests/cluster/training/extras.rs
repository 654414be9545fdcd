//! Objects beside a job's pods: PodGroups, and KubeDL's own features.

use anyhow::ensure;
use kube::ResourceExt;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, Kubelet, Private, RawApi, Shape, Signal, eventually};

use super::{events_through, without_node};

/// Stands in for another project's CRD, with no schema.
async fn install(cluster: &Cluster, api_version: &str, kind: &str) {
    let (group, version) = api_version.split_once('/').unwrap();
    let plural = format!("{}s", kind.to_lowercase());
    let name = format!("{plural}.{group}");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": name},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    cluster.apply(&crd.to_string()).await;
    cluster.kubectl(&["wait", "--for=condition=Established", "crd", &name]).await.success();
}

async fn exists(cluster: &Cluster, what: &str) -> Value {
    eventually(what, async || cluster.get(what).await).await
}

async fn none_left(cluster: &Cluster, kinds: &str) {
    eventually(&format!("no {kinds}"), async || {
        let left = cluster.kubectl(&["get", kinds, "-o", "name"]).await.ok()?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
    .await;
}

/// The API server's own count of requests that could change what a job has, Events included.
async fn writes(cluster: &Cluster) -> f64 {
    let is_write = |what: &str| {
        let mut words = what.split([' ', '/']);
        let mut next_is = |names: &[&str]| words.next().is_some_and(|word| names.contains(&word));
        next_is(&["POST", "PUT", "PATCH", "APPLY", "DELETE"])
            && next_is(&["pods", "services", "podgroups", "jaxjobs", "events"])
    };
    let counts = RawApi(cluster.client.clone()).request_counts().await.unwrap();
    counts.iter().filter(|(what, _)| is_write(what)).map(|(_, count)| count).sum()
}

#[tokio::test]
async fn a_gang_waits_for_its_group_and_once_cleaned_up_is_never_written_to_again() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let flags = ["--kinds=JAXJob", "--gang-scheduler-name=volcano"];
    let _history = (cluster.serve("status", &[]).await, cluster.serve("server", &[]).await);
    let training = cluster.serve("training", &flags).await;
    let job = JobManifest::workers("gang", 2, "Never", "")
        .policy("cleanPodPolicy", "All")
        .create(&cluster)
        .await;
    assert!(job.says("NotInstalled").await.contains("PodGroup"));
    install(&cluster, "scheduling.volcano.sh/v1beta1", "PodGroup").await;
    job.says("GangPending").await;
    assert!(job.pods().await.unwrap().is_empty());
    assert_eq!(exists(&cluster, "podgroup/gang").await["spec"]["minMember"], 2);
    let admit = r#"{"status": {"phase": "Inqueue"}}"#;
    cluster.kubectl(&["patch", "podgroup/gang", "--type=merge", "-p", admit]).await.success();

    let kubelet = Kubelet::new(&cluster);
    for pod in ["gang-worker-0", "gang-worker-1"] {
        assert_eq!(kubelet.start(pod).await.spec.unwrap().scheduler_name.unwrap(), "volcano");
        kubelet.exit(pod, 0).await;
    }
    let events = events_through(&cluster, &job, "succeeded").await;
    none_left(&cluster, "pods,services,podgroups").await;
    training.stop(Signal::TERM).await;

    let before = writes(&cluster).await;
    let training = cluster.serve("training", &flags).await;
    // The first pass reports the job, and history's reply triggers the second.
    eventually("two passes over the finished job", async || {
        let metrics = slipway_tests::http()
            .get(format!("{}/metrics", training.url))
            .send()
            .await?
            .text()
            .await?;
        let prefix = "slipway_training_pass_seconds_count{queue=\"jaxjobs.kubeflow.org\"} ";
        let passes = metrics.lines().find_map(|line| line.strip_prefix(prefix)).unwrap_or("0");
        ensure!(passes.parse::<u32>()? >= 2, "{passes} passes");
        Ok(())
    })
    .await;
    assert!(before > 0.0 && writes(&cluster).await == before);
    assert_eq!(events_through(&cluster, &job, "succeeded").await, events);
}

#[tokio::test]
async fn tensorboard_the_cache_and_the_model_version_come_and_go_with_the_job() {
    let (cluster, _training) = without_node(&["--kinds=training.kubedl.io"]).await;
    install(&cluster, "model.kubedl.io/v1alpha1", "ModelVersion").await;
    let board = json!({"logDir": "/logs", "ingressSpec": {"host": "boards.example"}});
    let storage =
        json!({"localStorage": {"path": "/models", "mountPath": "/model", "nodeName": "any"}});
    let cache = json!({
        "name": "images", "mountPath": "/images",
        "dataset": {"dataSources": [{"location": "local:///data", "subDirName": "a"}]},
        "cacheEngine": {"fluid": {"alluxioRuntime": {"replicas": 1}}},
    });
    let job = JobManifest::new(Group::KubeDl, Framework::TensorFlow, "tf")
        .role("Worker", 1, "Never", "")
        .annotation("kubedl.io/tensorboard-config", &board.to_string())
        .spec("modelVersion", json!({"modelName": "m", "imageRepo": "team/m", "storage": storage}))
        .spec("cacheBackend", cache)
        .create(&cluster)
        .await;
    let missing = "the CacheBackend CRD is not installed";
    job.until("to warn", |record| record.warnings.iter().any(|w| w.contains(missing))).await;
    job.has_pods(&["tensorboard-0", "worker-0"]).await;
    exists(&cluster, "service/tf-tensorboard-0").await;
    assert_eq!(
        exists(&cluster, "ingress/tf-tensorboard-0").await["spec"]["rules"][0]["host"],
        "boards.example"
    );
    install(&cluster, "cache.kubedl.io/v1alpha1", "CacheBackend").await;
    assert_eq!(exists(&cluster, "cachebackend/images").await["spec"]["mountPath"], "/images");

    let kubelet = Kubelet::new(&cluster);
    kubelet.start("tf-worker-0").await;
    kubelet.exit("tf-worker-0", 0).await;
    let name = eventually("the model version", async || {
        job.status().await?.model_version_name.ok_or(anyhow::anyhow!("status names none"))
    })
    .await;
    let model = cluster.get(&format!("modelversion/{name}")).await.unwrap();
    assert_eq!(model["spec"]["storage"]["localStorage"]["nodeName"], Kubelet::NODE);
    job.has_pods(&["worker-0"]).await;
    none_left(&cluster, "ingresses").await;
}

#[tokio::test]
async fn scheduled_runs_on_the_hosts_network_reach_their_master_and_old_runs_go() {
    let cluster = Cluster::shared().await;
    let cron = json!({"schedule": "@every 4s", "concurrencyPolicy": "Forbid", "historyLimit": 1});
    let job = JobManifest::new(Group::KubeDl, Framework::PyTorch, "nightly")
        .role("Master", 1, "Never", "echo hello | nc -l -p $MASTER_PORT")
        .role(
            "Worker",
            1,
            "Never",
            "until nc -w 2 $MASTER_ADDR $MASTER_PORT </dev/null; do sleep 0.5; done",
        )
        .annotation("kubedl.io/network-mode", "host")
        .annotation("kubedl.io/tenancy", r#"{"tenant": "vision", "user": "ci"}"#)
        .policy("cronPolicy", cron)
        .create(&cluster)
        .await;
    job.reaches(Phase::Succeeded).await;
    assert_eq!(job.pods().await.unwrap()[0].spec.as_ref().unwrap().host_network, Some(true));
    let runs = kube::api::ListParams::default().labels("kubedl.io/cron-name=nightly");
    let first = eventually("a run", async || {
        job.api
            .list(&runs)
            .await?
            .items
            .first()
            .and_then(ResourceExt::uid)
            .ok_or(anyhow::anyhow!("none"))
    })
    .await;
    let past = eventually("that run to make way", async || {
        cluster
            .server()
            .job(&first)
            .await?
            .filter(|run| run.deleted_at.is_some())
            .ok_or(anyhow::anyhow!("not yet"))
    })
    .await;
    assert_eq!((past.phase, &*past.details["tenant"]), (Phase::Succeeded, "vision"));
}
