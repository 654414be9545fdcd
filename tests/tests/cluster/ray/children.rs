//! Updates by server-side apply to the Services and RBAC objects of a cluster.

use serde_json::{Value, json};
use slipway_tests::{Cluster, run};

use super::clusters::{sleeper, until};
use super::merge;

const SERVICE: &str = "service/c-head-svc";
const HASH: &str = "slipway.dev/applied-hash";

/// Creates the suspended cluster `c`, whose head is never scheduled. Returns a reference to it.
async fn suspended(cluster: &Cluster) -> Value {
    let mut file = sleeper();
    file["spec"]["suspend"] = true.into();
    file["spec"]["headGroupSpec"]["template"]["spec"]["nodeSelector"] = json!({"pool": "none"});
    file["spec"]["workerGroupSpecs"] = json!([]);
    cluster.apply(&file.to_string()).await;
    let uid = cluster.get("raycluster/c").await.unwrap()["metadata"]["uid"].take();
    json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "c", "uid": uid, "controller": true})
}

/// Creates a head Service with a selector key and a port that the cluster does not render.
async fn create_service(cluster: &Cluster, manager: &str, mut metadata: Value) -> Value {
    metadata["name"] = "c-head-svc".into();
    let ports = json!([{"name": "stale", "port": 1}, {"name": "dashboard", "port": 8265}]);
    let spec = json!({"selector": {"ray.io/cluster": "c", "stale": "key"}, "ports": ports});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec});
    let args = ["create", "--field-manager", manager, "-f", "-"];
    run(cluster.command(cluster.access.kubectl(), &args), &service.to_string()).await.success();
    cluster.get(SERVICE).await.unwrap()
}

/// Edits the cluster's spec, and returns the Service once it has been written.
async fn service_after(cluster: &Cluster, spec: Value) -> Value {
    let hash =
        |service: &Value| service["metadata"]["annotations"][HASH].as_str().map(str::to_owned);
    let before = cluster.get(SERVICE).await.ok().and_then(|it| hash(&it));
    merge(cluster, "raycluster/c", json!({"spec": spec})).await;
    until(cluster, SERVICE, |it| hash(it).is_some() && hash(it) != before).await
}

/// Edits the Service as a user would. Ports are matched by number.
async fn edit_service(cluster: &Cluster, patch: Value) {
    cluster.kubectl(&["patch", SERVICE, "-p", &patch.to_string()]).await.success();
}

/// Each port as `name:number`, sorted.
fn ports(service: &Value) -> String {
    let ports = service["spec"]["ports"].as_array().unwrap().iter();
    let mut ports =
        Vec::from_iter(ports.map(|it| format!("{}:{}", it["name"].as_str().unwrap(), it["port"])));
    ports.sort();
    ports.join(" ")
}

#[tokio::test]
async fn an_earlier_operators_stale_fields_go_and_a_users_additions_stay() {
    for manager in ["slipway", "kuberay-operator", "manager"] {
        let cluster = Cluster::shared().await;
        let mut metadata = json!({"ownerReferences": [suspended(&cluster).await]});
        if manager == "slipway" {
            metadata["labels"] = json!({"slipway.dev/ray": "true"});
            metadata["annotations"] = json!({"slipway.dev/applied": "{}", "stale": "annotation"});
        } else {
            metadata["labels"] = json!({"unrendered": "kept"});
        }
        let before = create_service(&cluster, manager, metadata).await;
        let added = json!({
            "metadata": {"annotations": {"user": "kept"}},
            "spec": {"ports": [{"name": "user", "port": 2}]},
        });
        edit_service(&cluster, added).await;

        let after = service_after(&cluster, json!({"suspend": false})).await;
        let selector = json!({"ray.io/cluster": "c", "ray.io/node-type": "head"});
        assert_eq!(after["spec"]["selector"], selector, "{manager}");
        let expected = "client:10001 dashboard:8265 gcs-server:6379 metrics:8080 serve:8000 user:2";
        assert_eq!(ports(&after), expected, "{manager}");
        let annotations = after["metadata"]["annotations"].as_object().unwrap();
        assert_eq!(Vec::from_iter(annotations.keys()), [HASH, "user"], "{manager}");
        let unrendered = |service: &Value| service["metadata"]["labels"]["unrendered"].clone();
        assert_eq!(unrendered(&after), unrendered(&before), "{manager}");
        assert_eq!(after["spec"]["clusterIP"], before["spec"]["clusterIP"], "{manager}");

        // A later pass has nothing to write.
        merge(&cluster, "raycluster/c", json!({"spec": {"rayVersion": "2.62.0"}})).await;
        let is_current =
            |it: &Value| it["status"]["observedGeneration"] == it["metadata"]["generation"];
        until(&cluster, "raycluster/c", is_current).await;
        assert_eq!(cluster.get(SERVICE).await.unwrap(), after, "{manager}");
    }
}

#[tokio::test]
async fn children_follow_their_cluster_through_a_users_edits() {
    let cluster = Cluster::shared().await;
    suspended(&cluster).await;
    let spec = json!({
        "suspend": false, "enableInTreeAutoscaling": true, "headServiceAnnotations": {"first": "a"},
    });
    service_after(&cluster, spec).await;
    let after = service_after(&cluster, json!({"headServiceAnnotations": null})).await;
    assert_eq!(after["metadata"]["annotations"].get("first"), None);
    assert_eq!(after["spec"]["clusterIP"], "None");

    // The user renumbers one port, and edits another that the cluster is about to drop.
    let edits = json!([
        {"port": 8000, "$patch": "delete"},
        {"name": "serve", "port": 80},
        {"port": 8265, "appProtocol": "http"},
    ]);
    edit_service(&cluster, json!({"spec": {"ports": edits}})).await;
    let mut head = cluster.get("raycluster/c").await.unwrap()["spec"]["headGroupSpec"].take();
    let pod = &mut head["template"]["spec"];
    pod["containers"][0]["ports"] = json!([{"name": "serve", "containerPort": 8000}]);
    pod["serviceAccountName"] = "default".into();
    head["headService"] = json!({"spec": {"misspelled": true}});
    let after = service_after(&cluster, json!({"headGroupSpec": head})).await;
    assert_eq!(ports(&after), "metrics:8080 serve:8000");
    until(&cluster, "rolebinding/c", |it| it["subjects"][0]["name"] == "default").await;

    edit_service(&cluster, json!({"spec": {"selector": {"ray.io/cluster": "c", "extra": "key"}}}))
        .await;
    until(&cluster, SERVICE, |it| it["spec"]["selector"] == after["spec"]["selector"]).await;
}

#[tokio::test]
async fn a_service_that_the_cluster_does_not_own_is_left_alone() {
    let cluster = Cluster::shared().await;
    suspended(&cluster).await;
    let before = create_service(&cluster, "kuberay-operator", json!({})).await;
    merge(&cluster, "raycluster/c", json!({"spec": {"suspend": false}})).await;
    let is_refused = |it: &Value| it["status"]["slipway"]["reason"] == "RequestRefused";
    let status = until(&cluster, "raycluster/c", is_refused).await["status"].take();
    assert_eq!(status["reason"], "Cannot create Service c-head-svc: something else has that name");
    assert_eq!(cluster.get(SERVICE).await.unwrap(), before);
}
