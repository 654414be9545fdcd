//! The cost of many running jobs, and of many objects that are not Slipway's.

use std::time::Duration;

use serde_json::{Value, json};
use slipway_tests::bench::Scorecard;

use crate::Scale;
use crate::cluster::{Contender, Network, TestCluster, each, pod_spec};
use crate::latency::Latency;
use crate::throughput::fake_kubelet;

async fn settled_memory(target: &TestCluster) -> f64 {
    target.wait_until_idle().await;
    target.memory()
}

/// Also returns its memory from before it had any jobs.
async fn running_jobs(contender: Contender, jobs: usize) -> (TestCluster, f64) {
    let target = TestCluster::start(contender).await;
    let idle = settled_memory(&target).await;
    let namespace = &target.namespace().await;
    let kubelet = fake_kubelet(&target, namespace, 10 * jobs, "Running").await;
    let submit = async |n| target.submit(namespace, &format!("job{n}"), 10, Network::Shared).await;
    tokio::join!(each(jobs, submit), kubelet);
    target.wait_until_idle().await;
    (target, idle)
}

pub async fn with_running_jobs(scale: Scale, card: &mut Scorecard) {
    let (peer, peer_idle) = {
        let (target, idle) =
            running_jobs(Contender::JobControllerUnthrottled, scale.of(1000)).await;
        (target.memory(), idle)
    };
    let (target, idle) = running_jobs(Contender::Slipway, scale.of(1000)).await;
    let span = Duration::from_secs(scale.of(20) as u64);
    let writes = target.requests().await.1;
    let cpu = target.cpu();
    tokio::time::sleep(span).await;
    let share = (target.cpu() - cpu) / span.as_secs_f64();
    let writes = target.requests().await.1 - writes;
    let ours = target.memory();
    card.note(format!("\nIdle memory: Slipway {idle:.0} MiB, peer {peer_idle:.0} MiB"));
    card.at_most("times the peer's idle memory", idle / peer_idle, 0.67);
    card.note(format!("Running jobs of ten pods: Slipway {ours:.0} MiB, peer {peer:.0} MiB"));
    card.at_most("times the peer's memory, with running jobs", ours / peer, 0.5);
    card.at_most("percent of a core, with running jobs", share * 100.0, 1.0);
    card.at_most("writes other than Leases, with running jobs", writes, 0.5);
}

pub async fn with_unrelated_objects(scale: Scale, card: &mut Scorecard) {
    let mut target = TestCluster::start(Contender::Slipway).await;
    let namespace = &target.namespace().await;
    let clean = settled_memory(&target).await;
    let add = async |plural: &str, number: usize, mut object: Value| {
        object["metadata"]["name"] = json!(format!("other{number}"));
        target.create(&format!("/api/v1/namespaces/{namespace}/{plural}"), &object).await;
    };
    let bulk = json!({"data": {"bulk": "x".repeat(200_000)}});
    each(scale.of(700), async |n| add("configmaps", n, bulk.clone()).await).await;
    each(scale.of(10_000), async |n| add("pods", n, json!({"spec": pod_spec()})).await).await;
    let cluttered = settled_memory(&target).await;
    target.stop_controller().await;
    target.start_controller().await;
    let growth = cluttered.max(settled_memory(&target).await) / clean;
    card.note("");
    card.at_most("times the memory, beside unrelated objects and at restart", growth, 1.05);

    // With no container, a job fails at once.
    let finish = async |number| {
        let mut job = target.job(&format!("past{number}"), 1, Network::Shared);
        job["spec"]["jaxReplicaSpecs"]["Worker"]["template"]["spec"]["containers"] = json!([]);
        target.create(&target.jobs_path(namespace), &job).await;
    };
    each(scale.of(10_000), finish).await;
    target.wait_until_idle().await;
    let fresh = TestCluster::start(Contender::Slipway).await;
    let [before, after] = Latency::to_first_pod([&fresh, &target], scale.of(200)).await;
    card.note(format!("To a first pod: {before}; beside finished jobs: {after}"));
    card.at_most("times the wait, beside finished jobs, at p50", after.at(50) / before.at(50), 1.1);
}
