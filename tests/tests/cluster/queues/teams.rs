//! The two teams of `examples/`, with real pods and failing services.

use async_nats::jetstream::consumer::pull::OrderedConfig;
use futures::StreamExt;
use serde_json::{Value, json};
use slipway_client::{Outcome, Phase, Queue, QueueState};
use slipway_messages::event::STREAM;
use slipway_resources::kinds::JobKind;
use slipway_tests::{Cluster, LiveJob, Private, Shape, Signal, Store, eventually, example};

use super::{has_events, queue_shows, workers};

/// Waits for the first `count` public events on `subjects`.
pub async fn published(cluster: &Cluster, subjects: &str, count: usize) -> Vec<Value> {
    let jetstream =
        async_nats::jetstream::new(async_nats::connect(&cluster.access.nats_url).await.unwrap());
    eventually(subjects, async || {
        let config = OrderedConfig { filter_subject: subjects.into(), ..Default::default() };
        let consumer = jetstream.get_stream(STREAM).await?.create_consumer(config).await?;
        let messages = consumer.messages().await?.take(count).collect::<Vec<_>>().await;
        messages.into_iter().map(|message| Ok(serde_json::from_slice(&message?.payload)?)).collect()
    })
    .await
}

async fn job_in(cluster: &Cluster, namespace: &str, name: &str) -> LiveJob {
    LiveJob::find(cluster, JobKind::find("kubeflow.org/v1", "JAXJob").unwrap(), namespace, name)
        .await
}

async fn submit(cluster: &Cluster, namespace: &str, name: &str, class: Option<&str>) -> LiveJob {
    let mut job = workers(name, 1, json!({"cpu": "500m"}));
    job.json["metadata"]["namespace"] = json!(namespace);
    if let Some(class) = class {
        job = job.policy("schedulingPolicy", json!({"priorityClass": class}));
    }
    cluster.apply(&job.json.to_string()).await;
    job_in(cluster, namespace, name).await
}

#[tokio::test]
async fn two_teams_borrow_reclaim_preempt_and_spend_a_budget_through_outages() {
    const SECOND: jiff::SignedDuration = jiff::SignedDuration::from_secs(1);
    const QUICK_LEASE: &[&str] = &["--lease-seconds=5"];
    let mut cluster = Private::start(Shape::Node).await;
    let _others = futures::future::join_all(
        ["status", "server", "training"].map(|it| cluster.serve(it, &[])),
    )
    .await;
    let admission = cluster.serve("admission", QUICK_LEASE).await;
    cluster.apply(&example("queues.yaml")).await;
    // Paused until all three jobs are queued, so that their order is certain.
    let pause = async |paused: bool| {
        let patch = json!({"spec": {"paused": paused}}).to_string();
        cluster
            .kubectl(&["patch", "queue", "research", "--type=merge", "-p", &patch])
            .await
            .success();
    };
    pause(true).await;
    queue_shows(&cluster, "research", "a pause", |it| it.status.state == QueueState::Paused).await;
    cluster.apply(&example("queued-jobs.yaml")).await;
    queue_shows(&cluster, "research", "three waiters", |it| it.waiters.len() == 3).await;
    pause(false).await;
    let [first, second, third] =
        ["first", "second", "third"].map(|it| job_in(&cluster, "team-a", it));
    let (first, second, third) = tokio::join!(first, second, third);

    tokio::join!(first.has_active(2), second.has_active(2));
    let borrows =
        |queue: &Queue| queue.status.resources[0].borrowed == "500m" && queue.waiters.len() == 1;
    let waiter = queue_shows(&cluster, "research", "borrowing", borrows).await.waiters.remove(0);
    assert!(waiter.name == "third" && waiter.estimated_start.is_some(), "{waiter:?}");

    admission.stop(Signal::KILL).await;
    let owner = submit(&cluster, "team-b", "owner", None).await;
    owner.reaches(Phase::Queued).await;
    let admission = cluster.serve("admission", QUICK_LEASE).await;
    owner.reaches(Phase::Running).await;
    let is_queued = second.status().await.unwrap().slipway.unwrap().phase == Phase::Queued;
    let (borrower, other) = if is_queued { (second, first) } else { (first, second) };
    borrower.has_pods(&[]).await;
    let record = borrower.says("WaitingForQuota").await;
    assert!(record.contains("queue research"), "{record}");
    let is_back_in_front =
        |queue: &Queue| queue.waiters.len() == 2 && queue.waiters[0].uid == borrower.uid;
    queue_shows(&cluster, "research", "the victim in its old place", is_back_in_front).await;

    cluster.sandbox.stop_store(Store::Postgres).await;
    let urgent = submit(&cluster, "team-a", "urgent", Some("urgent")).await;
    urgent.reaches(Phase::Queued).await;
    other.has_active(2).await;
    cluster.sandbox.start_store(Store::Postgres).await.unwrap();
    other.reaches(Phase::Queued).await;
    admission.stop(Signal::KILL).await;
    let _admission = cluster.serve("admission", QUICK_LEASE).await;
    urgent.reaches(Phase::Running).await;

    let spent =
        queue_shows(&cluster, "product", "spending", |it| it.status.budgets[0].spent_hours > 0.0)
            .await;
    let hours = spent.status.budgets[0].spent_hours + 0.001;
    let cut =
        json!([{"op": "replace", "path": "/spec/budgets/0/hours", "value": hours}]).to_string();
    cluster.kubectl(&["patch", "queue", "product", "--type=json", "-p", &cut]).await.success();
    owner.has_pods(&[]).await;
    owner.says("BudgetSpent").await;
    has_events(&cluster, &owner, "created queued admitted running preempted").await;
    let alerts = published(&cluster, "slipway.queues.v1.product.*", 2).await;
    assert_eq!([&alerts[0]["data"]["percent"], &alerts[1]["data"]["percent"]], [80, 100]);

    let resumed = job_in(&cluster, "team-a", "first").await;
    let record = resumed.reaches(Phase::Running).await;
    assert_eq!(record.retries, 0);
    assert_eq!(Vec::from_iter(record.attempts.iter().map(|it| it.outcome)), [Outcome::Stopped; 2]);
    has_events(&cluster, &third, "created queued").await;

    let held = owner.status().await.unwrap().slipway.unwrap().claim.unwrap().returned.unwrap();
    let billed = published(&cluster, "slipway.usage.v1.team-b", 1).await.remove(0)["data"].take();
    let [start, end] =
        ["start", "end"].map(|it| serde_json::from_value(billed[it].clone()).unwrap());
    let granted = held.grant.since - SECOND..held.until + SECOND;
    assert!(granted.contains(&start) && granted.contains(&end), "{billed} of {granted:?}");
    assert_eq!([&billed["pod"], &billed["node"]], ["owner-worker-0", "node"]);
    assert_eq!(
        (&billed["resources"]["cpu"], &billed["queue"]),
        (&json!("500m"), &json!("product"))
    );
}
