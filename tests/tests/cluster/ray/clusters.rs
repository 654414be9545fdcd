//! Bare RayClusters that others edit, or that KubeRay has made.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::ray::{Behaviour, manifest};
use slipway_tests::{Cluster, eventually, run};

use super::merge;

/// The cluster `c`, with a head and a worker that only sleep.
pub fn sleeper() -> Value {
    let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 20});
    let ray = json!({
        "name": "ray", "image": "busybox", "command": ["sleep", "900"],
        "readinessProbe": probe, "livenessProbe": probe,
    });
    let wait = json!({"name": "wait-gcs-ready", "image": "busybox", "command": ["true"]});
    let pod =
        json!({"containers": [ray], "initContainers": [wait], "terminationGracePeriodSeconds": 1});
    let mut spec = manifest("c", Behaviour::Healthy)["spec"]["rayClusterConfig"].take();
    spec["headGroupSpec"]["template"] = json!({"spec": pod});
    spec["workerGroupSpecs"][0]["template"] = json!({"spec": pod});
    let metadata = json!({"name": "c", "annotations": {"ray.io/overwrite-container-cmd": "true"}});
    json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec})
}

pub async fn until(cluster: &Cluster, object: &str, check: impl Fn(&Value) -> bool) -> Value {
    eventually(object, async || {
        let found = cluster.get(object).await?;
        ensure!(check(&found), "{found:#}");
        Ok(found)
    })
    .await
}

async fn pod_names(cluster: &Cluster) -> String {
    cluster.kubectl(&["get", "pods", "-o", "name"]).await.success()
}

#[tokio::test]
async fn no_edit_of_labels_costs_a_cluster_a_pod_or_its_service_the_head() {
    let cluster = Cluster::shared().await;
    cluster.apply(&sleeper().to_string()).await;
    let ready = until(&cluster, "raycluster/c", |it| it["status"]["state"] == "ready").await;
    let (head, pods) = (&ready["status"]["head"]["podName"], pod_names(&cluster).await);

    let template = json!({"metadata": {"labels": {"app.kubernetes.io/name": "second"}}});
    merge(&cluster, "raycluster/c", json!({"spec": {"headGroupSpec": {"template": template}}}))
        .await;
    until(&cluster, "service/c-head-svc", |it| {
        it["metadata"]["labels"]["app.kubernetes.io/name"] == "second"
    })
    .await;
    for pod in pods.lines() {
        let labels = cluster.get(pod).await.unwrap()["metadata"]["labels"].take();
        let other_role = if labels["ray.io/node-type"] == "head" { "worker" } else { "head" };
        for edit in [
            json!({"ray.io/cluster": null}),
            json!({"ray.io/cluster": "other"}),
            json!({"ray.io/node-type": other_role}),
        ] {
            merge(&cluster, pod, json!({"metadata": {"labels": edit}})).await;
            until(&cluster, pod, |it| it["metadata"]["labels"] == labels).await;
        }
    }
    until(&cluster, "raycluster/c", |it| it["status"]["state"] == "ready").await;
    until(&cluster, "endpointslices", |slices| {
        let endpoints = slices["items"][0]["endpoints"].as_array();
        endpoints.is_some_and(|all| all.len() == 1 && all[0]["targetRef"]["name"] == *head)
    })
    .await;
    assert_eq!(pod_names(&cluster).await, pods);
}

