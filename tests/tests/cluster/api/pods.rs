//! Replicas, live logs and rights, of real pods.

use serde_json::{Value, json};
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::bento::{FileServer, Root, Sample, request};
use slipway_tests::ray::{self, Behaviour};
use slipway_tests::{Cluster, JobManifest};

use super::{Caller, each, uid_of};

const JOBS: &str = "jaxjobs.kubeflow.org";

fn init_container(script: &str) -> Value {
    json!([{"name": "fetch", "image": "busybox", "command": ["sh", "-c", script]}])
}

#[tokio::test]
async fn each_replica_has_a_row_and_each_container_a_log_for_those_who_may_read_them() {
    let cluster = Cluster::shared().await;
    let admin = Caller::administrator(&cluster, &cluster.access.url);
    let job = JobManifest::workers("j", 9, "Never", "seq 1500; sleep 900")
        .pod("Worker", |pod| pod["initContainers"] = init_container("echo fetched"));
    let job = job.create(&cluster).await;
    let at = |route: &str| format!("jobs/{}/{route}", job.uid);

    let all_run = |all: &[Value]| all.iter().filter(|it| it["state"] == "Running").count() == 9;
    let first = admin.page(&at("replicas"), all_run).await["items"][0].take();
    assert_eq!((&first["role"], &first["pod"]), (&json!("Worker"), &json!("j-worker-0")));
    assert_eq!((&first["attempt"], &first["initContainers"]), (&json!(1), &json!(["fetch"])));
    assert!(first["node"].is_string() && first["startedAt"].is_string(), "{first}");
    let token = admin.ok(&at("replicas?pageSize=7")).await["nextPageToken"].take();
    let rest = admin.ok(&at(&format!("replicas?pageToken={}", token.as_str().unwrap()))).await;
    assert_eq!(each(&rest["items"], "/pod"), ["j-worker-7", "j-worker-8"]);

    let token = admin.page(&at("logs"), |all| all.len() == 8).await["nextPageToken"].take();
    let rest = admin.ok(&at(&format!("logs?pageToken={}", token.as_str().unwrap()))).await;
    assert_eq!(
        (each(&rest["items"], "/pod"), rest.get("nextPageToken")),
        (vec!["j-worker-8"], None)
    );
    let has_all = |all: &[Value]| all.len() == 2 && all[1]["text"].to_string().contains("1500");
    let logs = admin.page(&at("logs?pod=j-worker-8"), has_all).await["items"].take();
    assert_eq!(
        (each(&logs, "/container"), &logs[0]["text"]),
        (vec!["fetch", "jax"], &json!("fetched\n"))
    );
    assert!(logs[1]["head"].as_str().unwrap().starts_with("1\n2\n"), "{}", logs[1]["head"]);
    for nothing in ["pod=other", "pod=j-worker-0&container=other", "pod=..%2F..%2Fsecrets"] {
        assert_eq!(admin.ok(&at(&format!("logs?{nothing}"))).await["items"], json!([]));
    }

    let reader = admin.with_role(&cluster, "reader", "get", JOBS).await;
    let watcher = admin.with_role(&cluster, "watcher", "get,list", &format!("{JOBS},pods")).await;
    let owner = format!("{JOBS},pods/log");
    let owner = admin.with_role(&cluster, "owner", "get,create,patch,delete", &owner).await;
    for (caller, replicas, logs, may) in
        [(&watcher, 200, 403, false), (&reader, 403, 403, false), (&owner, 403, 200, true)]
    {
        assert_eq!(caller.get(&at("replicas")).await.0, replicas);
        assert_eq!(caller.get(&at("logs")).await.0, logs);
        let rights = json!({"suspend": may, "delete": may, "rerun": may, "logs": may});
        assert_eq!(caller.ok(&at("rights")).await, rights);
    }

    job.patch(json!({"spec": {"runPolicy": {"suspend": true}}})).await;
    admin.page(&at("replicas"), <[Value]>::is_empty).await;
}

#[tokio::test]
async fn a_worker_that_was_stopped_when_its_job_ended_has_neither_failed_nor_succeeded() {
    let cluster = Cluster::shared().await;
    let admin = Caller::administrator(&cluster, &cluster.access.url);
    let job = JobManifest::new(Group::Kubeflow, Framework::PyTorch, "j")
        .role("Master", 1, "Never", "until [ -e /go ]; do sleep 0.2; done")
        .role("Worker", 1, "Never", "sleep 900")
        .annotation("slipway.dev/finish-grace", "1s");
    let uid = job.create(&cluster).await.uid;
    let path = format!("jobs/{uid}/replicas");
    admin.page(&path, |all| each(&json!(all), "/state") == ["Running", "Running"]).await;
    cluster.kubectl(&["exec", "j-master-0", "--", "touch", "/go"]).await;
    admin.page(&path, |all| each(&json!(all), "/state") == ["Succeeded", "Stopped"]).await;
}

#[tokio::test]
async fn every_ray_kind_shows_why_its_head_is_stuck_and_what_its_init_container_said() {
    let cluster = Cluster::shared().await;
    let admin = Caller::administrator(&cluster, &cluster.access.url);
    let mut service = ray::manifest("s", Behaviour::Healthy);
    let spec = &mut service["spec"]["rayClusterConfig"];
    spec["workerGroupSpecs"] = json!([]);
    let head = &mut spec["headGroupSpec"]["template"]["spec"];
    head["initContainers"] = init_container("echo fetched");
    head["containers"][0]["imagePullPolicy"] = "Never".into();
    let mut job = ray::job_manifest("j", "HTTPMode", "true");
    job["spec"]["rayClusterSpec"] = spec.clone();
    // It has a name that one of the service's clusters could have.
    let metadata = json!({"name": "s-abcde"});
    let bare = json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec});
    cluster.apply(&format!("{service}\n{job}\n{bare}")).await;

    for object in ["raycluster/s-abcde", "rayservice/s", "rayjob/j"] {
        let uid = uid_of(&cluster, object).await;
        let is_stuck = |all: &[Value]| all.len() == 1 && all[0]["reason"] == "ErrImageNeverPull";
        let head = admin.page(&format!("jobs/{uid}/replicas"), is_stuck).await["items"][0].take();
        assert_eq!((&head["role"], &head["state"]), (&json!("head"), &json!("Starting")));
        assert!(head["advice"].as_str().unwrap().contains("image's name"), "{head}");
        let logs = admin.ok(&format!("jobs/{uid}/logs")).await;
        assert_eq!(each(&logs["items"], "/text"), ["fetched\n"], "{object}");
    }
}

#[tokio::test]
async fn a_running_build_has_a_replica_and_a_live_log() {
    let cluster = Cluster::shared().await;
    let admin = Caller::administrator(&cluster, &cluster.access.url);
    cluster.provide_root(&Root::BUILDAH).await;
    let files = FileServer::start(&cluster);
    let spec = files.offer(&Sample::new("v1").running("echo step-$((6 * 7)); sleep 900"));
    cluster.apply(&request("v1", spec).to_string()).await;
    let uid = uid_of(&cluster, "bentorequest/v1").await;
    let has_step = |all: &[Value]| all.iter().any(|it| it["text"].to_string().contains("step-42"));
    admin.page(&format!("jobs/{uid}/logs"), has_step).await;
    let replicas = admin.ok(&format!("jobs/{uid}/replicas")).await;
    assert_eq!(each(&replicas["items"], "/state"), ["Running"]);
    cluster.kubectl(&["delete", "bentorequest/v1", "--wait=false"]).await.success();
}
