//! How jobs end on a real node, and what is left afterwards.

use serde_json::json;
use slipway_client::{Outcome, Phase};
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, eventually};

use super::{FOREVER, events_through, outcomes};

#[tokio::test]
async fn a_permanent_exit_code_and_its_message_reach_history() {
    let cluster = Cluster::shared().await;
    let script = "[ $SLIPWAY_ATTEMPT = 1 ] && exit 137; echo 'loss is NaN'; exit 3";
    let job = JobManifest::workers("nan", 1, "ExitCode", script).create(&cluster).await;
    let record = job.reaches(Phase::Failed).await;
    assert!(record.message.contains("code 3") && !record.message.contains("loss is NaN"));
    let status = job.status().await.unwrap();
    assert!(status.completion_time.is_some());
    let holding = status.conditions.iter().filter(|condition| condition.status == "True");
    assert_eq!(Vec::from_iter(holding.map(|c| &c.reason)), ["JAXJobCreated", "JAXJobFailed"]);

    let events = events_through(&cluster, &job, "failed").await;
    assert_eq!(events, ["created", "running", "restarting", "running", "failed"]);
    let attempts = cluster.server().attempts(&job.uid).await.unwrap();
    let told =
        Vec::from_iter(attempts.iter().map(|attempt| (attempt.exit_code, &*attempt.message)));
    assert_eq!(told, [(Some(137), ""), (Some(3), "loss is NaN")]);
}

#[tokio::test]
async fn restarts_in_place_count_against_the_backoff_limit() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::workers("crash", 1, "OnFailure", "exit 1").policy("backoffLimit", 1);
    let job = job.annotation("slipway.dev/restart-scope", "replica").create(&cluster).await;
    let record = job.reaches(Phase::Failed).await;
    assert_eq!((&*record.reason, record.retries), ("BackoffLimitExceeded", 1));
    assert_eq!(outcomes(&record), [Outcome::Failed; 2]);
    eventually("the pod to stay, stopped", async || {
        let status = cluster.pods().get("crash-worker-0").await?.status.unwrap();
        anyhow::ensure!(status.phase.as_deref() == Some("Failed"), "{status:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_peer_is_stopped_for_the_restart_and_then_for_the_jobs_end() {
    let cluster = Cluster::shared().await;
    let script = format!(
        "case $(hostname) in *-0) httpd -p 9000; {FOREVER};; esac
         until timeout 5 wget -q -O- http://peer-worker-0:9000/x 2>&1 | grep -q 404; do sleep 0.2; done
         exit 1"
    );
    let job = JobManifest::workers("peer", 2, "OnFailure", &script).policy("backoffLimit", 1);
    let job = job.create(&cluster).await;
    job.reaches(Phase::Failed).await;
    let peer = eventually("the peer's attempts", async || {
        let attempts = cluster.server().attempts(&job.uid).await?.into_iter();
        let peer = attempts.filter(|it| it.index == 0).map(|it| (it.outcome, it.reason));
        <[_; 2]>::try_from(Vec::from_iter(peer)).map_err(|peer| anyhow::anyhow!("{peer:?}"))
    })
    .await;
    assert_eq!(peer, ["JobRestarted", "JobEnded"].map(|it| (Outcome::Stopped, it.to_owned())));
}

#[tokio::test]
async fn each_clean_policy_leaves_what_it_says_and_status_shows_survivors() {
    let cluster = Cluster::shared().await;
    let mut jobs = Vec::new();
    for policy in ["None", "Running", "All"] {
        let job = JobManifest::new(Group::KubeDl, Framework::PyTorch, &policy.to_lowercase());
        let job = job.role("Master", 1, "Never", FOREVER).role("Worker", 1, "Never", "exit 1");
        jobs.push(job.policy("cleanPodPolicy", policy).create(&cluster).await);
    }
    let left: [&[&str]; 3] = [&["master-0", "worker-0"], &["worker-0"], &[]];
    for ((job, pods), active) in jobs.iter().zip(left).zip([1, 0, 0]) {
        job.reaches(Phase::Failed).await;
        job.has_pods(pods).await;
        job.has_active(active).await;
    }
    let services = cluster.kubectl(&["get", "services", "-o", "name"]).await.success();
    assert_eq!(services.trim(), "service/none-master-0");
}

#[tokio::test]
async fn the_deadline_fires_by_itself_and_the_time_to_live_deletes_the_job() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::workers("late", 1, "Always", FOREVER).policy("activeDeadlineSeconds", 3);
    let job = job.policy("ttlSecondsAfterFinished", 1).create(&cluster).await;
    events_through(&cluster, &job, "deleted").await;
    let past = cluster.server().job(&job.uid).await.unwrap().unwrap();
    assert_eq!((past.phase, &*past.reason), (Phase::Failed, "DeadlineExceeded"));
    job.has_pods(&[]).await;
}

fn with_sidecar(job: JobManifest, native: bool, script: &str) -> JobManifest {
    let script = format!("trap 'exit 0' TERM; ({script}) & wait $!");
    let mount = json!([{"name": "shared", "mountPath": "/shared"}]);
    let mut sidecar = json!({"name": "sidecar", "image": "busybox", "command": ["sh", "-c", script], "volumeMounts": mount});
    job.pod("Worker", |pod| {
        pod["volumes"] = json!([{"name": "shared", "emptyDir": {}}]);
        pod["containers"][0]["volumeMounts"] = mount;
        if native {
            sidecar["restartPolicy"] = json!("Always");
            pod["initContainers"] = json!([sidecar]);
        } else {
            pod["containers"].as_array_mut().unwrap().insert(0, sidecar);
        }
    })
}

#[tokio::test]
async fn a_sidecar_that_never_exits_keeps_no_job_alive() {
    let cluster = Cluster::shared().await;
    let mut jobs = Vec::new();
    for (name, native) in [("ordinary", false), ("native", true)] {
        let job = JobManifest::workers(name, 1, "ExitCode", "[ $SLIPWAY_ATTEMPT = 2 ] || exit 137");
        let job = with_sidecar(job, native, FOREVER).annotation("slipway.dev/sidecar-grace", "2s");
        jobs.push(job.create(&cluster).await);
    }
    for job in jobs {
        assert_eq!(
            outcomes(&job.reaches(Phase::Succeeded).await),
            [Outcome::Failed, Outcome::Succeeded]
        );
    }
}

#[tokio::test]
async fn a_sidecar_that_reports_after_the_main_process_gets_to_finish() {
    let cluster = Cluster::shared().await;
    let job = JobManifest::workers("trial", 1, "Never", "touch /shared/done");
    let collector = "until [ -e /shared/done ]; do sleep 0.2; done; sleep 5; echo reported";
    let job = with_sidecar(job, false, collector).policy("cleanPodPolicy", "Running");
    job.create(&cluster).await.reaches(Phase::Succeeded).await;
    let log = cluster.kubectl(&["logs", "trial-worker-0", "-c", "sidecar"]).await.success();
    assert_eq!(log.trim(), "reported");
}
