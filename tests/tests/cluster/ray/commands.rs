//! The commands, REST and history for a bare RayCluster.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_client::{JobFilter, LogFilter, Phase};
use slipway_tests::ray::{Behaviour, LiveService, StandIn, has_events, manifest};
use slipway_tests::{Cluster, Private, Shape, eventually};

use super::clusters::sleeper;

const SUBMIT: &[&str] = &["submit", "-f", "-", "--wait", "--timeout=3m"];

/// A cluster with one worker, for a [`StandIn`] to run.
fn bare_cluster(name: &str) -> Value {
    let spec = manifest(name, Behaviour::Healthy)["spec"]["rayClusterConfig"].take();
    let metadata = json!({"name": name, "labels": {"team": "a"}});
    json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec})
}

async fn uid_of(cluster: &Cluster, name: &str) -> String {
    let object = cluster.get(&format!("raycluster/{name}")).await.unwrap();
    object["metadata"]["uid"].as_str().unwrap().to_owned()
}

/// The first column of a table.
fn names(table: &str) -> Vec<&str> {
    table.lines().skip(1).filter_map(|row| row.split(' ').next()).collect()
}

#[tokio::test]
async fn a_bare_cluster_takes_every_command_and_that_of_a_service_is_not_listed() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let _all = cluster.serve("all", &[StandIn::ROUTE]).await;
    let _ray = StandIn::start(&cluster);
    let mut service = manifest("served", Behaviour::Healthy);
    service["metadata"]["labels"] = json!({"team": "a"});
    let owned = LiveService::create(&cluster, service).await.serves().await;

    let mut file = bare_cluster("bare");
    let submitted = cluster.slipway_with_input(SUBMIT, &file.to_string()).await.success();
    assert!(submitted.ends_with("raycluster.ray.io/bare running\n"), "{submitted}");
    let uid = uid_of(&cluster, "bare").await;
    file["spec"]["workerGroupSpecs"][0]["replicas"] = 2.into();
    let edited = cluster.slipway_with_input(SUBMIT, &file.to_string()).await.success();
    assert!(edited.starts_with("raycluster.ray.io/bare configured"), "{edited}");

    assert_eq!(
        names(&cluster.slipway(&["list", "-l", "team=a"]).await.success()),
        ["bare", "served"]
    );
    assert_eq!(names(&cluster.slipway(&["list", "--kind=raycluster"]).await.success()), ["bare"]);
    let refused = cluster.slipway(&["delete", &format!("raycluster/{owned}")]).await;
    assert!(refused.stderr.contains("there is no job"), "{refused:?}");
    let described = cluster.slipway(&["describe", "bare"]).await.success();
    assert!(described.contains("bare-head-") && !described.contains(&owned), "{described}");

    cluster.slipway(&["suspend", "bare"]).await.success();
    cluster.slipway(&["wait", "bare", "--for=Suspended", "--timeout=3m"]).await.success();
    cluster.slipway(&["resume", "raycluster/bare"]).await.success();
    cluster.slipway(&["wait", "bare", "--timeout=3m"]).await.success();
    cluster.slipway(&["delete", "bare"]).await.success();
    has_events(&cluster, &uid, "created running suspended resumed running deleted").await;
    let events = cluster.slipway(&["events", "bare"]).await.success();
    assert!(events.contains("raycluster/bare  suspended"), "{events}");
    assert_eq!(
        names(&cluster.slipway(&["history", "--kind=raycluster"]).await.success()),
        ["bare"]
    );

    cluster.slipway(&["rerun", "bare", "--name=again", "--wait", "--timeout=3m"]).await.success();
    let again = cluster.get("raycluster/again").await.unwrap();
    assert_eq!(again["spec"]["workerGroupSpecs"][0]["replicas"], 2);
    let mut filter = JobFilter::default();
    filter.kind = Some("RayCluster".to_owned());
    eventually("both clusters in history", async || {
        let jobs = cluster.server().jobs(&filter).await?.items;
        let found = Vec::from_iter(jobs.iter().map(|it| (&*it.name, it.phase, it.pods.active)));
        ensure!(found == [("again", Phase::Running, 3), ("bare", Phase::Deleted, 0)], "{found:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_bare_clusters_logs_are_served_and_its_redis_password_is_not() {
    let cluster = Cluster::shared().await;
    let mut file = sleeper();
    let head = &mut file["spec"]["headGroupSpec"];
    head["template"]["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "echo hello; sleep 900"]);
    head["rayStartParams"] = json!({"redis-password": "hunter2"});
    cluster.slipway_with_input(SUBMIT, &file.to_string()).await.success();
    assert_eq!(cluster.slipway(&["logs", "c", "--replica=head-0"]).await.success(), "hello\n");

    let (server, uid) = (cluster.server(), uid_of(&cluster, "c").await);
    let stored = eventually("its manifest", async || Ok(server.manifest(&uid).await?)).await;
    assert!(!stored.to_string().contains("hunter2"), "{stored}");
    let logs = server.logs(&uid, &LogFilter::default()).await.unwrap();
    let logs = Vec::from_iter(logs.iter().map(|log| (&*log.role, &*log.text)));
    assert_eq!(logs, [("head", "hello\n"), ("small", "")]);
    let refused = cluster.slipway(&["rerun", "c"]).await;
    assert!(refused.stderr.contains("spec.headGroupSpec.rayStartParams"), "{refused:?}");
}
