//! A bare client that makes the objects which a job would get.

use std::process::Command;
use std::time::Instant;

use futures::StreamExt;
use serde_json::{Value, json};
use slipway_tests::{run, slipway_binary};

use crate::cluster::{TestCluster, Variant, created};
use crate::report::Samples;

pub struct BareClient {
    objects: Vec<Value>,
    clients: usize,
}

impl BareClient {
    /// Picks the concurrency that is fastest in a trial.
    pub async fn tuned(target: &TestCluster, replicas: usize, variant: Variant) -> Self {
        let mut bare_client =
            Self { objects: objects(target, replicas, variant).await, clients: 0 };
        let mut best = (f64::INFINITY, 0);
        for clients in [8, 32, 64] {
            let mut trial = Samples::default();
            bare_client.clients = clients;
            bare_client.launch(target, &mut trial).await;
            best = if trial.seconds() < best.0 { (trial.seconds(), clients) } else { best };
        }
        Self { clients: best.1, ..bare_client }
    }

    pub async fn launch(&self, target: &TestCluster, samples: &mut Samples) {
        let count = |kind: &str| self.objects.iter().filter(|it| it["kind"] == kind).count();
        let namespace = &target.namespace().await;
        let mut pods = target.watch(namespace, "pods").await;
        let mut services = target.watch(namespace, "services").await;
        let create = async |object: &Value| {
            let plural = if object["kind"] == "Pod" { "pods" } else { "services" };
            target.create(&format!("/api/v1/namespaces/{namespace}/{plural}"), object).await;
        };
        let work = async {
            let began = Instant::now();
            futures::stream::iter(&self.objects).for_each_concurrent(self.clients, create).await;
            let last_pod = created(&mut pods, count("Pod")).await;
            last_pod.max(created(&mut services, count("Service")).await) - began
        };
        samples.take(target, work).await;
    }
}

async fn objects(target: &TestCluster, replicas: usize, variant: Variant) -> Vec<Value> {
    let mut render = Command::new(slipway_binary());
    render.args(["render", "-f", "-", "-o", "json"]);
    let list = run(render, &target.job("large", replicas, variant).to_string()).await.success();
    // Change the labels, or an operator would watch the objects as its own.
    let list = list.replace("training.kubeflow.org/", "launch.floor.example/");
    let mut list: Value = list.parse().expect("render prints JSON");
    let mut objects = std::mem::take(list["items"].as_array_mut().expect("it is a list"));
    for object in &mut objects {
        object["metadata"]["namespace"].take();
        // Add the fields that `render` leaves out, but only in a sandbox: a real cluster would
        // garbage-collect such objects, or never finish deleting them.
        if target.access.is_some() {
            object["metadata"]["ownerReferences"] = json!([{
                "apiVersion": "kubeflow.org/v1", "kind": "JAXJob", "name": "large",
                "uid": "00000000-0000-0000-0000-000000000000",
                "controller": true, "blockOwnerDeletion": true,
            }]);
            if object["kind"] == "Pod" {
                object["metadata"]["finalizers"] = json!(["slipway.dev/outcome"]);
                object["metadata"]["annotations"]["slipway.dev/retries"] = json!("0");
            }
        }
    }
    objects
}
