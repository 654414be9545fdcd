//! What it costs to keep much work, and to stand beside objects that are not ours.

use std::time::Duration;

use serde_json::{Value, json};
use slipway_tests::bench::Scorecard;

use crate::Scale;
use crate::latency::Latency;
use crate::stage::{Network, Side, Stage, each, pod_spec};
use crate::throughput::play_kubelet;

async fn settled_memory(stage: &Stage) -> f64 {
    stage.rest().await;
    stage.memory()
}

/// Also returns its memory from before it had any jobs.
async fn running_jobs(side: Side, jobs: usize) -> (Stage, f64) {
    let stage = Stage::start(side).await;
    let idle = settled_memory(&stage).await;
    let namespace = &stage.namespace().await;
    let kubelet = play_kubelet(&stage, namespace, 10 * jobs, "Running").await;
    let submit = async |n| stage.submit(namespace, &format!("job{n}"), 10, Network::Shared).await;
    tokio::join!(each(jobs, submit), kubelet);
    stage.rest().await;
    (stage, idle)
}

pub async fn with_running_jobs(scale: Scale, card: &mut Scorecard) {
    let (peer, peer_idle) = {
        let (stage, idle) = running_jobs(Side::PeerLifted, scale.of(1000)).await;
        (stage.memory(), idle)
    };
    let (stage, idle) = running_jobs(Side::Slipway, scale.of(1000)).await;
    let span = Duration::from_secs(scale.of(20) as u64);
    let (writes, cpu) = (stage.requests().await.1, stage.cpu());
    tokio::time::sleep(span).await;
    let share = (stage.cpu() - cpu) / span.as_secs_f64();
    let (writes, ours) = (stage.requests().await.1 - writes, stage.memory());
    card.note(format!("\nIdle memory: Slipway {idle:.0} MiB, peer {peer_idle:.0} MiB"));
    card.at_most("times the peer's idle memory", idle / peer_idle, 0.67);
    card.note(format!("Running jobs of ten pods: Slipway {ours:.0} MiB, peer {peer:.0} MiB"));
    card.at_most("times the peer's memory, with running jobs", ours / peer, 0.5);
    card.at_most("percent of a core, with running jobs", share * 100.0, 1.0);
    card.at_most("writes other than Leases, with running jobs", writes, 0.5);
}

pub async fn with_clutter(scale: Scale, card: &mut Scorecard) {
    let mut stage = Stage::start(Side::Slipway).await;
    let (namespace, clean) = (&stage.namespace().await, settled_memory(&stage).await);
    let add = async |plural: &str, number: usize, mut object: Value| {
        object["metadata"]["name"] = json!(format!("other{number}"));
        stage.create(&format!("/api/v1/namespaces/{namespace}/{plural}"), &object).await;
    };
    let bulk = json!({"data": {"bulk": "x".repeat(200_000)}});
    each(scale.of(700), async |n| add("configmaps", n, bulk.clone()).await).await;
    each(scale.of(10_000), async |n| add("pods", n, json!({"spec": pod_spec()})).await).await;
    let cluttered = settled_memory(&stage).await;
    stage.stop_controller().await;
    stage.start_controller().await;
    let growth = cluttered.max(settled_memory(&stage).await) / clean;
    card.note("");
    card.at_most("times the memory, beside unrelated objects and at restart", growth, 1.05);

    // With no container, a job fails at once.
    let finish = async |number| {
        let mut job = stage.job(&format!("past{number}"), 1, Network::Shared);
        job["spec"]["jaxReplicaSpecs"]["Worker"]["template"]["spec"]["containers"] = json!([]);
        stage.create(&stage.jobs_path(namespace), &job).await;
    };
    each(scale.of(10_000), finish).await;
    stage.rest().await;
    let fresh = Stage::start(Side::Slipway).await;
    let [before, after] = Latency::to_first_pod([&fresh, &stage], scale.of(200)).await;
    card.note(format!("To a first pod: {before}; beside finished jobs: {after}"));
    card.at_most("times the wait, beside finished jobs, at p50", after.at(50) / before.at(50), 1.1);
}
