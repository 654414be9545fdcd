//! Kubeflow's published Python SDK, unchanged. `tour.py` holds the calls and what they must return.

use slipway_sandbox::Environment;
use slipway_tests::{Cluster, WHOLE_TEST, run_within};

#[tokio::test]
async fn the_kubeflow_sdk_takes_a_job_from_a_function_to_its_deletion() {
    let cluster = Cluster::shared().await;
    cluster.provide("pytorch").await;
    let image = Environment::named("pytorch").unwrap().image;
    let python = Environment::named("python").unwrap().install().await.unwrap().join("bin/python");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/sdk/tour.py");

    let mut tour = cluster.command(python, &["-I", script, &cluster.namespace, image]);
    tour.env("no_proxy", "127.0.0.1").env("NO_PROXY", "127.0.0.1");
    let printed = run_within(WHOLE_TEST, tour, "").await.success();
    assert!(printed.ends_with("the job and its pods are gone\n"), "{printed}");
}
