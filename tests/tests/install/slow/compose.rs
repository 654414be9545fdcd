//! The compose file's containers, run as pods: the same images, commands, variables, users,
//! mounts, host names and health checks, and no service account.

use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_tests::{Cluster, JobManifest, Private, Shape, run};

use super::images;
use crate::history::{LIFE, assert_recorded};
use crate::tools::{SERVICES, items, tool};

async fn config(kubeconfig: &str, profile: &str) -> serde_json::Map<String, Value> {
    let mut compose = tool("docker-compose", &["config", "--format=json"]).await;
    compose.env_clear().env("SLIPWAY_KUBECONFIG", kubeconfig).env("COMPOSE_PROFILES", profile);
    let config: Value = serde_json::from_str(&run(compose, "").await.success()).unwrap();
    config["services"].as_object().unwrap().clone()
}

async fn start(cluster: &Cluster, name: &str, service: &Value) {
    let (mut volumes, mut mounts, mut files) = (Vec::new(), Vec::new(), json!({}));
    for (index, volume) in items(&service["volumes"]).iter().enumerate() {
        let id = format!("v{index}");
        if volume["type"] == "bind" {
            files[&id] =
                std::fs::read_to_string(volume["source"].as_str().unwrap()).unwrap().into();
            volumes.push(json!({"name": id, "configMap": {"name": name}}));
            mounts.push(json!({"name": id, "mountPath": volume["target"], "subPath": id}));
        } else {
            volumes.push(json!({"name": id, "emptyDir": {}}));
            mounts.push(json!({"name": id, "mountPath": volume["target"]}));
        }
    }
    let variables =
        service["environment"].as_object().unwrap().iter().filter(|(_, value)| !value.is_null());
    let user = service["user"].as_str().map(|user| user.parse::<u32>().unwrap());
    let container = json!({
        "name": name, "image": service["image"],
        "command": service["entrypoint"], "args": service["command"],
        "env": Vec::from_iter(variables.map(|(name, value)| json!({"name": name, "value": value}))),
        "securityContext": {"runAsUser": user, "capabilities": {"drop": service["cap_drop"]}},
        "readinessProbe": {"exec": {"command": items(&service["healthcheck"]["test"])[1..]}, "timeoutSeconds": 9},
        "volumeMounts": mounts,
    });
    let spec = json!({
        "containers": [container], "volumes": volumes,
        "automountServiceAccountToken": false, "enableServiceLinks": false,
    });
    let metadata = json!({"name": name, "labels": {"compose": name}});
    let host = json!({"clusterIP": "None", "selector": {"compose": name}});
    for (kind, field, content) in
        [("ConfigMap", "data", files), ("Service", "spec", host), ("Pod", "spec", spec)]
    {
        cluster
            .apply(
                &json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: content})
                    .to_string(),
            )
            .await;
    }
}

#[tokio::test]
async fn each_container_runs_as_the_file_says_and_a_job_goes_through() {
    let cluster = Private::start(Shape::Node).await;
    images::provide(&cluster).await;
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let text = std::fs::read_to_string(&cluster.access.kubeconfig).unwrap();
    std::fs::write(&kubeconfig, text.replace("127.0.0.1", "10.200.0.2")).unwrap();
    let kubeconfig = kubeconfig.path().to_str().unwrap();

    let all = config(kubeconfig, "monitoring").await;
    let services = config(kubeconfig, "").await;
    assert_eq!((services.len(), all.len()), (SERVICES.len() + 2, SERVICES.len() + 5));
    for (name, service) in &all {
        assert!(
            items(&service["ports"]).iter().all(|port| port["host_ip"] == "127.0.0.1"),
            "{name}"
        );
        assert!(service["healthcheck"]["test"].is_array(), "{name}");
    }

    for names in [&["nats", "postgres"], SERVICES] {
        for name in names {
            start(&cluster, name, &services[*name]).await;
        }
        cluster
            .kubectl(&["wait", "pods", "--all", "--for=condition=Ready", "--timeout=6m"])
            .await
            .success();
    }
    let published = format!("{}:8080", cluster.access.url.rsplit(':').next().unwrap());
    let forward =
        cluster.command(cluster.access.kubectl(), &["port-forward", "pod/server", &published]);
    cluster.sandbox.spawn("port-forward", &forward).unwrap();
    let job = JobManifest::workers("a", 2, "Never", "true").create(&cluster).await;
    job.reaches(Phase::Succeeded).await;
    assert_recorded(&cluster, &job.uid, &LIFE).await;
}
