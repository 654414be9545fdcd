//! The examples compute what they say, on the real frameworks. The demo covers `pytorch.yaml`.

mod slow;

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::Value;
use slipway_tests::{Cluster, eventually, eventually_within, example};

/// Several pods may have to import a large framework on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(540);

async fn start(framework: &str, file: &str) -> Cluster {
    let cluster = Cluster::shared().await;
    cluster.provide(framework).await;
    cluster.apply(&example(file)).await;
    cluster
}

/// Runs an example with one Service for all its pods, and finds the line in a pod's log.
async fn prints_on_a_shared_network(framework: &str, file: &str, pod: &str, line: &str) {
    let cluster = Cluster::shared().await;
    cluster.provide(framework).await;
    let shared = "\nmetadata:\n  annotations: {slipway.dev/network: shared}\n";
    cluster.apply(&example(file).replace("\nmetadata:\n", shared)).await;
    let log = cluster.log_of_succeeded(pod).await;
    assert!(log.contains(line), "{pod} did not print {line:?}:\n{log}");
    let services = cluster.kubectl(&["get", "services", "-o", "name"]).await.success();
    assert!(services.lines().count() == 1 && services.ends_with("-net\n"), "{services}");
}

/// Waits until the job `resource` has succeeded, and returns its status.
async fn succeeded(cluster: &Cluster, resource: &str) -> Value {
    let status = eventually_within(TIMEOUT, "the job to end", async || {
        let status = cluster.get(resource).await?["status"].take();
        status.get("completionTime").with_context(|| format!("its status is {status}"))?;
        Ok(status)
    })
    .await;
    let outcome = status["conditions"].as_array().unwrap().last().unwrap();
    assert_eq!(outcome["type"], "Succeeded", "{outcome}");
    status
}

/// Runs an example to its end, and finds each line in its pod's log.
async fn prints(framework: &str, file: &str, resource: &str, lines: &[(&str, &str)]) {
    ends_with(&start(framework, file).await, resource, lines).await;
}

async fn ends_with(cluster: &Cluster, resource: &str, lines: &[(&str, &str)]) {
    succeeded(cluster, resource).await;
    for (pod, line) in lines {
        let log = cluster.log_of_succeeded(pod).await;
        assert!(log.contains(line), "{pod} did not print {line:?}:\n{log}");
    }
}

/// Starts an example with no DNS record for any pod, until `worker` has said that it waits.
async fn start_with_late_names(file: &str, worker: &str) -> Cluster {
    let cluster = Cluster::shared().await;
    cluster.provide("python").await;
    let none = "--hard=count/endpointslices.discovery.k8s.io=0";
    cluster.kubectl(&["create", "quota", "no-names", none]).await.success();
    cluster.kubectl(&["wait", "quota/no-names", "--for=jsonpath={.status.hard}"]).await.success();
    cluster.apply(&example(file)).await;
    eventually(&format!("{worker} to wait for its master's name"), async || {
        let log = cluster.kubectl(&["logs", worker]).await.ok()?;
        ensure!(log.contains("waiting for"), "it printed:\n{log}");
        Ok(())
    })
    .await;
    cluster.kubectl(&["delete", "quota", "no-names"]).await.success();
    cluster
}

#[tokio::test]
async fn kubedl_pytorch_pods_fit_a_line_that_neither_could_alone() {
    let lines = ["line-master-0", "line-worker-0"].map(|pod| (pod, "y = 3.00x + 2.00"));
    prints("pytorch", "kubedl-pytorch.yaml", "pytorchjobs.training.kubedl.io/line", &lines).await;
}

#[tokio::test]
async fn jax_processes_compute_a_collective() {
    let lines = [
        ("sum-worker-0", "process 0 of 2: own sum 5050, total 20100"),
        ("sum-worker-1", "process 1 of 2: own sum 15050, total 20100"),
    ];
    prints("jax", "jax.yaml", "jaxjobs.kubeflow.org/sum", &lines).await;
}

#[tokio::test]
async fn jax_works_on_a_shared_network() {
    prints_on_a_shared_network("jax", "jax.yaml", "sum-worker-1", "total 20100").await;
}

#[tokio::test]
async fn xgboost_pods_predict_from_data_that_only_the_other_has() {
    let lines = [
        ("square-master-0", "rank 0: f(-7) = 49, f(4) = 16"),
        ("square-worker-0", "rank 1: f(-7) = 49, f(4) = 16"),
    ];
    let cluster = start_with_late_names("xgboost.yaml", "square-worker-0").await;
    ends_with(&cluster, "xgboostjobs.kubeflow.org/square", &lines).await;
}

#[tokio::test]
async fn kubedl_xgboost_pods_learn_each_others_classes() {
    let lines = [
        ("classes-master-0", "rank 0 of 3 finds the classes [2 0 1]"),
        ("classes-worker-0", "rank 1 of 3 finds the classes [2 0 1]"),
        ("classes-worker-1", "rank 2 of 3 finds the classes [2 0 1]"),
    ];
    let cluster = start_with_late_names("kubedl-xgboost.yaml", "classes-worker-0").await;
    ends_with(&cluster, "xgboostjobs.training.kubedl.io/classes", &lines).await;
}

#[tokio::test]
async fn open_mpi_fills_every_slot_of_the_workers() {
    let lines = [
        "rank 0 of 4 on pi-worker-0: pi = 3.141593",
        "rank 1 of 4 on pi-worker-0: pi = 3.141593",
        "rank 2 of 4 on pi-worker-1: pi = 3.141593",
        "rank 3 of 4 on pi-worker-1: pi = 3.141593",
    ];
    let lines = lines.map(|line| ("pi-launcher", line));
    prints("python", "mpi.yaml", "mpijobs.kubeflow.org/pi", &lines).await;
}

#[tokio::test]
async fn kubedl_open_mpi_computes_on_the_launcher_too() {
    let lines = [
        "rank 0 on allreduce-launcher-0: total 3",
        "rank 1 on allreduce-worker-0: total 3",
        "rank 2 on allreduce-worker-1: total 3",
    ];
    let lines = lines.map(|line| ("allreduce-launcher-0", line));
    prints("python", "kubedl-mpi.yaml", "mpijobs.training.kubedl.io/allreduce", &lines).await;
}

#[tokio::test]
async fn xdl_pods_reach_every_peer() {
    let lines = [
        ("greet-ps-0", "greeted by scheduler-0, worker-0, worker-1"),
        ("greet-scheduler-0", "greeted by ps-0, worker-0, worker-1"),
        ("greet-worker-0", "greeted by ps-0, scheduler-0, worker-1"),
        ("greet-worker-1", "greeted by ps-0, scheduler-0, worker-0"),
    ];
    prints("python", "kubedl-xdl.yaml", "xdljobs.training.kubedl.io/greet", &lines).await;
}

#[tokio::test]
async fn an_elasticdl_master_finds_itself_and_starts_its_workers() {
    let lines = [("elasticdl-tally-master", "the workers sent [10000, 10100], total 20100")];
    prints("python", "kubedl-elasticdl.yaml", "elasticdljobs.training.kubedl.io/tally", &lines)
        .await;
}
