//! The cost of many running jobs, and of many objects that are not Slipway's.

use std::time::Duration;

use serde_json::{Value, json};
use slipway_tests::bench::Scorecard;

use crate::cluster::{Contender, TestCluster, Variant, each, pod_spec};
use crate::latency::{GAP, Latency};
use crate::throughput::fake_kubelet;
use crate::{Peers, Scale, queue};

async fn settled_memory(target: &TestCluster) -> f64 {
    target.wait_until_idle().await;
    target.controllers.resident().iter().sum()
}

/// Runs jobs of ten pods through a queue, and returns the controllers' memory then.
async fn memory_with_jobs(name: &str, target: &TestCluster, jobs: usize, card: &Scorecard) -> f64 {
    let idle = settled_memory(target).await;
    let namespace = &target.namespace().await;
    queue::add_queue(target, namespace, 10 * jobs).await;
    let kubelet = fake_kubelet(target, namespace, 10 * jobs, "Running").await;
    let submit = async |n| target.submit(namespace, &format!("job{n}"), 10, Variant::Queued).await;
    tokio::join!(each(jobs, submit), kubelet);
    let busy = settled_memory(target).await;
    let (parts, together) = (target.controllers.resident(), target.controllers.proportional());
    card.note(format!("{name}: {idle:.0} MiB idle, {busy:.0} MiB with jobs, from {parts:.0?}"));
    card.note(format!("{name} on one node, where they share their code: {together:.0} MiB"));
    busy
}

async fn writes(target: &TestCluster) -> f64 {
    let is_read = |what: &str| what.starts_with("GET") || what.starts_with("LIST");
    target.requests().await.iter().filter(|(what, _)| !is_read(what)).map(|(_, count)| count).sum()
}

pub async fn with_running_jobs(scale: Scale, peers: &Peers, card: &mut Scorecard) {
    card.note("\nMemory, with running jobs of ten pods");
    let jobs = scale.of(1000);
    let target = TestCluster::start(Contender::Slipway).await;
    let ours = memory_with_jobs("Slipway", &target, jobs, card).await;
    card.note(format!("its NATS and Postgres: {:.0} MiB more", target.stores().proportional()));
    let span = Duration::from_secs(scale.of(20) as u64);
    let earlier_writes = writes(&target).await;
    let cpu = target.controllers.cpu();
    tokio::time::sleep(span).await;
    let share = (target.controllers.cpu() - cpu) / span.as_secs_f64();
    card.at_most("percent of a core, with running jobs", share * 100.0, 1.0);
    let writes = writes(&target).await - earlier_writes;
    card.at_most("writes other than Leases, with running jobs", writes, 0.5);
    drop(target);
    if let Some(peer) = &peers.lifted {
        let theirs = memory_with_jobs("lifted", peer, jobs, card).await;
        card.at_most("times the lifted peers' memory", ours / theirs, 0.5);
    }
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
    target.stop_controllers().await;
    target.start_controllers().await;
    let growth = cluttered.max(settled_memory(&target).await) / clean;
    card.note("");
    card.at_most("times the memory, beside unrelated objects and at restart", growth, 1.05);

    // With no webhook to refuse it, a job that has no container fails at once.
    target.remove_webhook().await;
    let finish = async |number| {
        let mut job = target.job(&format!("past{number}"), 1, Variant::Plain);
        job["spec"]["jaxReplicaSpecs"]["Worker"]["template"]["spec"]["containers"] = json!([]);
        target.create(&target.jobs_path(namespace), &job).await;
    };
    each(scale.of(10_000), finish).await;
    target.wait_until_idle().await;
    let fresh = TestCluster::start(Contender::Slipway).await;
    fresh.remove_webhook().await;
    let waits = Latency::to_first_pod(&[&fresh, &target], scale.of(200), GAP).await;
    let (before, after) = (&waits[0], &waits[1]);
    card.note(format!("To a first pod: {before}; beside finished jobs: {after}"));
    card.at_most("times the wait, beside finished jobs, at p50", after.at(50) / before.at(50), 1.1);
}
