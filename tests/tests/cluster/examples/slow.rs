//! The examples that need a large download, many processes, or time to lose a pod in.

use anyhow::ensure;
use serde_json::json;
use slipway_tests::{Cluster, eventually_within, run};

use super::{TIMEOUT, prints, prints_on_a_shared_network, start, succeeded};

const FITTED: &str = "y = 3.00x + 2.00";

async fn wait_for_line(cluster: &Cluster, pod: &str, line: &str) {
    eventually_within(TIMEOUT, &format!("{pod} to print {line:?}"), async || {
        let log = cluster.kubectl(&["logs", pod]).await.ok()?;
        ensure!(log.contains(line), "{log}");
        Ok(())
    })
    .await;
}

/// As a drain does it.
async fn evict(cluster: &Cluster, pod: &str) {
    let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", cluster.namespace);
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    let create = cluster.command(cluster.access.kubectl(), &["create", "--raw", &path, "-f", "-"]);
    run(create, &eviction.to_string()).await.success();
}

#[tokio::test]
async fn torchrun_needs_no_flags() {
    let lines = [
        ("ranks-master-0", "rank 0 of 4: total 6"),
        ("ranks-master-0", "rank 1 of 4: total 6"),
        ("ranks-worker-0", "rank 2 of 4: total 6"),
        ("ranks-worker-0", "rank 3 of 4: total 6"),
    ];
    prints("pytorch", "pytorch-torchrun.yaml", "pytorchjobs.kubeflow.org/ranks", &lines).await;
}

#[tokio::test]
async fn pytorch_works_on_a_shared_network() {
    let line = "rank 3 of 4: total 6";
    prints_on_a_shared_network("pytorch", "pytorch-torchrun.yaml", "ranks-worker-0", line).await;
}

#[tokio::test]
async fn tensorflow_works_on_a_shared_network() {
    prints_on_a_shared_network("tensorflow", "tensorflow.yaml", "line-worker-1", FITTED).await;
}

#[tokio::test]
async fn elastic_pytorch_goes_on_without_a_lost_worker() {
    let cluster = start("pytorch", "pytorch-elastic.yaml").await;
    wait_for_line(&cluster, "elastic-worker-0", "with 3 workers").await;
    // Keeps the worker from being replaced, so the other two must finish alone.
    cluster.kubectl(&["create", "quota", "two", "--hard=pods=2"]).await.success();
    evict(&cluster, "elastic-worker-2").await;

    let status = succeeded(&cluster, "pytorchjobs.kubeflow.org/elastic").await;
    assert_eq!(status["slipway"]["retries"], 0, "{status}");
    for pod in ["elastic-worker-0", "elastic-worker-1"] {
        let log = cluster.log_of_succeeded(pod).await;
        // One log holds both sizes, so the container lived through the loss.
        for line in ["with 3 workers", "step 300 with 2 workers", FITTED] {
            assert!(log.contains(line), "{pod} did not print {line:?}:\n{log}");
        }
        assert!(log.matches("step 10 with").count() <= 1, "{pod} started over:\n{log}");
    }
}

#[tokio::test]
async fn an_eviction_costs_no_retry_and_no_progress() {
    let cluster = start("pytorch", "pytorch-checkpoint.yaml").await;
    wait_for_line(&cluster, "resume-master-0", "saved step 10").await;
    evict(&cluster, "resume-worker-0").await;

    let status = succeeded(&cluster, "pytorchjobs.kubeflow.org/resume").await;
    assert_eq!(status["slipway"]["retries"], 0, "{status}");
    let attempts = status["slipway"]["attempts"].as_array().unwrap();
    let first = |pod: &str| attempts.iter().find(|a| a["pod"] == pod && a["number"] == 1).unwrap();
    assert_eq!(first("resume-worker-0")["reason"], "EvictionByEvictionAPI", "{status}");
    assert_ne!(first("resume-master-0")["outcome"], "Failed", "{status}");

    for pod in ["resume-master-0", "resume-worker-0"] {
        let log = cluster.log_of_succeeded(pod).await;
        let resumed =
            log.lines().find_map(|line| line.strip_prefix("attempt 2 starts after step "));
        assert!(resumed.is_some_and(|step| step != "0"), "{log}");
        assert!(log.contains("slope 5.00, intercept 1.00"), "{log}");
    }
}

#[tokio::test]
async fn tensorflow_workers_fit_a_line_that_neither_could_alone() {
    let lines = ["line-worker-0", "line-worker-1"].map(|pod| (pod, FITTED));
    prints("tensorflow", "tensorflow.yaml", "tfjobs.kubeflow.org/line", &lines).await;
}

#[tokio::test]
async fn a_kubedl_tensorflow_chief_and_worker_share_their_gradients() {
    let lines = [
        ("mean-chief-0", "chief: own mean 50.5, mean of all 100.5"),
        ("mean-worker-0", "worker: own mean 150.5, mean of all 100.5"),
    ];
    prints("tensorflow", "kubedl-tensorflow.yaml", "tfjobs.training.kubedl.io/mean", &lines).await;
}

#[tokio::test]
async fn paddle_workers_fit_a_line_that_neither_could_alone() {
    let lines = ["line-worker-0", "line-worker-1"].map(|pod| (pod, FITTED));
    prints("paddle", "paddle.yaml", "paddlejobs.kubeflow.org/line", &lines).await;
}

#[tokio::test]
async fn mars_spreads_a_sum_over_both_workers() {
    let lines = ["total 20100", "parts came from sum-worker-0, sum-worker-1"];
    let lines = lines.map(|line| ("sum-scheduler-0", line));
    prints("mars", "kubedl-mars.yaml", "marsjobs.training.kubedl.io/sum", &lines).await;
}
