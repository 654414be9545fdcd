//! Runs the tests that are written in Python: the SDK's, and the dashboard's in headless Chromium.

use std::path::Path;
use std::process::Command;

use slipway_sandbox::Chromium;
use slipway_tests::{Cluster, WHOLE_TEST, interpreter, run_within, slipway_binary};

async fn pytest(mut python: Command, file: &str) {
    let root = Path::new(&std::env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("..");
    python.args(["-B", "-m", "pytest", file]).current_dir(root).env("SLIPWAY", slipway_binary());
    run_within(WHOLE_TEST, python, "").await.success();
}

/// Leaves screenshots beside the `slipway` binary.
pub async fn in_browser(mut python: Command, file: &str) {
    let Chromium { program, variables } = Chromium::provide().await.unwrap();
    python.env("CHROMIUM", program).envs(variables);
    python.env("SCREENSHOTS", slipway_binary().with_file_name("screenshots"));
    pytest(python, file).await;
}

#[tokio::test]
async fn the_sdk_renews_tokens_and_outlasts_faults() {
    pytest(Command::new(interpreter().await), "sdk/python/tests").await;
}

#[tokio::test]
async fn the_sdk_and_the_examples_work_on_a_cluster() {
    let cluster = Cluster::shared().await;
    cluster.provide("pytorch").await;
    pytest(cluster.command(interpreter().await, &[]), "tests/python/test_sdk.py").await;
}

async fn dashboard(markers: &str) {
    let cluster = Cluster::shared().await;
    let mut python = cluster.command(interpreter().await, &[]);
    python.env("PYTEST_ADDOPTS", format!("-m '{markers}'"));
    in_browser(python, "tests/python/dashboard").await;
}

#[tokio::test]
async fn every_page_of_the_dashboard_works() {
    dashboard("not slow").await;
}

#[tokio::test]
async fn the_cli_the_sdk_and_the_dashboard_explain_a_rank_out_of_memory() {
    let cluster = Cluster::shared().await;
    in_browser(cluster.command(interpreter().await, &[]), "tests/python/test_post_mortem.py").await;
}

mod slow {
    #[tokio::test]
    async fn the_dashboard_explains_outages_timeouts_and_leftover_pods() {
        super::dashboard("slow").await;
    }
}
