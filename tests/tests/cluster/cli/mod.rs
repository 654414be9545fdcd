//! The commands and the Rust client, against a cluster.

mod client;
mod install;
mod run;
mod server;
mod submit;
mod verbs;

use serde_json::{Value, json};
use slipway_tests::{Cluster, Output};

const KUBEFLOW: &str = "kubeflow.org/v1";
const KUBEDL: &str = "training.kubedl.io/v1alpha1";

/// A TFJob of either group, whose workers run a shell script.
fn job(api_version: &str, name: &str, workers: u32, script: &str) -> Value {
    let container =
        json!({"name": "tensorflow", "image": "busybox", "command": ["sh", "-c", script]});
    let template = json!({"spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}});
    let worker = json!({"replicas": workers, "restartPolicy": "Never", "template": template});
    json!({
        "apiVersion": api_version,
        "kind": "TFJob",
        "metadata": {"name": name, "labels": {"test": name}},
        "spec": {"successPolicy": "AllWorkers", "tfReplicaSpecs": {"Worker": worker}},
    })
}

/// Submits objects as a file that has one on each line.
async fn submit(cluster: &Cluster, objects: &[Value], flags: &[&str]) -> Output {
    let file = String::from_iter(objects.iter().map(|object| format!("{object}\n")));
    cluster.slipway_with_input(&[&["submit", "-f", "-"], flags].concat(), &file).await
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[track_caller]
fn assert_refused(output: &Output, parts: &[&str]) {
    assert_eq!(output.code, Some(1), "{output:?}");
    assert_has(&output.stderr, parts);
}
