//! The ledger: who may write it, what is read from it, and the cut-over from grants to pods.

use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_client::{Credentials, Period, Server, UsageQuery};
use slipway_messages::internal::Identity;
use slipway_store::{Account, Charge, Error, LedgerEntry, Settings, Store, Submission};
use slipway_tests::{Cluster, Private, Shape};
use sqlx::PgPool;

use super::GPU;
use super::teams::published;

/// How the release with five migrations ends a grant.
const OLD_END: &str = "UPDATE grants SET nanos = '{\"example.com/gpu\": \"2000000000\"}',
    ended_at = CASE WHEN $1::timestamptz < billed_until THEN billed_until ELSE $1::timestamptz END
    WHERE ended_at IS NULL";

async fn store(cluster: &Cluster) -> Store {
    let database_url = cluster.access.database_url.parse().unwrap();
    let store = Store::open(&Settings { database_url }, "default").unwrap();
    store.migrate().await.unwrap();
    store
}

#[tokio::test]
async fn only_the_last_leader_writes_and_usage_is_whole_across_the_cut_over() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    sqlx::migrate!("../migrations").run_to(5, &database).await.unwrap();
    sqlx::query("INSERT INTO ledger_epochs VALUES ('default', 1)")
        .execute(&database)
        .await
        .unwrap();
    let (_status, _server) =
        tokio::join!(cluster.serve("status", &[]), cluster.serve("server", &[]));
    let store = store(&cluster).await;
    let namespace = cluster.get(&format!("namespace/{}", cluster.namespace)).await.unwrap();
    let time = |text: &str| format!("2026-01-{text}:00:00Z").parse::<Timestamp>().unwrap();
    let entry = |name: &str, team: &str, namespace_uid: &Value| LedgerEntry {
        job: Identity {
            cluster: "default".into(),
            namespace: cluster.namespace.clone(),
            namespace_uid: namespace_uid.as_str().unwrap().into(),
            name: name.into(),
            uid: name.into(),
            api_version: "kubeflow.org/v1".into(),
            kind: "JAXJob".into(),
        },
        labels: [("team".into(), team.into())].into(),
        resources: [(GPU.into(), "2".parse().unwrap())].into(),
        started_at: time("01T22"),
        ..LedgerEntry::default()
    };
    let open = entry("ours", "=vision", &namespace["metadata"]["uid"]);
    let theirs = LedgerEntry {
        ended_at: Some(time("01T23")),
        ..entry("theirs", "speech", &json!("earlier"))
    };

    let mut deposed = store.ledger().await.unwrap();
    deposed.write(&[open.clone(), theirs]).await.unwrap();
    let mut leader = store.ledger().await.unwrap();
    let end = |text| [LedgerEntry { ended_at: Some(time(text)), ..open.clone() }];
    assert!(matches!(deposed.write(&end("09T00")).await, Err(Error::Superseded)));
    assert_eq!(leader.open_grants().await.unwrap(), std::slice::from_ref(&open));
    store.bill(time("02T00")).await.unwrap();
    assert!(store.charge_book().await.unwrap().is_none());
    leader.cut_over(time("02T01")).await.unwrap();

    let (mut deposed, _) = store.charge_book().await.unwrap().unwrap();
    let (mut book, checkpoint) = store.charge_book().await.unwrap().unwrap();
    assert_eq!(checkpoint.since, Some(time("02T01")));
    let charge = |ended_at| {
        [Charge {
            pod_uid: "pod".into(),
            pod: "ours-0".into(),
            node: "n".into(),
            job: open.job.clone(),
            labels: open.labels.clone().into(),
            queue: Some("q".into()),
            resources: open.resources.clone(),
            started_at: time("02T01"),
            ended_at,
            ..Charge::default()
        }]
    };
    assert!(matches!(deposed.write(&charge(None), None).await, Err(Error::Superseded)));
    book.write(&charge(None), Some(&checkpoint)).await.unwrap();
    assert_eq!(book.open_charges().await.unwrap(), charge(None));
    let by =
        |name: &str, at| Submission { uid: "ours".into(), username: name.into(), at: time(at) };
    for word in [by("late", "01T22"), by("ann", "01T21"), by("later", "01T23")] {
        store
            .add_submissions(&[Submission { uid: "never".into(), ..word.clone() }, word])
            .await
            .unwrap();
    }
    // The meter has not seen the pod last until this midnight.
    store.bill(time("04T00")).await.unwrap();
    for end in ["02T03", "05T00"] {
        book.write(&charge(Some(time(end))), None).await.unwrap();
    }
    // After a rollback, the grant is not charged a second time.
    sqlx::query(OLD_END).bind(time("02T09").to_string()).execute(&database).await.unwrap();
    store.bill(time("04T00")).await.unwrap();
    let events = published(&cluster, "slipway.usage.v1.>", 4).await;
    let ours = events.iter().map(|event| &event["data"]).filter(|data| data["name"] == "ours");
    assert_eq!(
        json!(Vec::from_iter(ours.map(|data| ["start", "end", "pod", "user"].map(|it| &data[it])))),
        json!([
            [time("01T22"), time("02T00"), null, null],
            [time("02T00"), time("02T01"), null, "ann"],
            [time("02T01"), time("02T03"), "ours-0", "ann"],
        ])
    );
    let budget =
        serde_json::from_value(json!({"resource": GPU, "hours": 1, "period": "day"})).unwrap();
    let account = Account { queue: "q".into(), budget, from: time("02T00") };
    let accounts = [Account { from: time("03T00"), ..account.clone() }, account];
    assert_eq!(store.spent_hours(&accounts).await.unwrap(), [0.0, 4.0]);

    assert_eq!(store.prune_submitters(std::time::Duration::ZERO, 10).await.unwrap(), 2);
    let left = sqlx::query_scalar::<_, String>("SELECT uid FROM submitters").fetch_all(&database);
    assert_eq!(left.await.unwrap(), ["ours"]);
    let view =
        "SELECT concat_ws(' ', name, pod, node, username, amounts->'example.com/gpu', seconds)
                FROM slipway_usage ORDER BY name, started_at";
    assert_eq!(
        sqlx::query_scalar::<_, String>(view).fetch_all(&database).await.unwrap(),
        ["ours ann 2 10800", "ours ours-0 n ann 2 7200", "theirs 2 3600"]
    );
    let ask = "usage --by user,job --from 2026-01-02 --to 2026-01-03 -o csv -A";
    let row = format!("{}/JAXJob/ours,ann,example.com/gpu,6\n", cluster.namespace);
    let by_job = cluster.slipway(&Vec::from_iter(ask.split(' '))).await.success();
    assert!(by_job.ends_with(&row), "{by_job}");

    let ask = "usage --by label:team --period day --from 2026-01-01 --to 2026-01-03 -o csv -A";
    assert_eq!(
        cluster.slipway(&Vec::from_iter(ask.split(' '))).await.success(),
        "from,to,label:team,resource,hours\n\
         2026-01-01T00:00:00Z,2026-01-02T00:00:00Z,'=vision,example.com/gpu,4\n\
         2026-01-01T00:00:00Z,2026-01-02T00:00:00Z,speech,example.com/gpu,2\n\
         2026-01-02T00:00:00Z,2026-01-03T00:00:00Z,'=vision,example.com/gpu,6\n"
    );
    let refused = cluster.slipway(&["usage", "--by", "colour"]).await;
    assert!(refused.code == Some(1) && refused.stderr.contains("\"colour\""), "{refused:?}");

    for command in [
        "create serviceaccount tenant".to_owned(),
        "create role reader --verb=list --resource=jaxjobs.kubeflow.org".to_owned(),
        format!(
            "create rolebinding reader --role=reader --serviceaccount={}:tenant",
            cluster.namespace
        ),
    ] {
        cluster.kubectl(&Vec::from_iter(command.split(' '))).await.success();
    }
    let token = cluster.kubectl(&["create", "token", "tenant"]).await.success();
    let tenant =
        Server::new(&cluster.access.url, Credentials::token(token.trim()).unwrap()).unwrap();
    let mut query = UsageQuery::default();
    (query.from, query.to, query.period) =
        (Some(time("01T00")), Some(time("09T00")), Some(Period::Month));
    assert!(tenant.usage(&query).await.is_err());
    query.namespace = Some(cluster.namespace.clone());
    let rows = tenant.usage(&query).await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.hours)), [6.0, 4.0]);
}
