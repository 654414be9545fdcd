//! Work that Slipway only queues. Kubernetes' own controllers run the Jobs and the StatefulSets.

use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;
use serde_json::{Value, json};
use slipway_tests::eventually;
use tokio::time::{sleep, timeout};

use super::QUEUED;
use crate::clock::Clock;
use crate::evidence::{EXTERNAL_LABEL, is_gated};
use crate::observer::SharedEvidence;
use crate::system::System;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How long it may wait in its queue before the run goes on without it.
const PATIENCE: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Job,
    Pod,
    PodGroup,
    StatefulSet,
}

const SHAPES: [Shape; 4] = [Shape::Job, Shape::Pod, Shape::PodGroup, Shape::StatefulSet];

pub struct ExternalSpec {
    at: Duration,
    name: String,
    namespace: &'static str,
    shape: Shape,
    replicas: u32,
    /// From its admission until its user deletes it, if it is of a shape that may never end.
    lifetime: Duration,
}

/// There is at least one of each shape.
pub fn generate(random: &mut Rng, count: usize, span: Duration) -> Vec<ExternalSpec> {
    let workload = |number| ExternalSpec {
        at: span.mul_f64(random.f64() * 0.8),
        name: format!("external{number}"),
        namespace: QUEUED[random.usize(..QUEUED.len())],
        shape: SHAPES[number % SHAPES.len()],
        replicas: random.u32(2..=3),
        lifetime: Duration::from_millis(random.u64(2000..6000)),
    };
    (0..count.max(SHAPES.len())).map(workload).collect()
}

/// Until admission has registered its webhook, pods would start unheld.
pub async fn wait_for_webhook(system: &System) {
    for namespace in QUEUED {
        let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
        let pod = template("trial", namespace, "Never");
        eventually("the webhook to hold a pod", async || {
            let mut pod = pod.clone();
            pod["metadata"]["name"] = json!("trial");
            ensure!(is_gated(&system.api.send("POST", &path, &pod).await?.parse()?));
            Ok(())
        })
        .await;
    }
}

fn template(name: &str, queue: &str, restart_policy: &str) -> Value {
    let container =
        json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": "1"}}});
    json!({
        "metadata": {"labels": {EXTERNAL_LABEL: name, "slipway.dev/queue": queue}},
        "spec": {"restartPolicy": restart_policy, "containers": [container]},
    })
}

impl ExternalSpec {
    fn collection(&self) -> String {
        let (api, plural) = match self.shape {
            Shape::Job => ("apis/batch/v1", "jobs"),
            Shape::Pod | Shape::PodGroup => ("api/v1", "pods"),
            Shape::StatefulSet => ("apis/apps/v1", "statefulsets"),
        };
        format!("/{api}/namespaces/{}/{plural}", self.namespace)
    }

    fn manifests(&self) -> Vec<Value> {
        let Self { name, namespace, replicas, .. } = self;
        let mut once = template(name, namespace, "Never");
        let mut metadata = once["metadata"].clone();
        metadata["name"] = json!(name);
        let spec = match self.shape {
            Shape::Pod => once["spec"].take(),
            Shape::Job => json!({
                "parallelism": 2, "completions": replicas, "backoffLimit": 100, "template": once,
            }),
            Shape::StatefulSet => json!({
                "replicas": replicas, "serviceName": name, "podManagementPolicy": "Parallel",
                "selector": {"matchLabels": {EXTERNAL_LABEL: name}},
                "template": template(name, namespace, "Always"),
            }),
            Shape::PodGroup => {
                metadata["labels"]["kueue.x-k8s.io/pod-group-name"] = json!(name);
                metadata["annotations"] =
                    json!({"kueue.x-k8s.io/pod-group-total-count": replicas.to_string()});
                let member = |index| {
                    metadata["name"] = json!(format!("{name}-{index}"));
                    json!({"metadata": metadata, "spec": once["spec"]})
                };
                return (0..*replicas).map(member).collect();
            }
        };
        vec![json!({"metadata": metadata, "spec": spec})]
    }

    pub async fn submit(self, system: &System, evidence_log: &SharedEvidence, clock: &Clock) {
        clock.sleep_until(self.at).await;
        let collection = self.collection();
        for manifest in self.manifests() {
            loop {
                match system.api.send("POST", &collection, &manifest).await {
                    // It is refused while a fault keeps the webhook from answering.
                    Err(kube::Error::Api(status)) if status.code >= 500 => sleep(RETRY_PAUSE).await,
                    Err(kube::Error::Api(status)) if status.is_already_exists() => break,
                    answer => break drop(answer.expect("it is accepted")),
                }
            }
        }
        evidence_log.edit(|all| all.external.push(self.name.clone()));
        // A group that has lost a member waits for another.
        if matches!(self.shape, Shape::PodGroup | Shape::StatefulSet) {
            let _ = timeout(PATIENCE, evidence_log.until(|all| all.was_admitted(&self.name))).await;
            sleep(self.lifetime).await;
            let all = format!("{collection}?labelSelector={EXTERNAL_LABEL}%3D{}", self.name);
            system.api.send("DELETE", &all, &Value::Null).await.expect("it can be deleted");
        }
    }
}
