//! Events, claims and messages that cannot be used as they are, and that hold up nothing else.

use anyhow::ensure;
use async_nats::HeaderMap;
use futures::{Stream, StreamExt};
use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_messages::Message;
use slipway_messages::bounds::TRUNCATED;
use slipway_messages::event::STREAM;
use slipway_messages::internal::{Decision, Report, Stored, Verdict};
use slipway_resources::claim::{Claim, Request};
use slipway_runtime::bus::{FORMAT_HEADER, INTERNAL_STREAM, PARKED_STREAM};
use slipway_tests::{Signal, eventually, soon};
use sqlx::PgPool;

use super::{answers, execute, sent, streamed};
use crate::services::rig::{LIFE, Rig};

#[tokio::test]
async fn no_row_of_the_outbox_blocks_the_next() {
    let rig = Rig::start().await;
    let database = PgPool::connect(&rig.cluster.access.database_url).await.unwrap();
    let add = async |id: &str, subject: &str, payload: String| {
        let sql =
            "INSERT INTO events (cluster, id, subject, payload) VALUES ('default', $1, $2, $3)";
        let add = sqlx::query(sql).bind(id).bind(format!("slipway.usage.v1.{subject}"));
        add.bind(payload).execute(&database).await.unwrap();
    };
    let labelled = |id: &str, count: u32| {
        let labels = Value::from_iter((0..count).map(|n| (format!("{n:0>60}"), "v".repeat(60))));
        json!({"id": id, "data": {"labels": labels}}).to_string()
    };
    add("huge", "a", labelled("huge", 40_000)).await;
    add("garbled", "a", "{".into()).await;
    add("lost", &"a".repeat(5000), labelled("lost", 1)).await;
    add("large", "a", labelled("large", 1000)).await;
    rig.store(&rig.job("after", &LIFE)).await;
    sent(&database, 7).await;
    for metric in ["slipway_outbox_cut_total 1\n", "slipway_outbox_set_aside_total 2\n"] {
        answers(&rig.status, "/metrics", 200, metric).await;
    }

    // With a limit that no event could meet, events wait and the service says so.
    let jetstream = rig.jetstream().await;
    let mut config = jetstream.get_stream(STREAM).await.unwrap().cached_info().config.clone();
    let mut limit_to = async |bytes| {
        config.max_message_size = bytes;
        jetstream.update_stream(&config).await.unwrap();
    };
    limit_to(10).await;
    add("over", "a", labelled("over", 1000)).await;
    answers(&rig.status, "/readyz", 503, "outbox: events wait").await;
    limit_to(64 << 10).await;
    sent(&database, 8).await;
    rig.status.ready().await.unwrap();

    let outline = |event: Value| {
        let data = &event["data"];
        let labels = data["labels"].as_object().unwrap().len();
        json!([labels.min(100), data["labels"][TRUNCATED], data["sequence"]])
    };
    let (cut, whole) = (json!([100, "labels", null]), json!([100, null, null]));
    assert_eq!(
        Value::from_iter(streamed(&rig.cluster).await.into_iter().map(outline)),
        json!([cut, whole, [0, null, 1], [0, null, 2], [0, null, 3], cut])
    );
}

fn asking(rig: &Rig, name: &str, each: Value) -> Report {
    let pods = serde_json::from_value(json!({"worker": {"count": 1, "each": each}})).unwrap();
    let mut claim = Claim::default();
    claim.ask(Request { queue: "q".into(), pods, ..Request::default() }, 1);
    // Newer than admission's list of the jobs, which lacks it.
    Report { version: 1 << 40, claim: Some(claim), ..rig.job(name, &LIFE[..1]) }
}

/// The first verdict on a job's request that is no plain wait for quota.
async fn verdict(decisions: &mut (impl Stream<Item = Decision> + Unpin), job: &Report) -> Verdict {
    let is_final =
        |it: &Verdict| !matches!(it, Verdict::Wait(why) if why.reason.starts_with("Waiting"));
    let mut own =
        decisions.filter(|it| std::future::ready(it.object == job.object && is_final(&it.verdict)));
    soon("a decision", own.next()).await.unwrap().verdict
}

