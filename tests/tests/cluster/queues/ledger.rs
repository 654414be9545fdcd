//! The ledger: who may write it, what is read from it, and what is charged after the fact.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_client::{Credentials, Period, Phase, Server, UsageQuery};
use slipway_messages::internal::Identity;
use slipway_store::{Error, LedgerEntry, Settings, Store};
use slipway_tests::{Cluster, Kubelet, Private, Shape, eventually};

use super::teams::published;
use super::{GPU, apply_queue, gpus, uses};

async fn store(cluster: &Cluster) -> Store {
    let database_url = cluster.access.database_url.parse().unwrap();
    let store = Store::open(&Settings { database_url }, "default").unwrap();
    store.migrate().await.unwrap();
    store
}

#[tokio::test]
async fn only_the_last_leader_writes_and_usage_is_cut_by_day_label_and_reader() {
    let cluster = Private::start(Shape::ApiOnly).await;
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
    for end in [end("02T03"), end("05T00")] {
        leader.write(&end).await.unwrap();
        store.bill(time("02T00")).await.unwrap();
    }
    let events = published(&cluster, "slipway.usage.v1.>", 3).await;
    let ours = events.iter().map(|event| &event["data"]).filter(|data| data["name"] == "ours");
    assert_eq!(
        json!(Vec::from_iter(ours.map(|data| [&data["start"], &data["end"]]))),
        json!([[time("01T22"), time("02T00")], [time("02T00"), time("02T03")]])
    );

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
    assert_eq!(
        Vec::from_iter(tenant.usage(&query).await.unwrap().iter().map(|row| row.hours)),
        [10.0]
    );
}

#[tokio::test]
async fn work_done_while_admission_is_down_is_charged_afterwards() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let unqueued = Cluster::join(cluster.access.clone()).await;
    let services = ["status", "server", "training", "admission"].map(|it| cluster.serve(it, &[]));
    let services = futures::future::join_all(services).await;
    apply_queue(&cluster, json!({"quota": {GPU: 1}})).await;
    services[3].stop(slipway_tests::Signal::TERM).await;

    let job = gpus("vital", 2).create(&cluster).await;
    assert!(job.says("AdmissionUnavailable").await.contains("spec.bypass"));
    job.has_pods(&[]).await;
    let free = gpus("free", 1).create(&unqueued).await;
    Kubelet::new(&unqueued).start("free-worker-0").await;
    Kubelet::new(&unqueued).exit("free-worker-0", 0).await;
    let ran = free.reaches(Phase::Succeeded).await.claim.unwrap().returned.unwrap();
    let bypass = json!({"spec": {"bypass": [job.uid]}}).to_string();
    cluster
        .kubectl(&["patch", "queue", &cluster.namespace, "--type=merge", "-p", &bypass])
        .await
        .success();
    job.has_pods(&["worker-0", "worker-1"]).await;
    let since = job.reaches(Phase::Starting).await.claim.unwrap().grant.unwrap().since;

    let _admission = cluster.serve("admission", &[]).await;
    uses(&cluster, "2").await;
    let mut query = UsageQuery::default();
    let to = Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap();
    (query.from, query.to) = (Some(to - SignedDuration::from_hours(1)), Some(to));
    let expected = [
        (&cluster.namespace, to.duration_since(since) * 2),
        (&unqueued.namespace, ran.until.duration_since(ran.grant.since)),
    ];
    eventually("both to be charged", async || {
        let rows = cluster.server().usage(&query).await?;
        for (namespace, held) in expected {
            let row =
                rows.iter().find(|it| it.resource == GPU && it.group["namespace"] == *namespace);
            let is_true = |row: &slipway_client::Usage| {
                (row.hours * 3600.0 - held.as_secs_f64()).abs() < 1e-4
            };
            anyhow::ensure!(row.is_some_and(is_true), "{held:?}: {rows:#?}");
        }
        Ok(())
    })
    .await;
}
