//! The policies other than PyTorch's, each on its shipped runtime and its real framework.

use serde_json::json;
use slipway_sandbox::Environment;
use slipway_tests::{Options, Private, fleet};

use super::{ends_with, manifest, tour};

/// Each of the job's two pods takes a node's one GPU.
async fn two_nodes(framework: &str) -> Private {
    Private::start_with(Options { gpus: 1, ..fleet(2, &[framework]) }).await
}

async fn runs(framework: &str, runtime: &str, program: &str, lines: &[(&str, &str)]) {
    let cluster = two_nodes(framework).await;
    let trainer = json!({
        "numNodes": 2, "resourcesPerNode": {"limits": {"nvidia.com/gpu": 1}},
        "image": Environment::named(framework).unwrap().image, "command": ["python", "-c", program],
    });
    cluster.apply(&manifest("job", runtime, trainer).to_string()).await;
    ends_with(&cluster, "job", lines).await;
}

#[tokio::test]
async fn jax_processes_compute_a_collective() {
    let program = include_str!("../../../fixtures/training/trainer_jax.py");
    let lines = [("node-0-0", "process 0 of 2: total 3"), ("node-0-1", "process 1 of 2: total 3")];
    runs("jax", "jax-distributed", program, &lines).await;
}

#[tokio::test]
async fn xgboost_nodes_predict_from_data_that_only_the_other_has() {
    let program = include_str!("../../../fixtures/training/trainer_xgboost.py");
    let lines = [
        ("node-0-0", "rank 0 of 2: f(-7) = 49, f(4) = 16"),
        ("node-0-1", "rank 1 of 2: f(-7) = 49, f(4) = 16"),
    ];
    runs("python", "xgboost-distributed", program, &lines).await;
}

#[tokio::test]
async fn the_sdk_runs_a_function_under_mpi_as_an_ordinary_user() {
    let printed = tour(&*two_nodes("openmpi").await, "mpi", "openmpi").await;
    assert!(printed.ends_with("the job and its pods are gone\n"), "{printed}");
}
