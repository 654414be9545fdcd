//! Rows that an earlier release wrote, rows that cannot be read, and what Postgres would refuse.

use futures::StreamExt;
use jiff::Timestamp;
use serde_json::json;
use slipway_messages::bounds::TRUNCATED;
use slipway_messages::internal::{LogTail, Manifest, Report, Stored};
use slipway_messages::rest::{Job, Log, Page};
use slipway_resources::lifecycle::EventName::{Created, Failed};
use slipway_resources::lifecycle::{Attempt, Phase};
use slipway_tests::{Signal, soon};
use sqlx::PgPool;

use crate::history::notifications::Endpoints;
use crate::history::{account, call, notify, readings};
use crate::services::rig::{LIFE, Rig, names};

fn attempt(role: &str, message: &str) -> Attempt {
    let attempt = json!({
        "role": role, "index": 0, "number": 1, "pod": "a-0", "outcome": "Failed", "exitCode": 3,
        "reason": "Error", "message": message, "finishedAt": "2030-01-01T00:00:00Z",
    });
    serde_json::from_value(attempt).unwrap()
}

#[tokio::test]
async fn output_that_an_earlier_release_stored_is_kept_and_served_only_with_the_right_to_logs() {
    let (rig, (endpoints, port)) = tokio::join!(Rig::start(), Endpoints::start());
    let (cluster, url) = (&rig.cluster, &rig.server.url);
    for format in ["CloudEvents", "Slack"] {
        let (name, spec) = (format.to_lowercase(), json!({"format": format}));
        notify(cluster, &name, &name, &format!("http://127.0.0.1:{port}/{name}"), spec).await;
    }
    let mut job = rig.job("a", &[Created, Failed]);
    job.message = "Pod a-0 exited with code 3 (Error): hush".into();
    job.transitions[1].message.clone_from(&job.message);
    // The report with the last lines comes after one without them.
    for message in ["", "hush", ""] {
        rig.store(&Report { attempts: vec![attempt("Worker", message)], ..job.clone() }).await;
    }
    assert_eq!(rig.published(2).await[1].data.message, "Pod a-0 exited with code 3 (Error).");
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let as_it_was = "UPDATE events SET payload = replace(payload, '(Error).', '(Error): hush')";
    sqlx::query(as_it_was).execute(&database).await.unwrap();

    let verbs = "get,list,watch";
    let reader = account(cluster, "reader", verbs, "pytorchjobs.kubeflow.org").await;
    let owner = account(cluster, "owner", verbs, "pytorchjobs.kubeflow.org,pods/log").await;
    let uid = &job.object.uid;
    for path in readings(&cluster.namespace, uid) {
        for (token, quotes) in [(&owner, true), (&cluster.access.token, true), (&reader, false)] {
            let (_, body) = call(url, token, "GET", &path).await;
            assert!(body.contains("Error") && body.contains("hush") == quotes, "{path}: {body}");
        }
    }
    let cause = rig.get::<Job>(&format!("jobs/{uid}")).await.cause.unwrap();
    assert_eq!(cause.attempt.unwrap().message, "hush");
    let _notifier = cluster.serve("notifier", &["--allow-hosts=127.0.0.1"]).await;
    for path in ["cloudevents", "slack"] {
        let [.., body] = endpoints.requests(path, 1).await.remove(0);
        assert!(body.contains("code 3") && !body.contains("hush"), "{body}");
    }

    // Nothing that comes late brings an erased job back, and cursors around it go on working.
    rig.store(&Report { deleted_at: Some(Timestamp::now()), ..job.clone() }).await;
    rig.store(&rig.job("later", &LIFE[..1])).await;
    assert_eq!(
        call(url, &cluster.access.token, "DELETE", &format!("jobs/{uid}/record")).await.0,
        204
    );
    rig.publish(&LogTail::new("default", uid, true, Log::default().ending_with("hush"))).await;
    rig.publish(&Manifest::new("default", uid, 1, "{}")).await;
    assert!(
        rig.store(&Report { attempts: vec![attempt("Worker", "hush")], ..job.clone() })
            .await
            .deleted
    );
    let left = "SELECT count(*) FROM (SELECT uid FROM jobs UNION ALL SELECT uid FROM events
                UNION ALL SELECT uid FROM attempts UNION ALL SELECT uid FROM logs
                UNION ALL SELECT uid FROM manifests) AS kept WHERE uid = $1";
    let left: i64 = sqlx::query_scalar(left).bind(uid).fetch_one(&database).await.unwrap();
    assert_eq!(left, 0);
    rig.published(4).await;
    let (_, rest) = call(url, &cluster.access.token, "GET", "events?cursor=1&follow=false").await;
    assert!(rest.contains("id: 4\ndata: ") && !rest.contains(uid), "{rest}");
}

