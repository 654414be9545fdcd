//! Which private addresses the guard takes for a namespace's own. It is only asked, so nothing is
//! resolved and nothing connects.

use serde_json::{Value, json};
use slipway_runtime::guard::{Error, Guard};
use slipway_tests::Cluster;

/// Returns its cluster IP.
async fn service(cluster: &Cluster, name: &str, mut spec: Value) -> String {
    spec["ports"] = json!([{"port": 80}]);
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec});
    cluster.apply(&service.to_string()).await;
    let stored = cluster.get(&format!("service/{name}")).await.unwrap();
    stored["spec"]["clusterIP"].as_str().unwrap_or_default().to_owned()
}

async fn endpoint(cluster: &Cluster, service: &str, address: &str) {
    let pod = json!({"kind": "Pod", "namespace": cluster.namespace, "name": "pod"});
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "endpoints": [{"addresses": [address], "targetRef": pod}],
    });
    cluster.apply(&slice.to_string()).await;
}

#[tokio::test]
async fn a_private_address_passes_only_as_a_service_of_the_namespaces_own_pods() {
    let (cluster, other) = tokio::join!(Cluster::shared(), Cluster::shared());
    let (here, there, selector) = (&cluster.namespace, &other.namespace, json!({"app": "a"}));
    let own = service(&cluster, "own", json!({"selector": selector})).await;
    let foreign = service(&other, "own", json!({"selector": selector})).await;
    let bare = service(&cluster, "bare", json!({})).await;
    service(&cluster, "headless", json!({"selector": selector, "clusterIP": "None"})).await;
    let alias = json!({"type": "ExternalName", "externalName": "own.other", "selector": selector});
    service(&cluster, "alias", alias).await;
    let (pod, elsewhere) = ("192.0.2.1", "192.0.2.2");
    endpoint(&cluster, "headless", pod).await;
    endpoint(&cluster, "bare", elsewhere).await;
    endpoint(&cluster, "alias", &foreign).await;

    for (host, address, passes) in [
        (format!("own.{here}.svc.cluster.local"), &*own, true),
        (own.clone(), &own, true),
        (format!("pod.headless.{here}"), pod, true),
        (pod.to_owned(), pod, true),
        (format!("own.{there}.svc"), &foreign, false),
        (foreign.clone(), &foreign, false),
        (format!("own.{here}.svc.example.com"), &foreign, false),
        (format!("alias.{here}.svc"), &foreign, false),
        (format!("bare.{here}.svc"), &bare, false),
        (format!("bare.{here}.svc"), elsewhere, false),
        (elsewhere.to_owned(), elsewhere, false),
        (format!("absent.{here}.svc"), elsewhere, false),
    ] {
        match Guard::default().check(&cluster.client, here, &host, address.parse().unwrap()).await {
            Ok(()) => assert!(passes, "{host} passed"),
            Err(Error::Refused(why)) => {
                assert!(!passes && why.contains("--allow-networks"), "{why}")
            }
            Err(error) => panic!("{host}: {error}"),
        }
    }
}
