//! How long one small job waits.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use futures::StreamExt;
use slipway_tests::bench::percentile;

use crate::cluster::{TestCluster, Variant, created, each, next};
use crate::throughput::set_phase;

/// Between two samples, so that each finds the cluster idle.
pub const GAP: Duration = Duration::from_millis(60);

pub struct Latency(Vec<Duration>);

impl Latency {
    /// In seconds.
    pub fn at(&self, percent: usize) -> f64 {
        percentile(&self.0, percent).as_secs_f64()
    }

    /// The clusters alternate, job by job, with `gap` after each.
    pub async fn to_first_pod(targets: &[&TestCluster], jobs: usize, gap: Duration) -> Vec<Self> {
        let mut watches = Vec::new();
        let mut all = Vec::from_iter(targets.iter().map(|_| Self(Vec::new())));
        for target in targets {
            let namespace = target.namespace().await;
            watches.push((target, target.watch(&namespace, "pods").await, namespace));
        }
        for name in (0..jobs).map(|number| format!("job{number}")) {
            for ((target, pods, namespace), Self(waits)) in watches.iter_mut().zip(&mut all) {
                let sent = target.submit(namespace, &name, 2, Variant::Plain).await;
                waits.push(created(pods, 1).await - sent);
                created(pods, 1).await;
                tokio::time::sleep(gap).await;
            }
        }
        all
    }

    /// From a bare watch seeing a job's success until a subscriber has the event.
    pub async fn of_events(target: &TestCluster, jobs: usize) -> Self {
        let url = &target.access.as_ref().expect("it is a sandbox").nats_url;
        let nats = async_nats::connect(url).await.expect("NATS is up");
        let namespace = target.namespace().await;
        let subject = format!("slipway.events.v1.{namespace}.*.*.succeeded");
        let mut events = nats.subscribe(subject).await.expect("a subscription");
        let mut changes = target.api.watch(&target.jobs_path(&namespace)).await;
        let mut pods = target.watch(&namespace, "pods").await;
        let mut lags = Vec::new();
        for number in 0..jobs {
            target.submit(&namespace, &format!("job{number}"), 1, Variant::Plain).await;
            let mut pod = next(&mut pods).await;
            while !pod.is_new {
                pod = next(&mut pods).await;
            }
            tokio::time::sleep(GAP).await;
            let receive = async {
                slipway_tests::soon("the event", events.next()).await.map(|_| Instant::now())
            };
            let received_at = tokio::join!(receive, set_phase(target, &pod.object, "Succeeded")).0;
            let watched_at = loop {
                let job = next(&mut changes).await;
                if job.object["status"]["completionTime"].is_string() {
                    break job.at;
                }
            };
            lags.push(
                received_at.expect("the subscription holds").saturating_duration_since(watched_at),
            );
        }
        Self(lags)
    }

    /// To the first pod of each small job, when all are submitted just after a large one.
    pub async fn beside_a_large_job(target: &TestCluster, replicas: usize, jobs: usize) -> Self {
        let crowded = target.namespace().await;
        let namespace = target.namespace().await;
        let mut pods = target.watch(&namespace, "pods").await;
        target.submit(&crowded, "large", replicas, Variant::Plain).await;
        let submit = async |number| {
            let name = format!("job{number}");
            let sent = target.submit(&namespace, &name, 2, Variant::Plain).await;
            (name, sent)
        };
        let mut waiting: HashMap<_, _> = each(jobs, submit).await.into_iter().collect();
        let mut waits = Vec::new();
        while !waiting.is_empty() {
            let pod = next(&mut pods).await;
            let owner = pod.object["metadata"]["ownerReferences"][0]["name"].as_str();
            waits.extend(owner.and_then(|job| waiting.remove(job)).map(|sent| pod.at - sent));
        }
        Self(waits)
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.1} ms at p50, {:.1} ms at p99", self.at(50) * 1e3, self.at(99) * 1e3)
    }
}
