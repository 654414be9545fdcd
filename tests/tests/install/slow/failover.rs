//! Killing each leader while work goes on.

use std::cell::Cell;
use std::time::Instant;

use anyhow::Context;
use slipway_client::Phase;
use slipway_tests::{JobManifest, Private, Service, Shape, Signal, eventually};

use crate::history::{QUEUED_LIFE, add_queue, ask, assert_published, assert_recorded};
use crate::inbox::Inbox;
use crate::tools::{fetch, items};

const LEADERS: &[(&str, &str)] = &[
    ("training", "slipway-jaxjobs.kubeflow.org"),
    ("admission", "slipway-admission"),
    ("notifier", "slipway-notifier"),
];

async fn leader(replicas: &[Service], lease: &str) -> usize {
    let leads = format!("slipway_leader{{lease=\"{lease}\"}} 1");
    eventually(&format!("a leader of {lease}"), async || {
        let mut found = None;
        for (position, replica) in replicas.iter().enumerate() {
            let metrics = fetch(&format!("{}/metrics", replica.url)).await?;
            found = found.or(metrics.contains(&leads).then_some(position));
        }
        found.context("none leads")
    })
    .await
}

async fn depose(
    cluster: &Private,
    name: &str,
    lease: &str,
    replicas: &mut Vec<Service>,
    signal: Signal,
) {
    let old = replicas.remove(leader(replicas, lease).await);
    let since = Instant::now();
    old.signal(signal);
    leader(replicas, lease).await;
    eprintln!("takeover of {name} after {signal:?}: {:.1?}", since.elapsed());
    replicas.push(cluster.serve(name, &[]).await);
}

#[tokio::test]
async fn killing_each_leader_under_load_loses_nothing() {
    let cluster = Private::start(Shape::Node).await;
    let two = async |name| vec![cluster.serve(name, &[]).await, cluster.serve(name, &[]).await];
    cluster.serve("server", &[]).await;
    let statuses = two("status").await;
    let mut replicas = Vec::new();
    for (name, _) in LEADERS {
        replicas.push(two(name).await);
    }

    add_queue(&cluster, 6).await;
    let inbox = Inbox::open(&cluster).await;

    let done = Cell::new(false);
    let kill = async {
        for ((name, lease), replicas) in LEADERS.iter().zip(&mut replicas) {
            for signal in [Signal::TERM, Signal::KILL] {
                depose(&cluster, name, lease, replicas, signal).await;
            }
            statuses[0].signal(Signal::KILL);
        }
        done.set(true);
    };
    // Each line starts a job as soon as its last one has ended.
    let line = async |line: u32| {
        let mut jobs = Vec::new();
        while !done.get() {
            let name = format!("job-{line}-{}", jobs.len());
            let job = JobManifest::workers(&name, 2, "Never", "sleep 2").create(&cluster).await;
            job.reaches(Phase::Succeeded).await;
            jobs.push(job);
        }
        jobs
    };
    let ((), jobs) = tokio::join!(kill, futures::future::join_all((0..4).map(line)));

    let nats = async_nats::connect(&cluster.access.nats_url).await.unwrap();
    eprintln!("{} jobs ran meanwhile", jobs.iter().flatten().count());
    for job in jobs.iter().flatten() {
        assert_recorded(&cluster, &job.uid, &QUEUED_LIFE).await;
        assert_published(&nats, &job.uid, &QUEUED_LIFE).await;
        inbox.hears_of(&job.uid).await;
        let attempts = ask(&cluster, &format!("jobs/{}/attempts", job.uid)).await.unwrap();
        assert_eq!(items(&attempts["items"]).len(), 2, "{attempts}");
    }
}
