//! Pods that are taken away, and jobs that restart whole.

use std::collections::HashSet;

use futures::future::join_all;
use kube::ResourceExt;
use kube::api::{DeleteParams, EvictParams};
use serde_json::json;
use slipway_client::{Outcome, Phase};
use slipway_tests::{Cluster, JobManifest, Kubelet, Private, Shape};

use super::{events_through, outcomes, without_node};

#[tokio::test]
async fn a_pod_that_exits_0_when_evicted_or_deleted_runs_again_and_uses_no_retry() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::workers("spot", 1, "Never", "[ $SLIPWAY_ATTEMPT = 3 ] || sleep 100000");
    let job = job.policy("backoffLimit", 0).create(&cluster).await;
    job.reaches(Phase::Running).await;
    cluster.pods().evict("spot-worker-0", &EvictParams::default()).await.unwrap();
    job.until("to run again", |record| {
        record.phase == Phase::Running && record.attempts.len() == 1
    })
    .await;
    cluster.pods().delete("spot-worker-0", &DeleteParams::default()).await.unwrap();

    assert_eq!(job.reaches(Phase::Succeeded).await.retries, 0);
    events_through(&cluster, &job, "succeeded").await;
    let attempts = cluster.server().attempts(&job.uid).await.unwrap();
    assert_eq!(
        Vec::from_iter(attempts.iter().map(|attempt| (attempt.outcome, &*attempt.reason))),
        [
            (Outcome::Disrupted, "EvictionByEvictionAPI"),
            (Outcome::Disrupted, "PodDeleted"),
            (Outcome::Succeeded, "Completed"),
        ]
    );
}

#[tokio::test]
async fn node_shutdown_kubelet_rejection_and_a_dead_node_are_survived() {
    let (cluster, _training) = without_node(&[]).await;
    let (kubelet, pod) = (Kubelet::new(&cluster), "lone-worker-0");
    let job = JobManifest::workers("lone", 1, "OnFailure", "")
        .policy("backoffLimit", 0)
        .create(&cluster)
        .await;

    kubelet.start(pod).await;
    let shutdown = json!({"reason": "Terminated", "message": "The node is shutting down."});
    kubelet.exit_with(pod, 143, shutdown).await;
    kubelet.bind(pod).await;
    kubelet.set_status(pod, json!({"phase": "Failed", "reason": "UnexpectedAdmissionError"})).await;

    let third = kubelet.start(pod).await;
    let affinity = json!(third.spec.unwrap().affinity).to_string();
    assert!(affinity.contains("NotIn") && affinity.contains(Kubelet::NODE), "{affinity}");
    job.reaches(Phase::Running).await;
    cluster.pods().delete(pod, &DeleteParams::default().grace_period(1)).await.unwrap();
    let message = job.says("PodStuck").await;
    assert!(message.contains(pod) && message.contains(Kubelet::NODE), "{message}");
    job.patch(json!({"metadata": {"annotations": {"slipway.dev/force-replace-after": "12s"}}}))
        .await;

    kubelet.start(pod).await;
    kubelet.exit(pod, 0).await;
    let record = job.reaches(Phase::Succeeded).await;
    let reasons = Vec::from_iter(record.attempts.iter().map(|attempt| &attempt.reason));
    assert_eq!(reasons, ["Terminated", "UnexpectedAdmissionError", "PodDeleted", "Completed"]);
    assert_eq!((&outcomes(&record)[..3], record.retries), (&[Outcome::Disrupted; 3][..], 0));
}

#[tokio::test]
async fn restarting_whole_stops_all_hundred_pods_first_and_costs_one_retry() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let _all = cluster.serve("all", &[]).await;
    let kubelet = Kubelet::new(&cluster);
    let job = JobManifest::workers("big", 100, "OnFailure", "")
        .pod("Worker", |pod| pod["terminationGracePeriodSeconds"] = json!(1))
        .annotation("slipway.dev/restart-scope", "job");
    let job = job.create(&cluster).await;
    let names = Vec::from_iter((0..100).map(|index| format!("big-worker-{index}")));
    let old = join_all(names.iter().map(|name| kubelet.start(name))).await;
    let old: HashSet<_> = old.iter().map(ResourceExt::uid).collect();
    job.has_active(100).await;

    kubelet.exit(&names[0], 137).await;
    job.reaches(Phase::Restarting).await;
    join_all(names[1..99].iter().map(|name| kubelet.terminate(name))).await;
    let last = job.has_pods(&["worker-99"]).await;
    job.says("PodStuck").await;
    assert_eq!(job.has_pods(&["worker-99"]).await[0].uid(), last[0].uid());
    kubelet.terminate(&names[99]).await;

    let new = join_all(names.iter().map(|name| kubelet.start(name))).await;
    assert!(new.iter().all(|pod| !old.contains(&pod.uid())));
    assert_eq!(job.reaches(Phase::Running).await.retries, 1);
    let events = events_through(&cluster, &job, "running").await;
    assert_eq!(events[..3], ["created", "running", "restarting"]);
    let attempts = cluster.server().attempts(&job.uid).await.unwrap();
    let count = |outcome| attempts.iter().filter(|attempt| attempt.outcome == outcome).count();
    assert_eq!((count(Outcome::Failed), count(Outcome::Stopped)), (1, 99));
}
