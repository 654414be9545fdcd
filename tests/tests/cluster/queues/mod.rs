//! Queues, quotas, preemption and budgets.

mod admitting;
mod bills;
mod kueue;
mod ledger;
mod letting_go;
mod manifests;
mod other_work;
mod own_kinds;
mod placement;
mod slow;
mod teams;

use anyhow::{Context, ensure};
use kube::ResourceExt;
use serde_json::{Value, json};
use slipway_client::{Event, Queue};
use slipway_tests::{Cluster, JobManifest, LiveJob, Private, Service, Shape, eventually};

/// Runs until [`end`] gives it an exit code.
const UNTIL_TOLD: &str = "until [ -s /tmp/code ]; do sleep 0.5; done; exit $(cat /tmp/code)";
/// No node has any, so pods that ask for one are never scheduled.
const GPU: &str = "example.com/gpu";

/// A sandbox in which tests play the kubelet, with every service.
async fn without_node() -> (Private, Service) {
    let cluster = Private::start(Shape::ApiOnly).await;
    let services = cluster.serve("all", &[]).await;
    (cluster, services)
}

/// Metadata for a cluster-wide object that has the name of the test's namespace, and goes with it.
async fn lasting_as_the_test(cluster: &Cluster) -> Value {
    let name = &cluster.namespace;
    let uid = cluster.get(&format!("namespace/{name}")).await.unwrap()["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": name, "uid": uid});
    json!({"name": name, "ownerReferences": [owner]})
}

/// Makes or changes a queue that covers the test's namespace and has its name. One that limits
/// [`GPU`] admits on quota alone.
async fn apply_queue(cluster: &Cluster, mut spec: Value) {
    if spec.to_string().contains(GPU) {
        spec["checkNodes"] = json!(false);
    }
    spec["namespaces"] = json!([cluster.namespace]);
    let metadata = lasting_as_the_test(cluster).await;
    let queue = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": metadata, "spec": spec});
    cluster.apply(&queue.to_string()).await;
    queue_shows(cluster, &cluster.namespace, "up", |_| true).await;
}

async fn queue_shows(
    cluster: &Cluster,
    name: &str,
    what: &str,
    check: impl Fn(&Queue) -> bool,
) -> Queue {
    eventually(&format!("queue {name} to show {what}"), async || {
        let queues = cluster.server().queues(None).await?;
        let queue = queues.into_iter().find(|queue| queue.name == name).context("no such queue")?;
        ensure!(check(&queue), "{queue:#?}");
        Ok(queue)
    })
    .await
}

/// Waits until the test's own queue uses this much of its first quota.
async fn uses(cluster: &Cluster, amount: &str) {
    let check = |queue: &Queue| queue.status.resources[0].used == amount;
    queue_shows(cluster, &cluster.namespace, &format!("{amount} in use"), check).await;
}

/// Workers that each ask for `limits`, and so request as much.
fn workers(name: &str, replicas: u32, limits: Value) -> JobManifest {
    JobManifest::workers(name, replicas, "Never", UNTIL_TOLD).pod("Worker", |pod| {
        pod["containers"][0]["resources"]["limits"] = limits;
        pod["terminationGracePeriodSeconds"] = json!(1);
    })
}

fn gpus(name: &str, replicas: u32) -> JobManifest {
    workers(name, replicas, json!({GPU: 1}))
}

fn cpus(name: &str, replicas: u32) -> JobManifest {
    workers(name, replicas, json!({})).pod("Worker", |pod| {
        pod["containers"][0]["resources"] = json!({"requests": {"cpu": "10m"}});
    })
}

async fn end(cluster: &Cluster, pod: &str, code: i32) {
    // The pod may be gone before kubectl returns.
    cluster.kubectl(&["exec", pod, "--", "sh", "-c", &format!("echo {code} > /tmp/code")]).await;
}

async fn has_pods(cluster: &Cluster, count: usize) -> Vec<String> {
    eventually(&format!("{count} pods"), async || {
        let pods = cluster.pods().list(&Default::default()).await?;
        let names = Vec::from_iter(pods.iter().map(ResourceExt::name_any));
        ensure!(names.len() == count, "{names:?}");
        Ok(names)
    })
    .await
}

async fn has_events(cluster: &Cluster, job: &LiveJob, expected: &str) {
    eventually(&format!("the events {expected}"), async || {
        let events = cluster.server().job_events(&job.uid).await?;
        let names = Vec::from_iter(events.iter().map(Event::name)).join(" ");
        ensure!(names == expected, "{names}");
        Ok(())
    })
    .await;
}
