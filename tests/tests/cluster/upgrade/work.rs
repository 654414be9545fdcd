//! Work of each kind, which ends when the test says so.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::bento::{FileServer, Sample, request};
use slipway_tests::{Cluster, JobManifest, LiveJob, eventually};

/// Each replica runs `script`, in which `wait_for NAME` returns once [`raise`] has been called.
pub async fn job(
    cluster: &Cluster,
    (group, framework): (Group, Framework),
    name: &str,
    roles: &[&str],
    script: &str,
) -> LiveJob {
    let script = format!("wait_for() {{ until [ -e /flags/$1 ]; do sleep 0.5; done; }}; {script}");
    let mut job = JobManifest::new(group, framework, name).policy("cleanPodPolicy", "None");
    for role in roles {
        job = job.role(role, 1, "ExitCode", &script).pod(role, |pod| {
            let flags = json!({"path": cluster.access.shared_dir()});
            pod["volumes"] = json!([{"name": "flags", "hostPath": flags}]);
            pod["containers"][0]["volumeMounts"] =
                json!([{"name": "flags", "mountPath": "/flags"}]);
            pod["containers"][0]["resources"] = json!({"requests": {"cpu": "10m"}});
        });
    }
    job.json["metadata"]["labels"] = json!({"team": "vision"});
    job.create(cluster).await
}

pub fn raise(cluster: &Cluster, flag: &str) {
    std::fs::write(cluster.access.shared_dir().join(flag), "").unwrap();
}

/// It has room for one job at a time.
pub async fn queue(cluster: &Cluster) {
    let queue = json!({
        "apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "research"},
        "spec": {"namespaces": [cluster.namespace], "quota": {"cpu": "10m"}},
    });
    cluster.apply(&queue.to_string()).await;
    queue_has(cluster, 0, 0).await;
}

pub async fn queue_has(cluster: &Cluster, admitted: u32, waiting: u32) {
    eventually(&format!("{admitted} jobs to be admitted and {waiting} to wait"), async || {
        let status = cluster.get("queue/research").await?["status"].take();
        ensure!(status["admitted"] == admitted && status["waiting"] == waiting, "{status}");
        Ok(())
    })
    .await;
}

/// Requests an image of a bento under the name of its version, and returns the request's UID.
pub async fn build(cluster: &Cluster, file_server: &FileServer, bento: &Sample) -> String {
    let name = bento.tag.split_once(':').unwrap().1;
    cluster.apply(&request(name, file_server.offer(bento)).to_string()).await;
    let request = cluster.get(&format!("bentorequest/{name}")).await.unwrap();
    request["metadata"]["uid"].as_str().unwrap().to_owned()
}

/// A RayCluster of one head, which only sleeps.
pub async fn ray_cluster(cluster: &Cluster) {
    let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 5, "timeoutSeconds": 60});
    let container = json!({
        "name": "ray", "image": "busybox", "command": ["sleep", "100000"],
        "livenessProbe": probe, "readinessProbe": probe,
    });
    let manifest = json!({
        "apiVersion": "ray.io/v1", "kind": "RayCluster",
        "metadata": {"name": "idle", "annotations": {"ray.io/overwrite-container-cmd": "true"}},
        "spec": {
            "rayVersion": "2.61.0",
            "headGroupSpec": {"template": {"spec": {"containers": [container]}}},
        },
    });
    cluster.apply(&manifest.to_string()).await;
    ray_cluster_is_ready(cluster).await;
}

/// Waits until its latest edit has been seen, too.
pub async fn ray_cluster_is_ready(cluster: &Cluster) {
    eventually("the RayCluster to be ready", async || {
        let object: Value = cluster.get("raycluster/idle").await?;
        let (status, generation) = (&object["status"], &object["metadata"]["generation"]);
        ensure!(
            status["state"] == "ready" && status["observedGeneration"] == *generation,
            "{status}"
        );
        Ok(())
    })
    .await;
}