#[tokio::test]
async fn no_claim_and_no_row_of_the_ledger_stops_the_queues() {
    // An open grant whose end no index could hold, with 1.1 MB of labels, of a job that is gone.
    const OLD_GRANT: &str = "INSERT INTO grants
         SELECT 'default', 'old', 1, 'default', '', 'old', 'kubeflow.org/v1', 'JAXJob', labels, 'q',
                NULL, jsonb_build_object(name, '1', 'cpu', '1'),
                jsonb_build_object(name, '1000000000', 'cpu', '1000000000'),
                date_trunc('second', now()), NULL, NULL, false, date_trunc('second', now())
         FROM (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 125) AS n) AS a(name),
              (SELECT jsonb_object_agg(md5(n::text), repeat('v', 63))
               FROM generate_series(1, 11000) AS n) AS b(labels)";
    let rig = Rig::start().await;
    let database = PgPool::connect(&rig.cluster.access.database_url).await.unwrap();
    execute(&database, OLD_GRANT).await;
    execute(&database, "ALTER TABLE grants ADD CHECK (name <> 'refused')").await;
    let spec = json!({"namespaces": [rig.cluster.namespace], "quota": {"cpu": 1}});
    let queue = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "q"}, "spec": spec});
    rig.cluster.apply(&queue.to_string()).await;
    let admission = rig.cluster.serve("admission", &[]).await;

    let mut decisions = rig.bus.subscribe::<Decision>().await.unwrap();
    let bad = [
        (asking(&rig, "long", json!({"cpu": 1, "x".repeat(4000): 1})), "has 4000 bytes"),
        (asking(&rig, "refused", json!({"cpu": 1})), "Postgres refuses"),
    ];
    for (job, why) in &bad {
        rig.publish(job).await;
        let Verdict::Wait(cause) = verdict(&mut decisions, job).await else { panic!("{why}") };
        assert!(cause.reason == "InvalidRequest" && cause.message.contains(why), "{cause:?}");
    }
    let good = asking(&rig, "good", json!({"cpu": 1}));
    rig.publish(&good).await;
    assert!(matches!(verdict(&mut decisions, &good).await, Verdict::Grant { .. }));
    answers(&admission, "/metrics", 200, "slipway_admission_invalid_claims 2\n").await;
    answers(&admission, "/metrics", 200, "slipway_admission_ledger_refusals_total 1\n").await;
    for (job, _) in bad {
        rig.publish(&Report { deleted_at: Some(Timestamp::now()), ..job }).await;
    }
    answers(&admission, "/metrics", 200, "slipway_admission_invalid_claims 0\n").await;
    admission.ready().await.unwrap();

    let usage = eventually("the old grant's usage event", async || {
        let mut events = streamed(&rig.cluster).await.into_iter();
        let usage = events.find(|event| event["type"] == "dev.slipway.usage");
        usage.ok_or_else(|| anyhow::anyhow!("there is none yet"))
    })
    .await;
    assert_eq!(usage["data"]["resources"], json!({"cpu": "1"}));
    assert_eq!(usage["data"]["labels"][TRUNCATED], "labels");
    let largest = sqlx::query_scalar("SELECT max(length(payload)) FROM events");
    assert!(largest.fetch_one(&database).await.is_ok_and(|bytes: i32| bytes < 20_000));
}

#[tokio::test]
async fn a_message_of_an_unknown_format_is_parked_and_one_without_any_is_read() {
    let rig = Rig::start().await;
    let jetstream = rig.jetstream().await;
    let send = async |subject: String, format: Option<&str>, body: Value| {
        let mut headers = HeaderMap::new();
        format.inspect(|format| headers.insert(FORMAT_HEADER, *format));
        let client = jetstream.client();
        client.publish_with_headers(subject, headers, body.to_string().into()).await.unwrap();
        client.flush().await.unwrap();
    };
    let mut confirmations = rig.bus.subscribe::<Stored>().await.unwrap();
    let [newer, plain] = ["newer", "plain"].map(|name| rig.job(name, &LIFE));
    send(newer.subject(), Some("2"), json!(newer)).await;
    send(newer.subject(), None, json!({"version": "hunter2"})).await;
    send(plain.subject(), None, json!(plain)).await;
    let stored = soon("history's answer", confirmations.next()).await.unwrap();
    assert_eq!((&stored.uid, rig.job_names("").await), (&plain.object.uid, vec!["plain".into()]));
    answers(&rig.status, "/metrics", 200, "slipway_bus_unreadable_total 2\n").await;
    assert!(!std::fs::read_to_string(rig.status.log()).unwrap().contains("hunter2"));

    for (format, uid) in [("2", "unread"), ("1", "read")] {
        send(stored.subject(), Some(format), json!(Stored { uid: uid.into(), ..stored.clone() }))
            .await;
    }
    assert_eq!(soon("a message", confirmations.next()).await.unwrap().uid, "read");
    let header = async |stream: &str, sequence, name: &str| {
        let message = eventually("a stored message", async || {
            Ok(jetstream.get_stream(stream).await?.get_raw_message(sequence).await?)
        });
        message.await.headers.get(name).unwrap().to_string()
    };
    for sequence in [1, 3] {
        assert!(header(PARKED_STREAM, sequence, "Slipway-Cause").await.contains("version 2"));
    }
    rig.store(&rig.job("ours", &LIFE)).await;
    assert_eq!(header(INTERNAL_STREAM, 4, FORMAT_HEADER).await, "1");
    assert_eq!(header(STREAM, 1, FORMAT_HEADER).await, "1");
}

#[tokio::test]
async fn a_reader_that_stalls_is_sent_few_bytes_and_later_gets_the_rest() {
    const JOBS: u64 = 60;
    let rig = Rig::start().await;
    rig.store(&rig.job("first", &LIFE[..1])).await;
    rig.status.signal(Signal::STOP);
    for n in 0..JOBS {
        let mut report = json!(rig.job(&format!("job-{n}"), &LIFE[..1]));
        report["padding"] = "x".repeat(400 << 10).into();
        let jetstream = rig.jetstream().await;
        let sent = jetstream.publish("slipway.internal.report.a", report.to_string().into());
        sent.await.unwrap().await.unwrap();
    }
    let internal = rig.jetstream().await.get_stream(INTERNAL_STREAM).await.unwrap();
    eventually("the open request to be served", async || {
        let consumer = internal.consumer_info("status").await?;
        ensure!(consumer.num_waiting == 0 && consumer.num_pending >= JOBS - 10, "{consumer:?}");
        Ok(())
    })
    .await;
    rig.status.signal(Signal::CONT);
    rig.published(1 + JOBS).await;
}
