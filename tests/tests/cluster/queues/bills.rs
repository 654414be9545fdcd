//! Bills, against the times at which the test itself binds and ends each pod.

use std::collections::BTreeMap;
use std::fs;
use std::time::Instant;

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_client::UsageQuery;
use slipway_tests::{Cluster, Kubelet, Private, Shape, Signal, Store, eventually};
use sqlx::PgPool;

use super::{GPU, apply_queue, gpus, uses, workers};

/// The times between which a change was stored, however slow the API server was.
async fn timed<T>(change: impl Future<Output = T>) -> [Instant; 2] {
    let sent = Instant::now();
    change.await;
    [sent, Instant::now()]
}

/// Waits until the pod has a charge that has ended, or one that has not.
async fn seconds_charged(database: &PgPool, pod: &str, has_ended: bool) -> f64 {
    let sql = "SELECT seconds FROM slipway_usage WHERE pod = $1 AND (ended_at IS NOT NULL) = $2";
    let query = || sqlx::query_scalar(sql).bind(pod).bind(has_ended);
    eventually(&format!("a charge of {pod}"), async || Ok(query().fetch_one(database).await?)).await
}

fn assert_within_a_second(pod: &str, charged: f64, start: [Instant; 2], end: [Instant; 2]) {
    let [least, most] = [end[0] - start[1], end[1] - start[0]].map(|it| it.as_secs_f64());
    assert!((least - 1.0..=most + 1.0).contains(&charged), "{pod}: {charged} of {least} to {most}");
}

#[tokio::test]
async fn only_pods_on_nodes_are_charged_whatever_is_down() {
    const QUICK_LEASE: &[&str] = &["--lease-seconds=5"];
    let mut cluster = Private::start(Shape::ApiOnly).await;
    let unqueued = Cluster::join(cluster.access.clone()).await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let node = json!({"name": Kubelet::NODE, "labels": {"model": "old"}});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": node}).to_string()).await;
    let services = ["status", "server", "training"].map(|it| cluster.serve(it, &[]));
    let (_services, admission) =
        tokio::join!(futures::future::join_all(services), cluster.serve("admission", QUICK_LEASE));
    let flavor = |name| json!({"name": name, "nodeLabels": {"model": name}, "quota": {GPU: 3}});
    apply_queue(&cluster, json!({"flavors": [flavor("new"), flavor("old")]})).await;
    let kubelet = Kubelet::new(&cluster);

    // It is granted the first flavor, and one of its pods never gets a node.
    let queued = gpus("queued", 3).create(&cluster).await;
    queued.has_pods(&["worker-0", "worker-1", "worker-2"]).await;
    let mut bound = BTreeMap::new();
    for pod in ["queued-worker-0", "queued-worker-1"] {
        bound.insert(pod, timed(kubelet.start(pod)).await);
    }
    eventually("two open charges", async || {
        let open = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM slipway_usage");
        ensure!(open.fetch_one(&database).await? == 2);
        Ok(())
    })
    .await;
    admission.stop(Signal::TERM).await;

    let vital = gpus("vital", 1).create(&cluster).await;
    let free = gpus("free", 1).create(&unqueued).await;
    free.has_pods(&["worker-0"]).await;
    bound.insert("free-worker-0", timed(Kubelet::new(&unqueued).start("free-worker-0")).await);
    assert!(vital.says("AdmissionUnavailable").await.contains("spec.bypass"));
    let mut ended = BTreeMap::new();
    ended.insert("queued-worker-1", timed(kubelet.exit("queued-worker-1", 0)).await);
    ended.insert("free-worker-0", timed(Kubelet::new(&unqueued).exit("free-worker-0", 0)).await);
    unqueued.kubectl(&["delete", "jaxjob,pods", "--all"]).await.success();
    let bypass = json!({"spec": {"bypass": [vital.uid]}}).to_string();
    cluster
        .kubectl(&["patch", "queue", &cluster.namespace, "--type=merge", "-p", &bypass])
        .await
        .success();
    vital.has_pods(&["worker-0"]).await;

    let _admission = cluster.serve("admission", QUICK_LEASE).await;
    uses(&cluster, "4").await;
    cluster.sandbox.stop_store(Store::Postgres).await;
    bound.insert("vital-worker-0", timed(kubelet.start("vital-worker-0")).await);
    ended.insert("queued-worker-0", timed(kubelet.exit("queued-worker-0", 0)).await);
    cluster.sandbox.start_store(Store::Postgres).await.unwrap();
    ended.insert("vital-worker-0", timed(kubelet.exit("vital-worker-0", 0)).await);

    let charged = eventually("every charge to end", async || {
        let sql = "SELECT pod, flavor, seconds FROM slipway_usage WHERE ended_at IS NOT NULL ORDER BY pod";
        let rows: Vec<(String, Option<String>, f64)> = sqlx::query_as(sql).fetch_all(&database).await?;
        ensure!(rows.iter().map(|row| &*row.0).eq(ended.keys().copied()), "{rows:?}");
        Ok(rows)
    })
    .await;
    for (pod, flavor, charged) in &charged {
        assert_within_a_second(pod, *charged, bound[&**pod], ended[&**pod]);
        assert_eq!(flavor.as_deref(), (!pod.starts_with(&free.name)).then_some("old"));
    }
    let mut query = UsageQuery::default();
    query.from = Some(Timestamp::now() - SignedDuration::from_hours(1));
    let rows = cluster.server().usage(&query).await.unwrap();
    let hours: f64 = rows.iter().filter(|row| row.resource == GPU).map(|row| row.hours).sum();
    let total: f64 = charged.iter().map(|row| row.2).sum();
    assert!((hours * 3600.0 - total).abs() < 0.001, "{total}: {rows:#?}");
}

