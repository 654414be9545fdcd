//! Services whose Ray misbehaves, and what the commands and history show of them.

use serde_json::json;
use slipway_client::Phase;
use slipway_tests::ray::{Behaviour, LiveService, StandIn, config, has_events, manifest};
use slipway_tests::{Private, Shape};

use super::{GROUP, HEAD};

#[tokio::test]
async fn the_old_cluster_serves_until_the_new_one_can_and_history_tells_of_it() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let _all = cluster.serve("all", &[StandIn::ROUTE]).await;
    let ray = StandIn::start(&cluster);
    let submit = ["submit", "-f", "-", "--wait", "--timeout=5m"];
    let mut file = manifest("a", Behaviour::Healthy);
    cluster.slipway_with_input(&submit, &file.to_string()).await.success();
    let service = LiveService::named(&cluster, "a");
    let (old, uid) = (service.serves().await, service.uid().await);

    file["spec"]["serveConfigV2"] = config("second").into();
    cluster.slipway_with_input(&submit, &file.to_string()).await.success();
    assert_eq!(ray.received(&old), ["first", "second"]);

    let (pods, worker) = (service.has_pods(&old, 2).await, format!("{GROUP}/template"));
    let change = async |behaviour: Behaviour| {
        service.set(&[(HEAD, behaviour.template()), (&worker, behaviour.template())]).await;
    };
    change(Behaviour::Deploying).await;
    service.pending().await;
    change(Behaviour::Healthy).await;
    service.has_clusters(&[&old]).await;
    assert_eq!((service.serves().await, service.has_pods(&old, 2).await), (old.clone(), pods));

    change(Behaviour::NoApplications).await;
    let new = service.pending().await;
    for (behaviour, words) in [
        (Behaviour::NoApplications, "does not run the Serve config yet"),
        (Behaviour::Deploying, "second is DEPLOYING"),
        (Behaviour::NoEndpoint, "No pod is ready for requests"),
    ] {
        ray.set(&new, behaviour);
        let status =
            service.until(words, |it| it.slipway.iter().any(|it| it.message.contains(words))).await;
        assert!(status.holds("Ready") && status.holds("UpgradeInProgress"));
        assert_eq!(status.active_service_status.application_statuses["second"].status, "RUNNING");
        assert_eq!(service.selected().await.unwrap(), old);
        service.has_clusters(&[&old, &new]).await;
    }
    ray.set(&new, Behaviour::Healthy);
    cluster.slipway(&["wait", "a", "--timeout=5m"]).await.success();
    assert_eq!(service.selected().await.unwrap(), new);
    service.has_clusters(&[&new]).await;

    let listed = cluster.slipway(&["list", "--kind=rayservice"]).await.success();
    assert!(listed.contains("Running"), "{listed}");
    let described = cluster.slipway(&["describe", "rayservice/a"]).await.success();
    assert!(described.contains(&format!("{new}-head-")), "{described}");
    cluster.slipway(&["suspend", "a"]).await.success();
    service.says("SuspendComplete").await;
    service.has_clusters(&[]).await;
    cluster.slipway(&["resume", "a"]).await.success();
    ray.set(&service.pending().await, Behaviour::Healthy);
    service.serves().await;
    cluster.slipway(&["delete", "a"]).await.success();
    let changes = "upgrading running ".repeat(3);
    has_events(
        &cluster,
        &uid,
        &format!("created running {changes}suspended resumed running deleted"),
    )
    .await;
}

#[tokio::test]
async fn a_service_says_what_is_wrong_with_its_ray_and_recovers_by_itself() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let _ray = cluster.serve("ray", &[StandIn::ROUTE]).await;
    let ray = StandIn::start(&cluster);
    let cut_off = LiveService::create(&cluster, manifest("cut-off", Behaviour::Hung)).await;
    let hung = cut_off.pending().await;

    let service = LiveService::create(&cluster, manifest("a", Behaviour::Healthy)).await;
    let active = service.serves().await;
    service.set(&[("serveConfigV2", json!(config("bogus")))]).await;
    assert!(service.says("ServeConfigRejected").await.ends_with("bogus is not allowed"));

    // A new head has no applications, and is given the last config that worked.
    let head = service.has_pods(&active, 2).await.remove(0);
    cluster.kubectl(&["delete", "pod", &head]).await.success();
    let status = service
        .until("to run its old application on a new head", |status| {
            let active = &status.active_service_status;
            active.ray_cluster_status.head.pod_name != head
                && active.application_statuses.contains_key("first")
                && status.num_serve_endpoints == 2
        })
        .await;
    assert_eq!(
        (status.slipway.unwrap().phase, ray.received(&active)),
        (Phase::Degraded, vec![json!("first")])
    );
    service.set(&[("serveConfigV2", json!(config("mended")))]).await;
    assert_eq!(service.serves().await, active);

    let message = cut_off.says("DashboardUnreachable").await;
    let ip = &cluster.get(&format!("raycluster/{hung}")).await.unwrap()["status"]["head"]["podIP"];
    assert!(message.contains(&format!("GET http://{}:", ip.as_str().unwrap())), "{message}");
    assert!(message.ends_with("no answer in 10s"), "{message}");
    ray.set(&hung, Behaviour::Healthy);
    assert_eq!(cut_off.serves().await, hung);
}
