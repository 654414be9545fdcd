//! NATS, Postgres and the status service go away, and nothing is lost.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::ensure;
use slipway_messages::event::STREAM;
use slipway_runtime::bus::INTERNAL_STREAM;
use slipway_tests::{Signal, Store, eventually, run};

use super::rig::{LIFE, Rig, empty_inventory, names, probe, then};

#[tokio::test]
async fn a_wiped_jetstream_gets_the_same_events_again() {
    let mut rig = Rig::start().await;
    let job = rig.job("a", &LIFE[..2]);
    rig.store(&job).await;
    let before = rig.published(2).await;
    let mut restored = rig.bus.restored();

    rig.cluster.sandbox.wipe_jetstream().await.unwrap();
    eventually("the cue to announce again", async || Ok(restored.changed().await?)).await;
    assert_eq!(rig.published(2).await, before);
    rig.publish(&then(&job, &LIFE[2..])).await;
    assert_eq!(names(&rig.published(3).await), ["created", "running", "succeeded"]);
}

#[tokio::test]
async fn a_stream_that_loses_its_tail_gets_just_that_again() {
    let mut rig = Rig::start().await;
    let data = rig.cluster.access.dir.join("private/nats");
    let copy = rig.cluster.access.dir.join("private/nats-copy");
    let job = rig.job("a", &LIFE[..1]);
    rig.store(&job).await;
    rig.published(1).await;
    restart_nats(&mut rig, &data, &copy).await;
    rig.publish(&then(&job, &LIFE[1..])).await;
    let before = rig.published(3).await;

    restart_nats(&mut rig, &copy, &data).await;
    assert_eq!(rig.published(3).await, before);
}

/// Replaces one directory with a copy of another while NATS is stopped.
async fn restart_nats(rig: &mut Rig, from: &Path, to: &Path) {
    rig.cluster.sandbox.stop_store(Store::Nats).await;
    let _ = std::fs::remove_dir_all(to);
    let mut copy = Command::new("cp");
    copy.arg("-a").args([from, to]);
    run(copy, "").await.success();
    rig.cluster.sandbox.start_store(Store::Nats).await.unwrap();
}

#[tokio::test]
async fn deleted_streams_and_consumers_come_back() {
    let rig = Rig::start().await;
    let jetstream = rig.jetstream().await;
    rig.store(&rig.job("a", &LIFE)).await;
    rig.published(3).await;

    jetstream.delete_consumer_from_stream("status", INTERNAL_STREAM).await.unwrap();
    rig.store(&rig.job("b", &LIFE)).await;
    let before = rig.published(6).await;
    for stream in [STREAM, INTERNAL_STREAM] {
        jetstream.delete_stream(stream).await.unwrap();
    }
    rig.store(&rig.job("c", &LIFE)).await;
    assert_eq!(rig.published(9).await[..6], before);
}

#[tokio::test]
async fn reports_wait_for_postgres_and_the_error_names_it() {
    let mut rig = Rig::start().await;
    let job = rig.job("a", &LIFE[..1]);
    rig.store(&job).await;

    rig.cluster.sandbox.stop_store(Store::Postgres).await;
    rig.publish(&then(&job, &LIFE[1..])).await;
    let access = rig.cluster.access.clone();
    let (status, problem) = rig.ask(&access.token, "jobs").await;
    assert_eq!(status, 503);
    assert!(problem["detail"].as_str().unwrap().starts_with("Postgres at"), "{problem}");
    assert_eq!(probe(&rig.status, "/readyz").await.unwrap().0, 503);
    assert_eq!(probe(&rig.status, "/healthz").await.unwrap().0, 200);

    rig.cluster.sandbox.start_store(Store::Postgres).await.unwrap();
    assert_eq!(rig.published(3).await, rig.history(&job).await);
    let password = access.database_url.split([':', '@']).nth(2).unwrap();
    let logs = [&rig.status, &rig.server].map(|service| std::fs::read_to_string(service.log()));
    let said = logs.map(Result::unwrap).concat() + &problem.to_string();
    assert!(said.contains("postgres://127.0.0.1") && !said.contains(password), "{said}");
}

#[tokio::test]
async fn history_is_served_without_nats_and_the_live_stream_names_it() {
    let mut rig = Rig::start().await;
    rig.store(&rig.job("a", &LIFE)).await;
    rig.cluster.sandbox.stop_store(Store::Nats).await;
    eventually("the server to notice", async || {
        let (_, metrics) = probe(&rig.server, "/metrics").await?;
        ensure!(metrics.contains("slipway_bus_up 0\n"));
        Ok(())
    })
    .await;
    let (status, problem) = rig.ask(&rig.cluster.access.token, "events").await;
    assert_eq!(status, 503);
    assert!(problem["detail"].as_str().unwrap().starts_with("NATS at"), "{problem}");
    assert_eq!(rig.job_names("").await, ["a"]);
}

#[tokio::test]
async fn an_inventory_does_not_overtake_the_outcome_that_a_killed_process_held() {
    let rig = Rig::start().await;
    let job = rig.job("a", &LIFE[..2]);
    rig.store(&job).await;
    rig.published(2).await;
    // NATS still hands a paused process the next message.
    rig.status.signal(Signal::STOP);
    rig.publish(&then(&job, &LIFE[2..])).await;
    rig.status.stop(Signal::KILL).await;
    rig.publish(&empty_inventory(100)).await;

    let _successor = rig.cluster.serve("status", &[]).await;
    assert_eq!(rig.published(3).await[2].name(), "succeeded");
    assert_eq!(rig.published(4).await[3].name(), "deleted");
}

#[tokio::test]
async fn two_replicas_and_a_kill_leave_no_gap_and_no_repeat() {
    const JOBS: usize = 200;
    let rig = Rig::start().await;
    let _second = rig.cluster.serve("status", &[]).await;
    let mut jobs = Vec::from_iter((0..JOBS).map(|n| rig.job(&format!("job-{n}"), &[])));
    for step in LIFE {
        for (n, job) in jobs.iter_mut().enumerate() {
            *job = then(job, &[step]);
            rig.publish(job).await;
            if (step, n) == (LIFE[1], JOBS / 2) {
                rig.status.stop(Signal::KILL).await;
            }
        }
    }
    let mut sequences = HashMap::<_, Vec<_>>::new();
    for event in rig.published(3 * JOBS as u64).await {
        sequences.entry(event.data.uid).or_default().push(event.data.sequence);
    }
    assert_eq!(Vec::from_iter(sequences.into_values()), vec![[1, 2, 3]; JOBS]);
}