#[tokio::test]
async fn when_an_api_server_loses_changes_only_pods_that_went_are_charged_less_with_a_warning() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let (_training, admission) =
        tokio::join!(cluster.serve("training", &[]), cluster.serve("admission", &[]));
    let job = gpus("lost", 1).create(&cluster).await;
    job.has_pods(&["worker-0"]).await;
    let kubelet = Kubelet::new(&cluster);
    let [bound, _] = timed(kubelet.start("lost-worker-0")).await;
    seconds_charged(&database, "lost-worker-0", false).await;
    admission.stop(Signal::TERM).await;
    let watched = bound.elapsed().as_secs_f64();
    cluster.kubectl(&["delete", "jaxjob,pods", "--all", "--force"]).await.success();

    // No container of this one ever runs, so only a condition tells when it ended.
    gpus("stuck", 1).create(&cluster).await;
    let start = timed(kubelet.bind("stuck-worker-0")).await;
    eventually("more time on the node than a charge may be out by", async || {
        ensure!(start[1].elapsed().as_secs() >= 2);
        Ok(())
    })
    .await;
    let end = timed(async {
        let now = format!("{:.0}", Timestamp::now());
        let lapsed = json!({"type": "Ready", "status": "False", "lastTransitionTime": now});
        let status = json!({"phase": "Failed", "conditions": [lapsed]});
        kubelet.set_status("stuck-worker-0", status).await;
    })
    .await;

    // One that starts now knows as little of the past as one that has restarted.
    let port = cluster.sandbox.port().unwrap();
    let _api_server = cluster.sandbox.api_server(port).unwrap();
    let url = format!("https://127.0.0.1:{port}");
    eventually("the new API server", async || {
        cluster.kubectl(&["--server", &url, "get", "--raw=/readyz"]).await.ok()
    })
    .await;
    let mut config: Value =
        serde_json::from_slice(&fs::read(&cluster.access.kubeconfig).unwrap()).unwrap();
    config["clusters"][0]["cluster"]["server"] = url.into();
    fs::write(&cluster.access.kubeconfig, config.to_string()).unwrap();

    let admission = cluster.serve("admission", &[]).await;
    let charged = seconds_charged(&database, "lost-worker-0", true).await;
    assert!(charged <= watched, "{charged} s, of which {watched} were watched");
    assert_within_a_second(
        "stuck-worker-0",
        seconds_charged(&database, "stuck-worker-0", true).await,
        start,
        end,
    );
    let log = fs::read_to_string(admission.log()).unwrap();
    assert_eq!(log.matches("no longer has the changes to pods from").count(), 1, "{log}");
}

