//! What must outlast the Ray service's process, and living beside KubeRay's operator.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_tests::ray::{Behaviour, LiveService, StandIn, config, has_events, manifest};
use slipway_tests::{Private, Shape, Signal, eventually};

use super::{GROUP, HEAD, first_group, merge, scale};

const FLAGS: &[&str] = &[StandIn::ROUTE, "--lease-seconds=8"];

#[tokio::test]
async fn the_autoscalers_decisions_and_each_clusters_config_survive_edits_and_restarts() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let process = cluster.serve("ray", FLAGS).await;
    let ray = StandIn::start(&cluster);

    // Its application needs more workers than it starts with.
    let mut file = manifest("a", Behaviour::Deploying);
    file["spec"]["rayClusterConfig"]["enableInTreeAutoscaling"] = true.into();
    let service = LiveService::create(&cluster, file).await;
    let first = service.pending().await;
    scale(&cluster, &first, 3, &[]).await;
    let pods = service.has_pods(&first, 4).await;
    ray.set(&first, Behaviour::Healthy);
    assert_eq!(service.serves().await, first);

    service.set(&[(&format!("{GROUP}/maxReplicas"), json!(10))]).await;
    eventually("the new bound", async || {
        let group = first_group(&cluster, &first).await;
        assert_eq!(group["replicas"], 3);
        ensure!(group["maxReplicas"] == 10, "{group}");
        Ok(())
    })
    .await;
    assert_eq!(service.has_pods(&first, 4).await, pods);
    service.has_clusters(&[&first]).await;
    scale(&cluster, &first, 2, &[&pods[1]]).await;
    assert!(!service.has_pods(&first, 3).await.contains(&pods[1]));

    let image = format!("{HEAD}/spec/containers/0/image");
    service.set(&[(&image, json!("ray:2")), ("serveConfigV2", json!(config("second")))]).await;
    let second = service.pending().await;
    service.says("Deploying").await;
    process.stop(Signal::KILL).await;
    service.set(&[("serveConfigV2", json!(config("third")))]).await;
    // The old cluster's new head must be given the old config, which only Kubernetes now holds.
    cluster.kubectl(&["delete", "pod", &pods[0]]).await.success();
    let _process = cluster.serve("ray", FLAGS).await;
    service
        .until("to run each config on its own cluster", |status| {
            let (active, pending) = (&status.active_service_status, &status.pending_service_status);
            active.ray_cluster_status.head.pod_name != pods[0]
                && active.application_statuses.contains_key("first")
                && pending.application_statuses.contains_key("third")
        })
        .await;
    ray.set(&second, Behaviour::Healthy);
    assert_eq!(service.serves().await, second);
    assert_eq!(ray.received(&first), ["first"]);
    assert_eq!(ray.received(&second), ["second", "third"]);
}

#[tokio::test]
async fn a_service_that_kuberay_runs_is_reported_on_and_then_adopted_with_its_pods() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let process = cluster.serve("ray", FLAGS).await;
    let ray = StandIn::start(&cluster);
    let service = LiveService::create(&cluster, manifest("a", Behaviour::Healthy)).await;
    let active = service.serves().await;
    let pods = service.has_pods(&active, 2).await;
    // A change that is applied in place shows that the process has looked at the service.
    let stays_through = async |application: &str| {
        service.set(&[("serveConfigV2", json!(config(application)))]).await;
        assert_eq!(service.serves().await, active);
        service.has_clusters(&[&active]).await;
        assert_eq!(service.has_pods(&active, 2).await, pods);
    };
    process.stop(Signal::TERM).await;
    let process = cluster.serve("ray", FLAGS).await;
    stays_through("restarted").await;
    assert_eq!(ray.received(&active), ["first", "restarted"]);
    process.stop(Signal::TERM).await;

    // The objects become as KubeRay leaves them.
    let ours = [
        "format",
        "auth",
        "head",
        "shape",
        "tuning",
        "serve-config",
        "serve-config-accepted",
        "serve-config-fallback",
        "applied",
    ];
    let mut notes: Value =
        ours.iter().map(|it| (format!("slipway.dev/{it}"), Value::Null)).collect();
    notes["ray.io/hash-without-replicas-and-workers-to-delete"] =
        "3TQVBO6NBJPAG5RQ8FJ1C2KH0N7D4M9E".into();
    let objects =
        cluster.kubectl(&["get", "rayclusters,services,pods", "-o", "name"]).await.success();
    for object in objects.lines() {
        let metadata = json!({"annotations": notes, "labels": {"slipway.dev/ray": null}});
        merge(&cluster, object, json!({"metadata": metadata})).await;
    }
    merge(
        &cluster,
        "rayservice/a",
        json!({"metadata": {"finalizers": ["ray.io/rayservice-finalizer"]}}),
    )
    .await;
    merge(&cluster, "rayservice/a", json!({"status": {"slipway": null}})).await;
    let address =
        async || cluster.get("service/a-serve-svc").await.unwrap()["spec"]["clusterIP"].take();
    let before = address().await;

    let observer = cluster.serve("all", &["--observe"]).await;
    let (other, idle) = (
        "rayservice/idle",
        LiveService::create(&cluster, manifest("idle", Behaviour::Healthy)).await,
    );
    let uid = idle.uid().await;
    let mut events = "created".to_owned();
    for (second, status, reason, event) in [
        (1, "True", "NonZeroServeEndpoints", " running"),
        (2, "False", "ZeroServeEndpoints", " degraded"),
    ] {
        let time = format!("2040-01-01T00:00:0{second}Z");
        let ready = json!({"type": "Ready", "status": status, "reason": reason, "message": "", "lastTransitionTime": time});
        merge(&cluster, other, json!({"status": {"conditions": [ready]}})).await;
        events += event;
        has_events(&cluster, &uid, &events).await;
    }
    idle.has_clusters(&[]).await;
    assert_eq!(cluster.get("rayservice/a").await.unwrap()["status"]["slipway"], Value::Null);
    cluster.kubectl(&["delete", other]).await.success();
    has_events(&cluster, &uid, &format!("{events} deleted")).await;
    observer.stop(Signal::TERM).await;

    let _process = cluster.serve("ray", FLAGS).await;
    service.reaches(Phase::Running).await;
    stays_through("adopted").await;
    assert_eq!(address().await, before);
    let serve = cluster.get("service/a-serve-svc").await.unwrap();
    assert_eq!(serve["metadata"]["labels"]["slipway.dev/ray"], "true");
    cluster.kubectl(&["delete", "rayservice/a", "--timeout=3m"]).await.success();
}
