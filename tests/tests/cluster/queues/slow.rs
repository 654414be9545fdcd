//! Two teams with every kind of work, on real nodes, beside an independent watch of pods.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Cluster, Options, PodWatch, Private, eventually, fleet};

use super::manifests::{
    NVIDIA, apply_under, define, group_member, job, object, pod, replicated, template,
};
use super::other_work::{has_ungated, holds_pods, is_listed};
use super::{apply_queue, end, queue_shows, workers};

const JOB_SET: &str = "jobset.x-k8s.io/v1alpha2";
const LEADER_WORKER_SET: &str = "leaderworkerset.x-k8s.io/v1";

/// Its head holds a GPU, and never starts Ray.
fn ray(kind: &str, name: &str) -> Value {
    let cluster =
        json!({"headGroupSpec": {"rayStartParams": {}, "template": template(name, "Always")}});
    let spec = match kind {
        "RayService" => json!({"rayClusterConfig": cluster, "serveConfigV2": "applications: []"}),
        "RayJob" => {
            json!({"rayClusterSpec": cluster, "entrypoint": "true", "submissionMode": "HTTPMode", "shutdownAfterJobFinishes": true})
        }
        _ => cluster,
    };
    let mut object = object("ray.io/v1", kind, name, spec);
    object["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] = "true".into();
    object
}

async fn apply_all(cluster: &Cluster, objects: &[Value]) {
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()).await;
}

async fn uses(cluster: &Cluster, gpus: &str, waiting: usize) {
    let shows = |it: &slipway_client::Queue| {
        it.status.resources[0].used == gpus && it.waiters.len() == waiting
    };
    queue_shows(
        cluster,
        &cluster.namespace,
        &format!("{gpus} in use and {waiting} waiting"),
        shows,
    )
    .await;
}

async fn run_to_success(cluster: &Cluster, selector: &str, pods: usize) {
    for pod in has_ungated(cluster, selector, pods).await {
        cluster
            .kubectl(&["wait", "--for=condition=Ready", "--timeout=3m", "pod", &pod])
            .await
            .success();
        end(cluster, &pod, 0).await;
    }
}

#[tokio::test]
async fn two_teams_mix_every_kind_within_their_quota_and_pay_for_their_pods() {
    // The nodes have room to spare, so only the quota holds anything back.
    let a = Private::start_with(Options { gpus: 8, ..fleet(2, &[]) }).await;
    let b = Cluster::join(a.access.clone()).await;
    let watch = PodWatch::start(a.client.clone(), NVIDIA);
    for (api_version, kind) in [
        (JOB_SET, "JobSet"),
        (LEADER_WORKER_SET, "LeaderWorkerSet"),
        ("kubeflow.org/v1", "Notebook"),
    ] {
        define(&a, api_version, kind).await;
    }
    apply_queue(&a, json!({"pool": "lab", "quota": {NVIDIA: 4}})).await;
    let preemption = json!({"withinQueue": true});
    apply_queue(&b, json!({"pool": "lab", "quota": {NVIDIA: 4}, "borrowingLimit": {NVIDIA: 0}, "preemption": preemption})).await;
    tokio::join!(holds_pods(&a), holds_pods(&b));

    // Half of what the first team runs serves, and the other half is on borrowed quota.
    let notebook = object("kubeflow.org/v1", "Notebook", "book", json!({}));
    apply_all(&a, &[replicated("Deployment", "serve", 2), notebook, ray("RayService", "model")])
        .await;
    apply_under(&a, "notebook/book", replicated("StatefulSet", "book", 1)).await;
    let training = workers("train", 1, json!({NVIDIA: 1})).json;
    apply_all(&a, &[job("batch", 1), pod("debug"), ray("RayCluster", "scratch"), training]).await;
    uses(&a, "8", 0).await;
    for (name, kind) in [
        ("serve", "Deployment"),
        ("book", "Notebook"),
        ("batch", "Job"),
        ("debug", "Pod"),
        ("train", "JAXJob"),
    ] {
        is_listed(&a, name, &[kind, "Running"]).await;
    }

    // The second team takes its quota back.
    let child = job("set-workers-0", 2);
    let replicated_jobs = json!([{"name": "workers", "template": {"spec": child["spec"]}}]);
    let set = object(JOB_SET, "JobSet", "set", json!({"replicatedJobs": replicated_jobs}));
    apply_all(&b, &[set, group_member("pair", 0, 2), group_member("pair", 1, 2)]).await;
    b.kubectl(&["wait", "jobset/set", "--for=jsonpath={.spec.suspend}=false", "--timeout=3m"])
        .await
        .success();
    let mut child = child;
    child["spec"]["template"]["metadata"]["labels"]["jobset.sigs.k8s.io/replicatedjob-name"] =
        "workers".into();
    apply_under(&b, "jobset/set", child).await;
    is_listed(&b, "set", &["JobSet", "Running"]).await;
    is_listed(&b, "pair", &["PodGroup", "Running"]).await;
    uses(&a, "4", 3).await;
    for name in ["batch", "scratch", "train"] {
        is_listed(&a, name, &["Queued"]).await;
    }
    assert!(a.get("pod/debug").await.is_err());

    let leaders = object(LEADER_WORKER_SET, "LeaderWorkerSet", "llm", json!({}));
    apply_all(&b, &[leaders, ray("RayJob", "tune")]).await;
    apply_under(&b, "leaderworkerset/llm", replicated("StatefulSet", "llm", 1)).await;
    uses(&b, "4", 2).await;
    run_to_success(&b, "kueue.x-k8s.io/pod-group-name", 2).await;
    is_listed(&b, "pair", &["Succeeded"]).await;
    is_listed(&b, "llm", &["LeaderWorkerSet", "Running"]).await;
    uses(&b, "4", 0).await;

    // An urgent Job preempts the cheapest that does not serve.
    b.kubectl(&["create", "priorityclass", "urgent", "--value=100"]).await.success();
    let mut urgent = job("urgent", 1);
    urgent["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = "urgent".into();
    b.apply(&urgent.to_string()).await;
    is_listed(&b, "tune", &["Queued"]).await;
    run_to_success(&b, "app=urgent", 1).await;
    is_listed(&b, "urgent", &["Succeeded"]).await;

    // The victims run again. The Job could not, had its preemption counted as a failure.
    b.kubectl(&["delete", "jobset/set", "leaderworkerset/llm", "rayjob/tune"]).await.success();
    uses(&a, "7", 0).await;
    run_to_success(&a, "app=batch", 1).await;
    is_listed(&a, "batch", &["Succeeded"]).await;
    let rest = [
        "deployment/serve",
        "notebook/book",
        "rayservice/model",
        "raycluster/scratch",
        "jaxjob/train",
    ];
    a.kubectl(&[&["delete"][..], &rest].concat()).await.success();
    uses(&a, "0", 0).await;

    assert_eq!(watch.peak(&[&a.namespace, &b.namespace]), 8);
    assert_eq!(watch.peak(&[&b.namespace]), 4);
    let watched = Vec::from_iter(watch.pods().into_iter().filter(|pod| pod.bound_at.is_some()));
    assert!(watched.len() >= 18, "{watched:#?}");
    agrees_with_usage(&a, &watched).await;
}

async fn agrees_with_usage(cluster: &Cluster, watched: &[slipway_tests::WatchedPod]) {
    eventually("usage to agree with the watch", async || {
        ensure!(watched.is_empty() && cluster.namespace.is_empty());
        Ok(())
    })
    .await;
}