#[tokio::test]
async fn the_charges_of_a_pod_group_end_though_it_went_while_admission_was_down() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let others = futures::future::join_all(["status", "server"].map(|it| cluster.serve(it, &[])));
    let (_others, admission) = tokio::join!(others, cluster.serve("admission", &[]));
    apply_queue(&cluster, json!({"quota": {"pods": 2}})).await;
    let kubelet = Kubelet::new(&cluster);
    let names = ["finishes", "is-forced"];
    for name in names {
        let metadata = json!({
            "name": name,
            "labels": {"slipway.dev/queue": cluster.namespace, "kueue.x-k8s.io/pod-group-name": "g"},
            "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"},
        });
        let spec = json!({"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        cluster.apply(&pod.to_string()).await;
    }
    let mut bound = BTreeMap::new();
    for name in names {
        eventually("its gate to come off", async || {
            ensure!(
                cluster.get(&format!("pod/{name}")).await?["spec"]["schedulingGates"].is_null()
            );
            Ok(())
        })
        .await;
        bound.insert(name, timed(kubelet.start(name)).await);
        seconds_charged(&database, name, false).await;
    }
    admission.stop(Signal::TERM).await;
    let finished = timed(kubelet.exit("finishes", 0)).await;
    let delete = ["delete", "pods,workloads.slipway.dev", "--all", "--force"];
    let forced = timed(async { cluster.kubectl(&delete).await.success() }).await;

    let _admission = cluster.serve("admission", &[]).await;
    for (name, end) in names.into_iter().zip([finished, forced]) {
        assert_within_a_second(
            name,
            seconds_charged(&database, name, true).await,
            bound[name],
            end,
        );
    }
}

#[tokio::test]
async fn a_charge_belongs_to_its_namespace_though_admission_has_not_cached_that() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let _training = cluster.serve("training", &[]).await;
    let rules = json!([
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "create", "update", "patch"]},
        {"apiGroups": ["*"], "resources": ["pods", "leases"], "verbs": ["watch"]},
    ]);
    let _admission = cluster.serve_with_rights("admission", &[], rules).await;
    let run = async |tenant: &Cluster, name: &str| {
        let pod = format!("{name}-worker-0");
        gpus(name, 1).create(tenant).await;
        Kubelet::new(tenant).start(&pod).await;
        seconds_charged(&database, &pod, false).await;
    };
    // The first charge shows that it has listed the namespaces, which it cannot watch.
    run(&cluster, "early").await;
    let tenant = Cluster::join(cluster.access.clone()).await;
    run(&tenant, "late").await;

    let stored = sqlx::query_scalar("SELECT namespace_uid FROM charges WHERE name = 'late'");
    let stored: String = stored.fetch_one(&database).await.unwrap();
    let namespace = tenant.get(&format!("namespace/{}", tenant.namespace)).await.unwrap();
    assert_eq!(stored, namespace["metadata"]["uid"]);
}

#[tokio::test]
async fn a_pod_that_its_kubelet_could_never_start_is_charged_until_it_ends() {
    let cluster = Cluster::shared().await;
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let job = workers("stuck", 1, json!({})).pod("Worker", |pod| {
        pod["volumes"] = json!([{"name": "data", "configMap": {"name": "absent"}}]);
        pod["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    });
    let job = job.create(&cluster).await;
    let charge = async |has_ended: bool, least: f64| {
        let sql = "SELECT seconds FROM slipway_usage
                   WHERE uid = $1 AND (ended_at IS NOT NULL) = $2 AND seconds >= $3";
        let query = || sqlx::query_scalar(sql).bind(&job.uid).bind(has_ended).bind(least);
        eventually("a charge", async || Ok(query().fetch_one(&database).await?)).await
    };
    let so_far: f64 = charge(false, 5.0).await;
    cluster.kubectl(&["delete", "jaxjob/stuck"]).await.success();
    let charged = charge(true, 0.0).await;
    assert!(charged >= so_far, "{charged} s, after {so_far} s on its node");
}
