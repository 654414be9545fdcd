//! Postgres behind a pooler, read-only, failing over, and ahead of this release.

use anyhow::ensure;
use futures::future::join_all;
use serde_json::json;
use slipway_client::{Phase, UsageQuery};
use slipway_tests::{
    Cluster, JobManifest, Kubelet, LiveJob, Private, Shape, Signal, Store, eventually,
};
use sqlx::PgPool;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{answers, execute, logs, sent, streamed_ids};
use crate::services::rig::{LIFE, Rig};

/// Each job waits for the one before it.
async fn add_queue(cluster: &Cluster) {
    let spec = json!({"namespaces": [cluster.namespace], "quota": {"pods": 1}});
    let queue = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "q"}, "spec": spec});
    cluster.apply(&queue.to_string()).await;
    eventually("the queue to be served", async || {
        ensure!(cluster.server().queues(None).await?.len() == 1);
        Ok(())
    })
    .await;
}

async fn submit(cluster: &Cluster, name: &str) -> LiveJob {
    JobManifest::workers(name, 1, "Never", "true").create(cluster).await
}

async fn start(cluster: &Cluster, job: &LiveJob) {
    job.has_pods(&["worker-0"]).await;
    Kubelet::new(cluster).start(&format!("{}-worker-0", job.name)).await;
    job.reaches(Phase::Running).await;
}

async fn finish(cluster: &Cluster, job: &LiveJob) {
    Kubelet::new(cluster).exit(&format!("{}-worker-0", job.name), 0).await;
    job.reaches(Phase::Succeeded).await;
}

/// History, the ledger and the stream have all of each job, and nothing else.
async fn assert_whole(cluster: &Cluster, database: &PgPool, jobs: &[LiveJob]) {
    const STORY: [&str; 5] = ["created", "queued", "admitted", "running", "succeeded"];
    // Each has a usage event too, or two if it ran over midnight.
    let usage = eventually("a usage event for each pod", async || {
        let sql = "SELECT count(*), (SELECT count(*) FROM events WHERE uid IS NULL)
                   FROM charges WHERE billed_until = ended_at";
        let (billed, events): (i64, i64) = sqlx::query_as(sql).fetch_one(database).await?;
        ensure!(billed == jobs.len() as i64 && events >= billed, "{billed}, {events}");
        Ok(events as usize)
    })
    .await;
    let stored = sent(database, jobs.len() * STORY.len() + usage).await;
    assert_eq!(streamed_ids(cluster).await, stored);
    let mut held = 0.0;
    for job in jobs {
        let events = cluster.server().job_events(&job.uid).await.unwrap();
        assert_eq!(crate::services::rig::names(&events), STORY);
        let returned = job.reaches(Phase::Succeeded).await.claim.unwrap().returned.unwrap();
        held += returned.until.duration_since(returned.grant.since).as_secs_f64();
    }
    let mut query = UsageQuery::default();
    query.from = Some(jiff::Timestamp::now() - jiff::SignedDuration::from_hours(1));
    let rows = cluster.server().usage(&query).await.unwrap();
    let charged: f64 = rows.iter().filter(|row| row.resource == "pods").map(|row| row.hours).sum();
    assert!(charged > 0.0 && charged * 3600.0 < held + 1.0, "{held} s: {rows:?}");
}

#[tokio::test]
async fn everything_works_behind_pgbouncer_in_transaction_mode() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let pooled = format!("--database-url={}", cluster.sandbox.start_pgbouncer().await.unwrap());
    let migrate = ["migrate", &pooled];
    for migration in join_all([(); 4].map(|()| cluster.slipway(&migrate))).await {
        migration.success();
    }
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let locks = sqlx::query_scalar("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'");
    assert_eq!(locks.fetch_one(&database).await.ok(), Some(0_i64));

    let all = cluster.serve("all", &[&pooled]).await;
    let second = cluster.serve("status", &[&pooled]).await;
    add_queue(&cluster).await;
    let mut jobs = Vec::new();
    for name in ["a", "b", "c"] {
        let job = submit(&cluster, name).await;
        start(&cluster, &job).await;
        finish(&cluster, &job).await;
        jobs.push(job);
    }
    assert_whole(&cluster, &database, &jobs).await;

    // Different statements at once, from more clients than there are server connections.
    let server = cluster.server();
    join_all(jobs.iter().map(async |job| {
        for _ in 0..30 {
            let (events, queues) = tokio::join!(server.job_events(&job.uid), server.queues(None));
            assert_eq!(events.unwrap()[0].data.uid, job.uid);
            assert_eq!(queues.unwrap()[0].name, "q");
        }
    }))
    .await;
    for service in [all, second] {
        let log = std::fs::read_to_string(service.log()).unwrap();
        assert!(!log.contains("prepared statement"), "{log}");
    }
    let doctor = cluster.slipway(&["doctor", &pooled]).await;
    assert!(doctor.stdout.contains("has Slipway's tables"), "{doctor:?}");
}

