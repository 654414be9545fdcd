//! Each verb, on jobs that really run.

use std::process::Stdio;

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_tests::{Cluster, eventually, slipway_binary};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{KUBEDL, KUBEFLOW, assert_has, assert_refused, job, submit};

#[tokio::test]
async fn a_job_is_followed_from_submission_into_history() {
    let cluster = Cluster::shared().await;
    let follow =
        cluster.command(slipway_binary(), &["events", "--follow", "--replay", "-o", "json"]);
    let mut follow = tokio::process::Command::from(follow);
    let mut follower = follow.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();

    let script = r"printf '\033[1m%s\033[0m\a\n' $(hostname); echo end";
    let submitted = submit(&cluster, &[job(KUBEFLOW, "ok", 2, script)], &["--wait"]).await;
    assert_has(&submitted.stderr, &["ok: created", "ok: succeeded"]);
    assert_eq!(
        submitted.success(),
        "tfjob.kubeflow.org/ok created\ntfjob.kubeflow.org/ok succeeded\n"
    );

    assert_has(
        &cluster.slipway(&["list", "--phase=succeeded"]).await.success(),
        &["ok ", "Succeeded"],
    );
    assert_eq!(cluster.slipway(&["list", "--phase=running"]).await.success(), "");
    assert_eq!(
        cluster.slipway(&["logs", "ok"]).await.success(),
        "[worker-0] ok-worker-0\\u0007\n[worker-0] end\n[worker-1] ok-worker-1\\u0007\n[worker-1] end\n"
    );
    assert_eq!(
        cluster.slipway(&["logs", "ok", "--replica=Worker-1", "--tail=1"]).await.success(),
        "end\n"
    );
    assert_refused(
        &cluster.slipway(&["logs", "ok", "--replica=ps"]).await,
        &["it has worker-0, worker-1"],
    );
    assert_refused(&cluster.slipway(&["suspend", "ok"]).await, &["has ended as Succeeded"]);
    cluster.slipway(&["delete", "-l", "test=ok", "--cascade=foreground"]).await.success();
    assert_eq!(cluster.get("pods").await.unwrap()["items"], json!([]));

    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut followed = Vec::<Value>::new();
    while followed.last().is_none_or(|event| event["type"] != "dev.slipway.job.deleted") {
        followed.push(serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap());
        assert_eq!(followed.last().unwrap()["data"]["sequence"], followed.len());
    }
    let events = cluster.slipway(&["events", "ok"]).await.success();
    assert_eq!(events.lines().count(), followed.len());
    assert_has(&events, &["tfjob/ok  created", "tfjob/ok  succeeded"]);
    assert_has(&cluster.slipway(&["history", "tfjob/ok"]).await.success(), &["ok ", "Succeeded"]);
    assert_eq!(
        cluster.slipway(&["wait", "ok"]).await.success(),
        "tfjob.kubeflow.org/ok succeeded\n"
    );
}

#[tokio::test]
async fn a_failure_is_explained_also_once_the_job_is_gone() {
    let cluster = Cluster::shared().await;
    let script = "case $(hostname) in *-1) echo no such data set; exit 3;; *) sleep 600;; esac";
    let cause = ["Replica worker-1 exited with code 3", "| no such data set"];
    assert_refused(&submit(&cluster, &[job(KUBEDL, "bad", 2, script)], &["--wait"]).await, &cause);

    let described = cluster.slipway(&["describe", "bad"]).await.success();
    assert!(described.starts_with("Likely cause:  Replica worker-1"), "{described}");
    assert_has(&described, &[&cause[..], &["Timeline:", "Attempts:"]].concat());

    cluster.slipway(&["delete", "bad"]).await.success();
    let remembered = eventually("history to have the deletion", async || {
        let described = cluster.slipway(&["describe", "bad"]).await.ok()?;
        ensure!(described.contains("Deleted:"), "{described}");
        Ok(described)
    })
    .await;
    assert_has(&remembered, &cause);
    assert_refused(&cluster.slipway(&["wait", "bad"]).await, &cause);
    assert_refused(&cluster.slipway(&["describe", "never"]).await, &["now or in history"]);
}

#[tokio::test]
async fn jobs_of_both_groups_are_suspended_and_resumed() {
    let cluster = Cluster::shared().await;
    let jobs = [job(KUBEFLOW, "a", 1, "sleep 600"), job(KUBEDL, "b", 1, "sleep 600")];
    submit(&cluster, &jobs, &[]).await.success();
    cluster.slipway(&["wait", "a", "b", "--for=running"]).await.success();

    cluster.slipway(&["suspend", "a", "b"]).await.success();
    cluster.slipway(&["wait", "a", "b", "--for=suspended"]).await.success();
    assert_eq!(
        cluster.get("tfjob.kubeflow.org/a").await.unwrap()["spec"]["runPolicy"]["suspend"],
        true
    );

    cluster.slipway(&["resume", "-l", "test"]).await.success();
    cluster.slipway(&["wait", "a", "b", "--for=running"]).await.success();
}

