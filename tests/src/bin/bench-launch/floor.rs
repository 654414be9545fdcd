//! A bare client that makes the objects which a job would get.

use std::process::Command;
use std::time::Instant;

use futures::StreamExt;
use serde_json::{Value, json};
use slipway_tests::{run, slipway_binary};

use crate::report::Samples;
use crate::stage::{Network, Stage, created};

/// The rounds at whichever concurrency a trial finds best.
pub async fn launches(stage: &Stage, replicas: usize, network: Network, rounds: usize) -> Samples {
    let objects = objects(stage, replicas, network).await;
    let mut best = (f64::INFINITY, 0);
    for clients in [8, 32, 64] {
        let seconds = at(stage, &objects, clients, 1).await.seconds();
        best = if seconds < best.0 { (seconds, clients) } else { best };
    }
    at(stage, &objects, best.1, rounds).await
}

async fn objects(stage: &Stage, replicas: usize, network: Network) -> Vec<Value> {
    let mut render = Command::new(slipway_binary());
    render.args(["render", "-f", "-", "-o", "json"]);
    let list = run(render, &stage.job("large", replicas, network).to_string()).await.success();
    let mut list: Value = list.parse().expect("render prints JSON");
    let mut objects = std::mem::take(list["items"].as_array_mut().expect("it is a list"));
    for object in &mut objects {
        object["metadata"]["namespace"].take();
        // Or an operator would take them for its own.
        object["metadata"]["labels"]["training.kubeflow.org/operator-name"] = json!("floor");
    }
    objects
}

async fn at(stage: &Stage, objects: &[Value], clients: usize, rounds: usize) -> Samples {
    let mut samples = Samples::default();
    let count = |kind: &str| objects.iter().filter(|object| object["kind"] == kind).count();
    for _ in 0..rounds {
        let namespace = &stage.namespace().await;
        let mut pods = stage.watch(namespace, "pods").await;
        let mut services = stage.watch(namespace, "services").await;
        let create = async |object: &Value| {
            let plural = if object["kind"] == "Pod" { "pods" } else { "services" };
            stage.create(&format!("/api/v1/namespaces/{namespace}/{plural}"), object).await;
        };
        let work = async {
            let began = Instant::now();
            futures::stream::iter(objects).for_each_concurrent(clients, create).await;
            let last_pod = created(&mut pods, count("Pod")).await;
            (last_pod.max(created(&mut services, count("Service")).await) - began, 0)
        };
        samples.take(stage, work).await;
    }
    samples
}