/// One address for whichever server it is told of, as a load balancer or a name in DNS is. The
/// connections that it has stay as they are.
async fn relay(target: watch::Receiver<String>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let address = target.borrow().split(['@', '/']).nth(3).unwrap().to_owned();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(address).await?;
                server.set_nodelay(true).and(client.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    port
}

#[tokio::test]
async fn a_failover_loses_nothing_when_the_old_primary_stays_read_only() {
    fail_over(false).await;
}

#[tokio::test]
async fn a_failover_loses_nothing_when_the_old_primary_goes() {
    fail_over(true).await;
}

async fn fail_over(old_primary_goes: bool) {
    let mut cluster = Private::start(Shape::ApiOnly).await;
    let primary_url = cluster.access.database_url.clone();
    let standby_url = cluster.sandbox.start_standby().await.unwrap();
    let primary = PgPool::connect(&primary_url).await.unwrap();
    let standby = PgPool::connect(&standby_url).await.unwrap();
    let (target, told) = watch::channel(standby_url.clone());
    let address = format!("--database-url={}", cluster.sandbox.database_url_at(relay(told).await));

    // They start on a database that has no tables and takes none.
    let names = ["status", "admission", "notifier", "server"];
    let services = names.map(|name| cluster.sandbox.serve(name, &[&address]).unwrap());
    for service in &services {
        logs(service, "it is read-only").await;
    }
    target.send_replace(primary_url);
    let _training = cluster.serve("training", &[]).await;
    for service in &services {
        service.ready().await.unwrap();
    }
    add_queue(&cluster).await;
    let first = submit(&cluster, "first").await;
    start(&cluster, &first).await;
    sent(&primary, 4).await;

    execute(&primary, "ALTER SYSTEM SET default_transaction_read_only = on").await;
    execute(&primary, "SELECT pg_reload_conf()").await;
    for writer in &services[..3] {
        answers(writer, "/readyz", 503, "it is read-only").await;
    }
    finish(&cluster, &first).await;
    let second = submit(&cluster, "second").await;
    answers(&services[1], "/readyz/queues", 503, "it is read-only").await;
    answers(&services[3], "/readyz", 200, "postgres: ok").await;
    assert_eq!(cluster.server().job_events(&first.uid).await.unwrap().len(), 4);
    second.has_pods(&[]).await;

    let position = sqlx::query_scalar("SELECT pg_current_wal_flush_lsn()::text");
    let position: String = position.fetch_one(&primary).await.unwrap();
    eventually("the standby to catch up", async || {
        let has_it = sqlx::query_scalar("SELECT pg_last_wal_replay_lsn() >= $1::pg_lsn");
        ensure!(has_it.bind(&position).fetch_one(&standby).await.is_ok_and(|it: bool| it));
        Ok(())
    })
    .await;
    if old_primary_goes {
        cluster.sandbox.stop_store(Store::Postgres).await;
    }
    execute(&standby, "SELECT pg_promote()").await;
    target.send_replace(standby_url);

    start(&cluster, &second).await;
    finish(&cluster, &second).await;
    assert_whole(&cluster, &standby, &[first, second]).await;
    for service in &services {
        service.ready().await.unwrap();
    }
}

#[tokio::test]
async fn a_schema_with_a_later_breaking_migration_is_named_and_never_written() {
    const NEWER: &str = "has version 9999 of Slipway's schema";
    let rig = Rig::start().await;
    rig.store(&rig.job("a", &LIFE)).await;
    let database = PgPool::connect(&rig.cluster.access.database_url).await.unwrap();
    sent(&database, 3).await;
    execute(
        &database,
        "INSERT INTO _sqlx_migrations VALUES (9999, 'breaking x', now(), true, '', 0)",
    )
    .await;

    rig.publish(&rig.job("b", &LIFE)).await;
    logs(&rig.status, "cannot write history").await;
    logs(&rig.status, NEWER).await;
    answers(&rig.status, "/readyz", 503, NEWER).await;
    let late = rig.cluster.sandbox.serve("admission", &[]).unwrap();
    logs(&late, NEWER).await;
    for command in ["migrate", "doctor"] {
        let told = rig.cluster.slipway(&[command]).await;
        assert!(told.code == Some(1) && format!("{told:?}").contains("version 9999"), "{told:?}");
    }
    assert_eq!(rig.job_names("").await, ["a"]);

    execute(&database, "DELETE FROM _sqlx_migrations WHERE version = 9999").await;
    rig.published(6).await;
    late.ready().await.unwrap();
    assert!(late.stop(Signal::TERM).await.success());
}
