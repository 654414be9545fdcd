//! However a running job is deleted, history keeps its attempts and the ends of its logs.

use anyhow::ensure;
use kube::api::DeleteParams;
use slipway_client::LogFilter;
use slipway_resources::kinds::{Framework, Group};
use slipway_resources::lifecycle::{Attempt, Outcome};
use slipway_tests::{Cluster, JobManifest, LiveJob, eventually};

const TALKS: &str = "echo step of $(hostname); sleep 900";

async fn talking_job() -> (Cluster, LiveJob) {
    let cluster = Cluster::shared().await;
    let job = JobManifest::workers("doomed", 2, "Never", TALKS).create(&cluster).await;
    job.has_active(2).await;
    has_logs(&cluster, &job, true).await;
    (cluster, job)
}

async fn has_logs(cluster: &Cluster, job: &LiveJob, live: bool) {
    eventually("both replicas' logs", async || {
        let logs = cluster.server().logs(&job.uid, &LogFilter::default()).await?;
        let whole = logs.iter().filter(|log| log.text == format!("step of {}\n", log.pod));
        ensure!(whole.filter(|log| log.live == live).count() == 2, "{logs:?}");
        Ok(())
    })
    .await;
}

async fn kept_attempts(cluster: &Cluster, job: &LiveJob) -> Vec<Attempt> {
    job.is_gone().await;
    has_logs(cluster, job, false).await;
    eventually("both replicas' attempts", async || {
        let attempts = cluster.server().attempts(&job.uid).await?;
        let ran = attempts.iter().filter(|it| it.number == 1 && it.started_at.is_some());
        ensure!(ran.count() == 2 && attempts.len() == 2, "{attempts:?}");
        Ok(attempts)
    })
    .await
}

#[tokio::test]
async fn in_the_background_in_the_foreground_or_leaving_orphans() {
    let delete = async |how: DeleteParams| {
        let (cluster, job) = talking_job().await;
        job.api.delete(&job.name, &how).await.unwrap();
        for attempt in kept_attempts(&cluster, &job).await {
            assert_eq!((attempt.outcome, &*attempt.reason), (Outcome::Stopped, "JobDeleted"));
        }
    };
    tokio::join!(
        delete(DeleteParams::background()),
        delete(DeleteParams::foreground()),
        delete(DeleteParams::orphan())
    );
}

#[tokio::test]
async fn with_its_namespace() {
    let (cluster, job) = talking_job().await;
    cluster.kubectl(&["delete", "namespace", &cluster.namespace, "--wait=false"]).await.success();
    for attempt in kept_attempts(&cluster, &job).await {
        assert_eq!((attempt.outcome, &*attempt.reason), (Outcome::Stopped, "JobDeleted"));
    }
}

#[tokio::test]
async fn by_its_time_to_live_while_a_worker_runs_on() {
    let cluster = Cluster::shared().await;
    let leads = "echo step of $(hostname); until [ -e /go ]; do sleep 0.2; done";
    let job = JobManifest::new(Group::Kubeflow, Framework::PyTorch, "short")
        .role("Master", 1, "Never", leads)
        .role("Worker", 1, "Never", TALKS)
        .policy("cleanPodPolicy", "None")
        .policy("ttlSecondsAfterFinished", 0);
    let job = job.create(&cluster).await;
    has_logs(&cluster, &job, true).await;
    job.has_active(2).await;
    cluster.kubectl(&["exec", "short-master-0", "--", "touch", "/go"]).await;
    let attempts = kept_attempts(&cluster, &job).await;
    assert_eq!([attempts[0].outcome, attempts[1].outcome], [Outcome::Succeeded, Outcome::Stopped]);
}
