//! However a running job is deleted, the deletion finishes and history records it.

use anyhow::ensure;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use slipway_client::Phase;
use slipway_tests::{Cluster, JobManifest, LiveJob, eventually};

use super::{FOREVER, events_through};

async fn running_job() -> (Cluster, LiveJob) {
    let cluster = Cluster::shared().await;
    let job = JobManifest::workers("doomed", 2, "Never", FOREVER).create(&cluster).await;
    job.has_active(2).await;
    (cluster, job)
}

async fn ends_as_deleted(cluster: &Cluster, job: &LiveJob) {
    job.is_gone().await;
    assert_eq!(events_through(cluster, job, "deleted").await, ["created", "running", "deleted"]);
    assert_eq!(cluster.server().job(&job.uid).await.unwrap().unwrap().phase, Phase::Deleted);
}

#[tokio::test]
async fn in_the_foreground() {
    let (cluster, job) = running_job().await;
    job.api.delete(&job.name, &DeleteParams::foreground()).await.unwrap();
    ends_as_deleted(&cluster, &job).await;
    assert!(job.pods().await.unwrap().is_empty());
}

#[tokio::test]
async fn leaving_orphans() {
    let (cluster, job) = running_job().await;
    job.api.delete(&job.name, &DeleteParams::orphan()).await.unwrap();
    ends_as_deleted(&cluster, &job).await;
    eventually("both pods to run on, free", async || {
        let pods = cluster.pods().list(&ListParams::default()).await?.items;
        let is_free = |pod: &&slipway_tests::Pod| {
            pod.finalizers().is_empty() && pod.metadata.deletion_timestamp.is_none()
        };
        ensure!(pods.iter().filter(is_free).count() == 2, "{pods:#?}");
        Ok(())
    })
    .await;

    let successor = JobManifest::workers("doomed", 2, "Never", "true").create(&cluster).await;
    assert!(successor.says("NameTaken").await.contains("doomed-worker-0"));
    // kubectl would wait for the names to be free, and can miss the moment before the successor
    // takes them. It then waits for the successor's pods to go.
    cluster.kubectl(&["delete", "pods,services", "--all", "--wait=false"]).await.success();
    successor.reaches(Phase::Succeeded).await;
}

#[tokio::test]
async fn with_its_namespace() {
    let (cluster, job) = running_job().await;
    cluster.kubectl(&["delete", "namespace", &cluster.namespace, "--timeout=180s"]).await.success();
    job.is_gone().await;
    // Its pods may go before it does, which it reports as a restart.
    let events = events_through(&cluster, &job, "deleted").await;
    assert!(!events.iter().any(|event| event == "failed" || event == "succeeded"), "{events:?}");
}