#[tokio::test]
async fn following_logs_waits_for_pods_and_misses_no_restart() {
    let cluster = Cluster::shared().await;
    // One job's pod is replaced, and the other's container restarts in place.
    let script = "echo x >> /runs/count; run=$(( $(wc -l < /runs/count) + SLIPWAY_ATTEMPT - 1 )); \
                  echo run $run; sleep 3; echo end $run; test $run = 2 || exit 138";
    let follow = async |name: &str, policy: &str| {
        let mut job = job(KUBEFLOW, name, 1, script);
        job["metadata"]["annotations"]["slipway.dev/restart-scope"] = "replica".into();
        let worker = &mut job["spec"]["tfReplicaSpecs"]["Worker"];
        worker["restartPolicy"] = policy.into();
        let pod = &mut worker["template"]["spec"];
        pod["volumes"] = json!([{"name": "runs", "emptyDir": {}}]);
        pod["containers"][0]["volumeMounts"] = json!([{"name": "runs", "mountPath": "/runs"}]);
        submit(&cluster, &[job], &[]).await.success();
        let log = cluster.slipway(&["logs", "-f", name, "--replica=worker-0"]).await.success();
        assert_eq!(log, "run 1\nend 1\nrun 2\nend 2\n", "under {policy}");
    };
    tokio::join!(follow("replaced", "ExitCode"), follow("in-place", "OnFailure"));
}

#[tokio::test]
async fn exec_passes_on_the_streams_and_the_exit_code() {
    let cluster = Cluster::shared().await;
    submit(&cluster, &[job(KUBEFLOW, "a", 2, "sleep 600")], &[]).await.success();
    let second = ["exec", "a", "--replica=worker-1"];
    let script = "hostname; echo to stderr >&2; exit 7";
    let output = eventually("worker 1 to run", async || {
        let output = cluster.slipway_with_input(&second, script).await;
        ensure!(output.code == Some(7), "{output:?}");
        Ok(output)
    })
    .await;
    assert_eq!((&*output.stdout, &*output.stderr), ("a-worker-1\n", "to stderr\n"));

    let input = "0123456789\n".repeat(50_000);
    let echoed = cluster.slipway_with_input(&["exec", "a", "--", "cat"], &input).await;
    assert!(echoed.success() == input);
    assert_refused(&cluster.slipway(&["exec", "a", "--replica=ps"]).await, &["it has worker-0"]);
    assert_refused(&cluster.slipway(&["exec", "a", "-c", "b"]).await, &["it has tensorflow"]);
}

#[tokio::test]
async fn a_label_selects_the_jobs_to_wait_for_and_to_read() {
    let cluster = Cluster::shared().await;
    let jobs = [job(KUBEFLOW, "good", 1, "echo 1"), job(KUBEDL, "bad", 1, "echo 2; exit 1")];
    submit(&cluster, &jobs, &[]).await.success();
    let followed = cluster.slipway(&["logs", "-f", "-l", "test"]).await.success();
    assert_has(&followed, &["[good/worker-0] 1\n", "[bad/worker-0] 2\n"]);

    let both = cluster.slipway(&["wait", "-l", "test"]).await;
    assert_eq!(both.code, Some(1));
    assert_has(&both.stdout, &["good succeeded", "bad failed"]);
    cluster.slipway(&["wait", "-l", "test=good"]).await.success();
    assert_refused(&cluster.slipway(&["wait", "-l", "test=typo"]).await, &["matches test=typo"]);
    let found = cluster.slipway(&["list", "--search=OO"]).await.success();
    assert!(found.contains("good") && !found.contains("bad"), "{found}");
}

#[tokio::test]
async fn a_chain_is_applied_in_order_and_fails_with_its_first_job() {
    let cluster = Cluster::shared().await;
    let after = |name: &str, predecessor: &str| {
        let mut job = job(KUBEFLOW, name, 1, "true");
        job["metadata"]["annotations"]["slipway.dev/after"] = predecessor.into();
        job
    };
    let cycle = submit(&cluster, &[after("a", "b"), after("b", "tfjob/a")], &[]).await;
    assert_refused(&cycle, &["cycle", "nothing was applied"]);

    let chain = [after("c", "tfjob/b"), after("b", "a"), job(KUBEFLOW, "a", 1, "exit 3")];
    let output = submit(&cluster, &chain, &["--wait"]).await;
    assert_refused(&output, &["exited with code 3"]);
    let created = ["a", "b", "c"].map(|name| format!("tfjob.kubeflow.org/{name} created\n"));
    assert_has(&output.stdout, &[&created.concat(), "/a failed", "/b failed", "/c failed"]);
}
