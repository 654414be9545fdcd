//! Work that waits for other work: `slipway.dev/after`.

use anyhow::ensure;
use serde_json::json;
use slipway_client::Phase;
use slipway_resources::after::AFTER;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::ray::{self, Behaviour, LiveRayJob, LiveService};
use slipway_tests::{Cluster, JobManifest, Private, Shape, Signal, eventually};

const WAITING: &str = "WaitingForPredecessor";

fn job(name: &str, script: &str, after: &str) -> JobManifest {
    JobManifest::workers(name, 1, "Never", script).annotation(AFTER, after)
}

#[tokio::test]
async fn a_chain_runs_in_order_whatever_order_it_was_submitted_in() {
    let cluster = Cluster::shared().await;
    let second = job("second", "echo $SLIPWAY_JOB_UID", "first").create(&cluster).await;
    assert!(second.says(WAITING).await.contains("first, which is not in this namespace"));
    let first = JobManifest::new(Group::KubeDl, Framework::TensorFlow, "first");
    let first = first.role("Worker", 1, "Never", "true").annotation("slipway.dev/suspend", "true");
    let first = first.create(&cluster).await;
    let waiting = second.until("to find it", |it| it.after.is_some()).await;
    assert_eq!(waiting.message, "Waiting for TFJob first to succeed.");
    assert_eq!((waiting.phase, waiting.claim), (Phase::Pending, None));
    assert_eq!(second.pods().await.unwrap(), []);

    first.patch(json!({"metadata": {"annotations": {"slipway.dev/suspend": null}}})).await;
    assert_eq!(second.reaches(Phase::Succeeded).await.after.unwrap().uid, first.uid);
    assert_eq!(cluster.log_of_succeeded("second-worker-0").await.trim(), second.uid);
}

#[tokio::test]
async fn a_failure_fails_all_that_comes_after_it_with_its_cause() {
    let cluster = Cluster::shared().await;
    let mut ray_job = ray::job_manifest("tune", "HTTPMode", "true");
    ray_job["metadata"]["annotations"][AFTER] = "JAXJob/evaluate".into();
    let ray_job = LiveRayJob::create(&cluster, ray_job).await;
    let mut service = ray::manifest("serve", Behaviour::Healthy);
    service["metadata"]["annotations"][AFTER] = "tune".into();
    let service = LiveService::create(&cluster, service).await;
    let evaluate = job("evaluate", "true", "train").create(&cluster).await;
    tokio::join!(ray_job.says(WAITING), service.says(WAITING), evaluate.says(WAITING));
    job("train", "echo hush; exit 3", "").create(&cluster).await;

    let failed = evaluate.reaches(Phase::Failed).await;
    assert_eq!(failed.reason, "PredecessorFailed");
    assert_eq!(ray_job.reaches(Phase::Failed).await.1.reason, "PredecessorFailed");
    let message = service.says("PredecessorFailed").await;
    for words in ["after RayJob tune", "after JAXJob train", "exited with code 3"] {
        assert!(message.contains(words) && !message.contains("hush"), "{message}");
    }
    let made = cluster.kubectl(&["get", "pods,rayclusters", "-o", "name"]).await.success();
    assert_eq!(made.trim(), "pod/train-worker-0");
}

#[tokio::test]
async fn a_cycle_is_refused_and_deleting_a_predecessor_fails_what_waits_for_it() {
    let cluster = Cluster::shared().await;
    let own = cluster
        .slipway_with_input(&["submit", "-f", "-"], &job("a", "true", "a").json.to_string())
        .await;
    assert!(own.code != Some(0) && own.stderr.contains("is a cycle"), "{own:?}");
    let mut members = Vec::new();
    for (name, after) in [("a", "b"), ("b", "c"), ("c", "a")] {
        members.push(job(name, "true", after).create(&cluster).await);
    }
    for member in members {
        let message = member.reaches(Phase::Failed).await.message;
        assert!(message.contains("makes a cycle: JAXJob"), "{message}");
    }

    job("never", "true", "nothing").create(&cluster).await;
    let waiter = job("waiter", "true", "never").create(&cluster).await;
    waiter.until("to find it", |it| it.after.is_some()).await;
    cluster.kubectl(&["delete", "jaxjob", "never"]).await.success();
    assert!(
        waiter.reaches(Phase::Failed).await.message.contains("JAXJob never, which was deleted")
    );
}

#[tokio::test]
async fn work_starts_after_a_success_that_was_deleted_while_its_reconciler_was_away() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let (_training, _status, ray) = tokio::join!(
        cluster.serve("training", &[]),
        cluster.serve("status", &[]),
        cluster.serve("ray", &[])
    );
    let train =
        job("train", "true", "").policy("ttlSecondsAfterFinished", 0).create(&cluster).await;
    let create = async |name| {
        let mut service = ray::manifest(name, Behaviour::Healthy);
        service["metadata"]["annotations"][AFTER] = "train".into();
        LiveService::create(&cluster, service).await
    };
    let early = create("early").await;
    early.until("to find it", |it| it.slipway.iter().any(|it| it.after.is_some())).await;
    train.has_pods(&["worker-0"]).await;
    ray.stop(Signal::TERM).await;
    let state = json!({"terminated": {"exitCode": 0, "finishedAt": jiff::Timestamp::now().strftime("%FT%TZ").to_string()}});
    let container = json!({"name": "jax", "image": "busybox", "imageID": "", "ready": false, "restartCount": 0, "state": state});
    let ended =
        json!({"status": {"phase": "Succeeded", "containerStatuses": [container]}}).to_string();
    let patch =
        ["patch", "pod", "train-worker-0", "--subresource=status", "--type=merge", "-p", &ended];
    cluster.kubectl(&patch).await.success();
    train.is_gone().await;

    let late = create("late").await;
    let _ray = cluster.serve("ray", &[]).await;
    for service in [early, late] {
        eventually("the service to start", async || {
            let status =
                cluster.get(&format!("rayservice/{}", service.name)).await?["status"].take();
            let record = &status["slipway"];
            ensure!(
                record["phase"] == "Starting" && record["after"]["uid"] == *train.uid,
                "{record}"
            );
            Ok(())
        })
        .await;
    }
}
