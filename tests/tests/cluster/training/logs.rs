//! What history keeps of real containers' output, and what counts as output.

use anyhow::{Context, ensure};
use serde_json::json;
use slipway_client::{LogFilter, Phase};
use slipway_messages::rest::Log;
use slipway_tests::{Cluster, JobManifest, LiveJob, eventually};

use super::FOREVER;

async fn stored(cluster: &Cluster, job: &LiveJob, index: u32, attempt: u32) -> Log {
    eventually(&format!("the log of attempt {attempt} of worker {index}"), async || {
        let logs = cluster.server().logs(&job.uid, &LogFilter::default()).await?;
        let is_it = |log: &Log| !log.live && (log.index, log.attempt) == (index, attempt);
        logs.into_iter().find(is_it).context("not yet")
    })
    .await
}

async fn has_logged(cluster: &Cluster, pod: &str, words: &str) {
    eventually(&format!("{pod} to log {words}"), async || {
        let log = cluster.kubectl(&["logs", pod]).await.ok()?;
        ensure!(log.contains(words), "{log}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn the_first_lines_outlive_rotation_and_a_successful_worker_keeps_both_ends() {
    let cluster = Cluster::shared().await;
    let script = r#"echo "first of $SLIPWAY_JOB_UID"
        case $(hostname) in
        *-0) until [ -e /flood ]; do sleep 0.2; done; yes $(seq -s. 900) | head -n 3500
             until [ -e /go ]; do sleep 0.2; done; echo last;;
        *) seq 3000; for i in $(seq 9000); do printf '\r%5d/9000' $i; done; echo;;
        esac"#;
    let job = JobManifest::workers("ends", 2, "Never", script).policy("ttlSecondsAfterFinished", 0);
    let job = job.create(&cluster).await;
    job.reaches(Phase::Running).await;
    has_logged(&cluster, "ends-worker-0", "first").await;
    cluster.kubectl(&["exec", "ends-worker-0", "--", "touch", "/flood"]).await.success();
    eventually("the kubelet to rotate the log", async || {
        let top = cluster.kubectl(&["logs", "ends-worker-0", "--limit-bytes=5"]).await.ok()?;
        ensure!(top != "first");
        Ok(())
    })
    .await;
    cluster.kubectl(&["exec", "ends-worker-0", "--", "touch", "/go"]).await;
    job.is_gone().await;

    let first = format!("first of {}\n", job.uid);
    let leader = stored(&cluster, &job, 0, 1).await;
    assert!(leader.cut && leader.head.starts_with(&first) && leader.text.ends_with("last\n"));
    let worker = stored(&cluster, &job, 1, 1).await;
    assert_eq!(worker.head, first + &String::from_iter((1..200).map(|line| format!("{line}\n"))));
    assert!(worker.text.starts_with("2002\n") && worker.text.ends_with("3000\n 9000/9000\n"));
}

#[tokio::test]
async fn the_leaders_last_words_are_kept_however_it_is_stopped() {
    let cluster = Cluster::shared().await;
    let script = "trap 'echo saving; sleep 1; echo saved $SLIPWAY_ATTEMPT; exit 0' TERM
        echo attempt $SLIPWAY_ATTEMPT; sleep 900 & wait";
    let job = JobManifest::workers("bye", 1, "Never", "")
        .pod("Worker", |pod| pod["containers"][0]["command"] = json!(["sh", "-c", script]));
    let job = job.create(&cluster).await;
    let suspend = async |it: bool| job.patch(json!({"spec": {"runPolicy": {"suspend": it}}})).await;

    has_logged(&cluster, "bye-worker-0", "attempt 1").await;
    suspend(true).await;
    job.has_pods(&[]).await;
    suspend(false).await;
    has_logged(&cluster, "bye-worker-0", "attempt 2").await;
    cluster.kubectl(&["delete", "pod", "bye-worker-0", "--wait=false"]).await.success();
    has_logged(&cluster, "bye-worker-0", "attempt 3").await;
    job.api.delete(&job.name, &Default::default()).await.unwrap();
    for attempt in 1..=3 {
        let text = stored(&cluster, &job, 0, attempt).await.text;
        assert_eq!(text, format!("attempt {attempt}\nsaving\nsaved {attempt}\n"));
    }
}

#[tokio::test]
async fn a_bar_that_only_redraws_itself_is_output_until_it_stops() {
    let cluster = Cluster::shared().await;
    let draws = |until: &str| {
        format!(
            r"echo start; until {until}; do printf '\r%s' $(date +%T) >&2; sleep 1; done; {FOREVER}"
        )
    };
    let watched = async |name, script: String, tty: bool| {
        let job = JobManifest::workers(name, 1, "Never", &script)
            .pod("Worker", |pod| pod["containers"][0]["tty"] = tty.into());
        let job = job.annotation("slipway.dev/stall-timeout", "6s").create(&cluster).await;
        job.reaches(Phase::Running).await;
        job
    };
    let bars = <[_; 2]>::from(tokio::join!(
        watched("piped", draws("false"), false),
        watched("tty", draws("false"), true)
    ));
    watched("hung", draws("[ $((i += 1)) = 3 ]"), false).await.says("Stalled").await;
    for bar in bars {
        let steps = bar.status().await.unwrap().slipway.unwrap().transitions;
        assert_eq!(steps.len(), 2, "{steps:?}");
        let log = cluster.kubectl(&["logs", &format!("{}-worker-0", bar.name)]).await.success();
        assert_eq!(log.trim_end(), "start", "the runtime holds back a line that has not ended");
    }
}
