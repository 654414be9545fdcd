//! Pods that outlive their job, or lose their labels, are still followed.

use anyhow::ensure;
use kube::ResourceExt;
use serde_json::json;
use slipway_client::{Outcome, Phase};
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, eventually};

use super::{FOREVER, endings, prints};

const UNTIL_TOLD: &str = "echo up; until [ -e /tmp/go ]; do sleep 0.2; done; echo done";

async fn tell(cluster: &Cluster, pod: &str) {
    cluster.kubectl(&["exec", pod, "--", "touch", "/tmp/go"]).await.success();
}

#[tokio::test]
async fn a_worker_gets_its_time_and_is_then_stopped_and_kept_for_its_log() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::new(Group::Kubeflow, Framework::XgBoost, "linger")
        .role("Master", 1, "Never", UNTIL_TOLD)
        .role("Worker", 1, "Never", &format!("echo up; {FOREVER}"));
    let job = job.create(&cluster).await;
    job.has_active(2).await;
    tell(&cluster, "linger-master-0").await;
    job.reaches(Phase::Succeeded).await;
    let conditions = job.status().await.unwrap().conditions;
    assert!(conditions.iter().any(|it| it.reason == "PodsFinishing"), "{conditions:#?}");

    job.patch(json!({"metadata": {"annotations": {"slipway.dev/finish-grace": "1s"}}})).await;
    eventually("the worker to be stopped", async || {
        let record = job.status().await?.slipway.unwrap_or_default();
        ensure!(endings(&record).last() == Some(&(Outcome::Stopped, "JobEnded")), "{record:#?}");
        ensure!(record.claim.is_none_or(|claim| claim.grant.is_none()), "it holds its grant");
        Ok(())
    })
    .await;
    prints(&cluster, "linger-worker-0", 1, "up").await;
}

#[tokio::test]
async fn an_evaluator_finishes_after_its_job_has() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::new(Group::Kubeflow, Framework::TensorFlow, "eval")
        .role("Chief", 1, "Never", "true")
        .role("Evaluator", 1, "Never", UNTIL_TOLD);
    job.policy("cleanPodPolicy", "Running").create(&cluster).await.reaches(Phase::Succeeded).await;
    prints(&cluster, "eval-evaluator-0", 1, "up").await;
    tell(&cluster, "eval-evaluator-0").await;
    assert!(cluster.log_of_succeeded("eval-evaluator-0").await.contains("done"));
}

#[tokio::test]
async fn a_running_pod_gets_its_labels_back_and_its_outcome_counts() {
    let cluster = Cluster::shared().await;
    let labels = ["job-name", "operator-name", "replica-type", "replica-index"];
    let job = JobManifest::workers("plain", 4, "Never", UNTIL_TOLD).create(&cluster).await;
    job.has_active(4).await;
    let before = job.pods().await.unwrap();
    for (pod, label) in before.iter().zip(labels) {
        let removal = format!("training.kubeflow.org/{label}-");
        cluster.kubectl(&["label", "pod", &pod.name_any(), &removal]).await.success();
    }
    for pod in &before {
        eventually("the labels to be back", async || {
            let now = cluster.pods().get(&pod.name_any()).await?;
            ensure!((now.uid(), now.labels()) == (pod.uid(), pod.labels()), "{:?}", now.metadata);
            Ok(())
        })
        .await;
        tell(&cluster, &pod.name_any()).await;
    }
    assert_eq!(
        endings(&job.reaches(Phase::Succeeded).await),
        [(Outcome::Succeeded, "Completed"); 4]
    );
}