#[tokio::test]
async fn an_ingress_that_kuberay_made_changes_only_where_its_cluster_does() {
    let cluster = Cluster::shared().await;
    let mut file = sleeper();
    file["spec"]["suspend"] = true.into();
    file["spec"]["headGroupSpec"]["enableIngress"] = true.into();
    file["spec"]["headGroupSpec"]["template"]["spec"]["nodeSelector"] = json!({"pool": "none"});
    file["spec"]["workerGroupSpecs"] = json!([]);
    cluster.apply(&file.to_string()).await;
    let uid = cluster.get("raycluster/c").await.unwrap()["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "c", "uid": uid, "controller": true});
    let backend = json!({"service": {"name": "c-head-svc", "port": {"number": 8265}}});
    let path = json!({"path": "/c/(.*)", "pathType": "Exact", "backend": backend});
    let mut spec = json!({"ingressClassName": "inside", "rules": [{"http": {"paths": [path]}}]});
    let metadata = json!({"name": "c-head-ingress", "ownerReferences": [owner]});
    let ingress = json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata, "spec": spec});
    cluster.apply(&ingress.to_string()).await;

    let after = async |edit: Value, word: &str| {
        merge(&cluster, "raycluster/c", edit).await;
        let has_word = |it: &Value| {
            let applied = it["metadata"]["annotations"]["slipway.dev/applied"].as_str();
            applied.is_some_and(|applied| applied.contains(word))
        };
        until(&cluster, "ingress/c-head-ingress", has_word).await["spec"].take()
    };
    let options = |options| json!({"spec": {"headGroupSpec": {"ingressOptions": options}}});
    assert_eq!(after(json!({"spec": {"suspend": false}}), "rules").await, spec);
    assert_eq!(after(json!({"metadata": {"annotations": {"a": "noted"}}}), "noted").await, spec);
    spec["rules"][0]["host"] = "ray.test".into();
    assert_eq!(after(options(json!({"host": "ray.test"})), "ray.test").await, spec);
    spec["rules"][0]["http"]["paths"][0]["path"] = "/chosen".into();
    assert_eq!(after(options(json!({"path": "/chosen"})), "/chosen").await, spec);
}

#[tokio::test]
async fn an_unknown_manager_is_refused_by_the_crd_itself() {
    let cluster = Cluster::shared().await;
    for mut file in [sleeper(), manifest("a", Behaviour::Healthy)] {
        file["spec"]["managedBy"] = "example.com/other".into();
        let create = cluster.command(cluster.access.kubectl(), &["create", "-f", "-"]);
        let refusal = run(create, &file.to_string()).await;
        assert!(refusal.stderr.contains("spec.managedBy: Unsupported value"), "{refusal:?}");
    }
}

/// Ray's autoscaler fails without them, and KubeRay would take them for an edit of the service.
#[tokio::test]
async fn empty_start_parameters_are_added_to_a_cluster_and_not_to_a_service() {
    let cluster = Cluster::shared().await;
    for (file, spec, expected) in [
        (sleeper(), "/spec", Some(&json!({}))),
        (manifest("a", Behaviour::Healthy), "/spec/rayClusterConfig", None),
    ] {
        let create = ["create", "--dry-run=server", "-o", "json", "-f", "-"];
        let created =
            run(cluster.command(cluster.access.kubectl(), &create), &file.to_string()).await;
        let stored: Value = serde_json::from_str(&created.success()).unwrap();
        for group in ["headGroupSpec", "workerGroupSpecs/0"] {
            let group = stored.pointer(&format!("{spec}/{group}")).unwrap();
            assert_eq!(group.get("rayStartParams"), expected, "{stored:#}");
        }
    }
}

#[tokio::test]
async fn a_cluster_of_an_unknown_format_says_so_is_left_alone_and_can_be_deleted() {
    let cluster = Cluster::shared().await;
    let mut file = sleeper();
    file["metadata"]["annotations"]["slipway.dev/format"] = "2".into();
    file["metadata"]["finalizers"] = json!(["ray.io/gcs-ft-redis-cleanup-finalizer"]);
    cluster.apply(&file.to_string()).await;
    let is_aside = |it: &Value| it["status"]["conditions"][0]["type"] == "SetAside";
    let found = until(&cluster, "raycluster/c", is_aside).await;
    assert!(found["status"].to_string().contains("slipway.dev/format"), "{found}");
    assert_eq!(found["metadata"]["annotations"]["slipway.dev/format"], "2");
    assert_eq!(pod_names(&cluster).await, "");
    cluster.kubectl(&["delete", "raycluster/c", "--timeout=3m"]).await.success();
}
