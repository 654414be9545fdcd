//! The examples compute what they say, on the real frameworks. The demo covers `pytorch.yaml`.

use anyhow::Context;
use slipway_tests::{Cluster, eventually, example};

/// Applies an example and waits until the job `resource` has succeeded.
async fn complete(framework: &str, file: &str, resource: &str) -> Cluster {
    let cluster = Cluster::shared().await;
    cluster.provide(framework).await;
    cluster.apply(&example(file)).await;
    let outcome = eventually("the job to end", async || {
        let job = cluster.get(resource).await?;
        let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
        let ended = conditions.find(|c| c["type"] == "Succeeded" || c["type"] == "Failed");
        ended.cloned().with_context(|| format!("its status is {}", job["status"]))
    })
    .await;
    assert_eq!(outcome["type"], "Succeeded", "{outcome}");
    cluster
}

#[tokio::test]
async fn kubedl_pytorch_pods_fit_a_line_that_neither_could_alone() {
    let job = "pytorchjobs.training.kubedl.io/line";
    let cluster = complete("pytorch", "kubedl-pytorch.yaml", job).await;
    for pod in ["line-master-0", "line-worker-0"] {
        let log = cluster.log_of_succeeded(pod).await;
        assert!(log.contains("y = 3.00x + 2.00"), "{log}");
    }
}

#[tokio::test]
async fn jax_processes_compute_a_collective() {
    let cluster = complete("jax", "jax.yaml", "jaxjobs.kubeflow.org/sum").await;
    for (index, own) in [5050, 15050].into_iter().enumerate() {
        let log = cluster.log_of_succeeded(&format!("sum-worker-{index}")).await;
        assert!(
            log.contains(&format!("process {index} of 2: own sum {own}, total 20100")),
            "{log}"
        );
    }
}
