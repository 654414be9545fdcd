//! Two teams with every kind of work, on real nodes, beside an independent watch of pods.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::bento::{FileServer, Sample, request};
use slipway_tests::{Cluster, Options, PodWatch, Private, WatchedPod, eventually, fleet};
use sqlx::PgPool;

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
        "RayService" => {
            json!({"rayClusterConfig": cluster, "serveConfigV2": "applications: [{name: a, import_path: a.b}]"})
        }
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

    // A build waits too, and gets the JobSet's quota.
    let files = FileServer::start(&b);
    let mut spec = files.offer(&Sample::new("model").running("sleep 600"));
    spec["imageBuilderContainerResources"] = json!({"limits": {NVIDIA: "1"}});
    uses(&b, "4", 0).await;
    b.apply(&request("image", spec).to_string()).await;
    is_listed(&b, "image", &["BentoRequest", "Queued"]).await;
    b.kubectl(&["delete", "jobset/set"]).await.success();
    eventually("the build pod to get a node", async || {
        let is_bound =
            |pod: &WatchedPod| pod.name.contains("image-builder") && pod.bound_at.is_some();
        ensure!(watch.pods().iter().any(is_bound));
        Ok(())
    })
    .await;

    // The victims run again. The Job could not, had its preemption counted as a failure.
    b.kubectl(&["delete", "bentorequest/image", "leaderworkerset/llm", "rayjob/tune"])
        .await
        .success();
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
    tokio::join!(uses(&a, "0", 0), uses(&b, "0", 0));

    assert_eq!(watch.peak(&[&a.namespace, &b.namespace]), 8);
    assert_eq!(watch.peak(&[&b.namespace]), 4);
    let watched = Vec::from_iter(watch.pods().into_iter().filter(|pod| pod.bound_at.is_some()));
    assert!(watched.len() >= 18, "{watched:#?}");
    agrees_with_usage(&a, &watched).await;
}

async fn agrees_with_usage(cluster: &Cluster, watched: &[WatchedPod]) {
    let database = PgPool::connect(&cluster.access.database_url).await.unwrap();
    let charged: BTreeMap<String, f64> = eventually("every charge to have ended", async || {
        let sql = "SELECT pod_uid, sum(seconds) FROM slipway_usage GROUP BY 1 HAVING count(*) = count(ended_at)";
        let rows = sqlx::query_as::<_, (String, f64)>(sql).fetch_all(&database).await?;
        ensure!(rows.len() == watched.len(), "{rows:#?} against {watched:#?}");
        Ok(rows.into_iter().collect())
    })
    .await;
    let mut total = 0.0;
    let mut worst = 0.0_f64;
    for pod in watched {
        let seconds = pod.ended_at.unwrap().duration_since(pod.bound_at.unwrap()).as_secs_f64();
        let error = (charged[&pod.uid] - seconds).abs();
        assert!(error <= 1.0, "charged for {} s: {pod:?}", charged[&pod.uid]);
        worst = worst.max(error);
        total += charged[&pod.uid] * pod.amount as f64;
    }
    eprintln!("{} pods, whose charges are at most {worst:.3} s from the watch", watched.len());

    let usage = cluster.slipway(&["usage", "-A", "--by", "job,user", "-o", "json"]).await.success();
    let usage: Value = serde_json::from_str(&usage).unwrap();
    let rows = Vec::from_iter(
        usage["items"].as_array().unwrap().iter().filter(|it| it["resource"] == NVIDIA),
    );
    let hours: f64 = rows.iter().map(|row| row["hours"].as_f64().unwrap()).sum();
    assert!((hours * 3600.0 - total).abs() < 0.1, "{total} s against {usage:#}");
    let term = |row: &Value, term: &str| row["group"][term].as_str().unwrap().to_owned();
    let mut kinds = Vec::from_iter(
        rows.iter().map(|row| term(row, "job").split('/').nth(1).unwrap().to_owned()),
    );
    kinds.sort();
    kinds.dedup();
    assert_eq!(
        kinds.join(" "),
        "BentoRequest Deployment JAXJob Job JobSet LeaderWorkerSet Notebook Pod PodGroup RayCluster RayJob RayService"
    );
    let unknown = Vec::from_iter(
        rows.iter().filter(|row| term(row, "user").is_empty()).map(|row| term(row, "job")),
    );
    assert_eq!(unknown, Vec::<String>::new());
}