#[tokio::test]
async fn what_postgres_would_refuse_is_stored_with_a_mark_beside_the_rest_of_its_batch() {
    let rig = Rig::start().await;
    // It does not compress, so no index takes it.
    let long = String::from_iter((0..400).map(|_| uuid::Uuid::new_v4().to_string()));
    let changes: [&dyn Fn(&mut Report); 7] = [
        &|job| job.created_at = Timestamp::MIN,
        &|job| (job.started_at, job.finished_at) = (Some(Timestamp::MIN), Some(Timestamp::MAX)),
        &|job| job.transitions[1].time = Timestamp::MAX,
        &|job| job.queue = Some(long.clone()),
        &|job| job.labels = [(long.clone(), "\0".into()), ("a\0".into(), long.clone())].into(),
        &|job| job.attempts = vec![attempt(&long, "\0")],
        &|job| job.attempts = vec![Attempt { finished_at: Timestamp::MIN, ..attempt("W", "") }],
    ];
    let mut answers = rig.bus.subscribe::<Stored>().await.unwrap();
    rig.status.signal(Signal::STOP);
    for (number, change) in changes.iter().enumerate() {
        let mut job = rig.job(&format!("cut-{number}"), &LIFE);
        change(&mut job);
        rig.publish(&job).await;
    }
    let mut whole = Report { retries: u32::MAX, ..rig.job("whole", &LIFE) };
    whole.transitions.insert(1, whole.transitions[1].clone());
    let (uid, deep) = (&whole.object.uid, "[".repeat(100_000) + &"]".repeat(100_000));
    let log = Log { role: long.clone(), container: long.clone(), ..Log::default() };
    rig.publish(&LogTail::new("default", uid, true, log.ending_with("a\0b"))).await;
    rig.publish(&Manifest::new("default", uid, i64::MAX, &deep)).await;
    rig.publish(&whole).await;
    rig.status.signal(Signal::CONT);
    while soon("history's answers", answers.next())
        .await
        .is_some_and(|it| it.uid != *uid || it.version.is_none())
    {}

    let jobs = rig.get::<Page<Job>>("jobs").await.items;
    assert_eq!(jobs.len(), changes.len() + 1);
    for job in jobs {
        let is_cut = job.labels.contains_key(TRUNCATED);
        assert_eq!((job.phase, is_cut), (Phase::Succeeded, job.name != "whole"), "{}", job.name);
    }
    assert_eq!(names(&rig.history(&whole).await), ["created", "running", "succeeded"]);
    assert_eq!(rig.get::<Page<Log>>(&format!("jobs/{uid}/logs")).await.items[0].text, "a\u{fffd}b");
    let manifest = format!("jobs/{uid}/manifest");
    assert!(call(&rig.server.url, &rig.cluster.access.token, "GET", &manifest).await.1 == deep);
}

#[tokio::test]
async fn a_row_that_cannot_be_read_or_is_huge_spoils_no_list_and_no_stream() {
    let rig = Rig::start().await;
    let mut bad = rig.job("bad", &LIFE);
    bad.attempts = vec![attempt("A", ""), attempt("B", "")];
    rig.store(&bad).await;
    for name in ["a", "b", "c", "d"] {
        rig.store(&rig.job(name, &LIFE[..1])).await;
    }
    rig.published(7).await;
    let database = PgPool::connect(&rig.cluster.access.database_url).await.unwrap();
    let damage = "UPDATE jobs SET phase = 'Later' WHERE name = 'bad';
                  UPDATE jobs SET message = repeat('x', 3 << 20) WHERE name <> 'bad';
                  UPDATE attempts SET outcome = 'Later' WHERE role = 'A';
                  UPDATE events SET payload = '{}' WHERE cursor = 2";
    sqlx::raw_sql(damage).execute(&database).await.unwrap();

    let first: Page<Job> = rig.get("jobs").await;
    let rest: Page<Job> =
        rig.get(&format!("jobs?pageToken={}", first.next_page_token.unwrap())).await;
    assert_eq!((first.items.len(), rest.items.len(), rest.next_page_token), (3, 2, None));
    assert!(rest.items[1].reason == "Unreadable" && rest.items[1].message.contains("phase"));
    assert_eq!(names(&rig.history(&bad).await), ["created", "succeeded"]);
    let attempts = format!("jobs/{}/attempts?pageSize=1", bad.object.uid);
    let token = rig.get::<Page<Attempt>>(&attempts).await.next_page_token.unwrap();
    let next: Page<Attempt> = rig.get(&format!("{attempts}&pageToken={token}")).await;
    assert_eq!(next.items, bad.attempts[1..]);
    let replay = "events?cursor=0&follow=false";
    let (_, stream) = call(&rig.server.url, &rig.cluster.access.token, "GET", replay).await;
    assert_eq!(stream.matches("\ndata: ").count(), 6);

    // Its next report is parked, and the one behind that is stored.
    rig.publish(&Report { version: 9, ..bad }).await;
    rig.store(&rig.job("after", &LIFE)).await;
}
