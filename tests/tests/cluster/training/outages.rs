//! Slipway's own services are killed while jobs go on.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::ensure;
use futures::StreamExt;
use kube::ResourceExt;
use kube::api::DeleteParams;
use kube::runtime::{WatchStreamExt, watcher};
use slipway_client::{Outcome, Phase};
use slipway_tests::{Cluster, JobManifest, Kubelet, Private, Shape, Signal, Store, eventually};

use super::{QUICK_LEASE, events_through, outcomes};

/// The name of every pod that ever exists, by its UID.
fn watch_pods(cluster: &Cluster) -> Arc<Mutex<BTreeMap<String, String>>> {
    let seen = Arc::<Mutex<BTreeMap<_, _>>>::default();
    let (noted, pods) = (seen.clone(), watcher(cluster.pods(), watcher::Config::default()));
    tokio::spawn(pods.default_backoff().touched_objects().for_each(move |pod| {
        noted.lock().unwrap().extend(pod.ok().map(|pod| (pod.uid().unwrap(), pod.name_any())));
        std::future::ready(())
    }));
    seen
}

#[tokio::test]
async fn killing_the_reconciler_and_the_status_service_repeats_nothing_and_loses_nothing() {
    let cluster = Private::start(Shape::Node).await;
    let flags = ["--kinds=JAXJob", QUICK_LEASE];
    let _server = cluster.serve("server", &[]).await;
    let (status, training) =
        (cluster.serve("status", &[]).await, cluster.serve("training", &flags).await);
    let made = watch_pods(&cluster);
    let script = "until [ -e /tmp/go ] || [ $SLIPWAY_ATTEMPT = 2 ]; do sleep 0.2; done";
    let job = JobManifest::workers("work", 3, "Never", script);
    let job = job.annotation("slipway.dev/restart-scope", "replica").create(&cluster).await;
    let crashing =
        JobManifest::workers("crash", 1, "ExitCode", "exit 137").policy("backoffLimit", 3);
    let crashing = crashing.create(&cluster).await;
    job.has_active(3).await;
    crashing.until("to use a retry", |record| record.retries > 0).await;
    training.stop(Signal::KILL).await;
    status.stop(Signal::KILL).await;

    // Unwatched, one worker finishes and is collected, and another is deleted and exits 0 too.
    let finish = async |pod| cluster.kubectl(&["exec", pod, "--", "touch", "/tmp/go"]).await;
    finish("work-worker-0").await;
    cluster.log_of_succeeded("work-worker-0").await;
    for pod in ["work-worker-0", "work-worker-1"] {
        cluster.pods().delete(pod, &DeleteParams::default()).await.unwrap();
    }
    eventually("the kubelet to be done with it", async || {
        let pod = cluster.pods().get("work-worker-1").await?;
        ensure!(pod.metadata.deletion_grace_period_seconds == Some(0), "{pod:?}");
        Ok(())
    })
    .await;

    let _training = cluster.serve("training", &flags).await;
    job.until("to run the second again", |record| record.attempts.len() == 3).await;
    let _status = cluster.serve("status", &[]).await;
    finish("work-worker-2").await;
    job.reaches(Phase::Succeeded).await;
    assert_eq!(job.status().await.unwrap().replica_statuses["Worker"].succeeded, 3);
    let events = events_through(&cluster, &job, "succeeded").await;
    assert_eq!(events, ["created", "running", "restarting", "running", "succeeded"]);

    let record = crashing.reaches(Phase::Failed).await;
    assert_eq!(
        (&*record.reason, outcomes(&record)),
        ("BackoffLimitExceeded", vec![Outcome::Failed; 4])
    );
    assert_eq!(events_through(&cluster, &crashing, "failed").await.len(), 9);
    let made = made.lock().unwrap();
    let count = |pod: &str| made.values().filter(|name| *name == pod).count();
    let pods = ["work-worker-0", "work-worker-1", "work-worker-2", "crash-worker-0"];
    assert_eq!(pods.map(count), [1, 2, 1, 4]);
}

#[tokio::test]
async fn a_job_that_cleans_up_at_once_waits_for_history_and_is_then_all_there() {
    let mut cluster = Private::start(Shape::ApiOnly).await;
    let _server = cluster.serve("server", &[]).await;
    let training = cluster.serve("training", &["--kinds=JAXJob", QUICK_LEASE]).await;
    let kubelet = Kubelet::new(&cluster);
    cluster.sandbox.stop_store(Store::Nats).await;
    let job = JobManifest::workers("brief", 2, "Never", "true").policy("cleanPodPolicy", "All");
    let job = job.policy("ttlSecondsAfterFinished", 0).create(&cluster).await;
    kubelet.start("brief-worker-0").await;
    kubelet.start("brief-worker-1").await;
    job.has_active(2).await;
    kubelet.exit("brief-worker-1", 9).await;
    job.reaches(Phase::Failed).await;

    cluster.sandbox.start_store(Store::Nats).await.unwrap();
    let _status = cluster.serve("status", &[]).await;
    assert_eq!(
        events_through(&cluster, &job, "deleted").await,
        ["created", "running", "failed", "deleted"]
    );
    let server = cluster.server();
    let spec = server.manifest(&job.uid).await.unwrap()["spec"].take();
    assert_eq!(spec["jaxReplicaSpecs"]["Worker"]["replicas"], 2);
    let attempts = server.attempts(&job.uid).await.unwrap();
    let first = &attempts[0];
    assert_eq!(
        (attempts.len(), first.node.as_deref(), first.exit_code),
        (2, Some(Kubelet::NODE), Some(9))
    );
    assert_eq!((&*first.reason, &*first.message), ("Error", "last words of brief-worker-1"));

    // A job deleted while no reconciler runs is absent from the next inventory.
    let unseen = JobManifest::workers("unseen", 1, "Never", "").create(&cluster).await;
    events_through(&cluster, &unseen, "created").await;
    training.stop(Signal::TERM).await;
    unseen.api.delete("unseen", &DeleteParams::default()).await.unwrap();
    let _training = cluster.serve("training", &["--kinds=JAXJob"]).await;
    assert_eq!(events_through(&cluster, &unseen, "deleted").await, ["created", "deleted"]);
    assert!(unseen.pods().await.unwrap()[0].finalizers().is_empty());
}
