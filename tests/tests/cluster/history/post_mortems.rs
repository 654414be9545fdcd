//! Real containers fail and hang, and are explained after their pods have gone.

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use slipway_client::{CauseCategory, Event, Job, LogFilter, Phase};
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, LiveJob, eventually};

use super::{notify, verified};

/// Starts a pod that prints the signature and the body of each request, and returns its URL.
async fn endpoint(cluster: &Cluster) -> String {
    let hook = "#!/bin/sh\n\
        echo \"$HTTP_WEBHOOK_ID $HTTP_WEBHOOK_TIMESTAMP $HTTP_WEBHOOK_SIGNATURE \
        $(head -c $CONTENT_LENGTH)\" >/proc/1/fd/1\n\
        printf 'Content-Type: text/plain\\r\\n\\r\\n'\n";
    let serve = "mkdir -p /www/cgi-bin; cd /www; printf %s \"$HOOK\" >cgi-bin/hook; chmod +x cgi-bin/hook; \
                 exec httpd -f -p 8080";
    let container = json!({
        "name": "hook", "image": "busybox", "command": ["sh", "-c", serve],
        "env": [{"name": "HOOK", "value": hook}],
    });
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 1});
    let metadata = json!({"name": "hook", "labels": {"app": "hook"}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    cluster.apply(&pod.to_string()).await;
    // Only its Service makes the pod's private address one that a Notification may have.
    cluster.kubectl(&["expose", "pod/hook", "--port=8080", "--cluster-ip=None"]).await.success();
    eventually("the endpoint's address", async || {
        let pod = cluster.get("pod/hook").await?;
        Ok(format!("http://{}:8080/cgi-bin/hook", pod["status"]["podIP"].as_str().context("none")?))
    })
    .await
}

async fn remembered(cluster: &Cluster, job: &LiveJob) -> Job {
    eventually("history to have the deletion", async || {
        let past = cluster.server().job(&job.uid).await?;
        past.filter(|past| past.deleted_at.is_some()).context("not yet")
    })
    .await
}

fn vanishing(job: JobManifest) -> JobManifest {
    job.policy("cleanPodPolicy", "All").policy("ttlSecondsAfterFinished", 0)
}

#[tokio::test]
async fn a_rank_that_runs_out_of_memory_is_explained_and_announced_after_all_has_gone() {
    let cluster = Cluster::shared().await;
    notify(&cluster, "failures", "failures", &endpoint(&cluster).await, json!({})).await;
    let script = "
        if [ $(hostname) = oom-worker-2 ]; then
            mkdir /www; touch /www/up; httpd -p 9000 -h /www
            until [ -e /go ]; do sleep 1; done
            echo loading the whole data set; exec tail /dev/zero
        fi
        ping() { timeout 20 wget -q -O- http://oom-worker-2:9000/up 2>/dev/null; }
        until ping; do sleep 1; done; echo joined
        while ping; do sleep 0.3; done; echo lost my peer; exit 1";
    let job = vanishing(JobManifest::workers("oom", 4, "Never", "")).pod("Worker", |pod| {
        pod["terminationGracePeriodSeconds"] = 1.into();
        pod["containers"][0]["command"] = json!(["sh", "-c", script]);
        pod["containers"][0]["resources"] = json!({"limits": {"memory": "48Mi"}});
    });
    let job = job.create(&cluster).await;
    eventually("the three peers to join", async || {
        let logs = cluster.server().logs(&job.uid, &LogFilter::default()).await?;
        let joined = logs.iter().filter(|log| log.live && log.text.contains("joined"));
        ensure!(joined.count() == 3, "{logs:?}");
        Ok(())
    })
    .await;
    cluster.kubectl(&["exec", "oom-worker-2", "--", "touch", "/go"]).await;
    let past = remembered(&cluster, &job).await;
    job.has_pods(&[]).await;

    assert_eq!((past.phase, past.cause.unwrap().category), (Phase::Failed, CauseCategory::Memory));
    let described = cluster.slipway(&["describe", "oom"]).await.success();
    let cause = "Likely cause:  Replica worker-2 ran out of memory on node ";
    assert!(described.starts_with(cause), "{described}");
    let log = cluster.slipway(&["logs", "oom", "--replica=worker-2"]).await.success();
    assert_eq!(log, "loading the whole data set\n");
    let all = cluster.slipway(&["logs", "oom"]).await.success();
    assert!(all.contains("[worker-0] joined\n"), "{all}");

    let request = eventually("the notification", async || {
        let log = cluster.kubectl(&["logs", "hook"]).await.ok()?;
        Ok(log.lines().next().context("no request yet")?.to_owned())
    })
    .await;
    let event = verified(Vec::from_iter(request.splitn(4, ' ')).try_into().unwrap());
    assert_eq!(
        (&event["type"], &event["data"]["uid"]),
        (&json!("dev.slipway.job.failed"), &json!(job.uid))
    );

    let rerun = async || cluster.slipway(&["rerun", "oom"]).await.success();
    assert_eq!(rerun().await, "jaxjob.kubeflow.org/oom created\n");
    assert!(rerun().await.starts_with("jaxjob.kubeflow.org/oom-"));
    let again = cluster.get("jaxjob/oom").await.unwrap();
    assert_eq!(again["spec"], cluster.server().manifest(&job.uid).await.unwrap()["spec"]);
}

#[tokio::test]
async fn the_first_crash_of_a_container_that_restarts_in_place_is_kept() {
    let cluster = Cluster::shared().await;
    let script = "if [ -e /runs/one ]; then echo second run; sleep 5; exit 0; fi; \
                  touch /runs/one; seq 1500; exit 3";
    let job =
        vanishing(JobManifest::workers("again", 1, "OnFailure", script)).pod("Worker", |pod| {
            pod["volumes"] = json!([{"name": "runs", "emptyDir": {}}]);
            pod["containers"][0]["volumeMounts"] = json!([{"name": "runs", "mountPath": "/runs"}]);
        });
    let job = job.annotation("slipway.dev/restart-scope", "replica");
    let past = remembered(&cluster, &job.create(&cluster).await).await;
    assert_eq!((past.phase, past.cause), (Phase::Succeeded, None));

    let logs =
        async |attempt| cluster.slipway(&["logs", "again", "--replica=worker", attempt]).await;
    let [head, tail] =
        [1..=200, 501..=1500].map(|lines| String::from_iter(lines.map(|line| format!("{line}\n"))));
    let first = logs("--attempt=1").await.success();
    assert_eq!(first, format!("{head}[... lines may be missing here ...]\n{tail}"));
    assert_eq!(logs("--attempt=2").await.success(), "second run\n");
    assert!(logs("--attempt=3").await.stderr.contains("no such log"));
}

#[tokio::test]
async fn the_cause_is_the_failure_that_ended_the_job() {
    let cluster = Cluster::shared().await;
    let script = "case $SLIPWAY_ATTEMPT-$(hostname) in
        1-*-0) echo a passing timeout; exit 1;; 2-*-1) echo diverged; exit 3;; *) sleep 900;; esac";
    let job = JobManifest::workers("late", 2, "Never", script).policy("backoffLimit", 1);
    let job = job.annotation("slipway.dev/restart-scope", "job").create(&cluster).await;
    job.reaches(Phase::Failed).await;
    let described = cluster.slipway(&["describe", "late"]).await.success();
    assert!(
        described.starts_with("Likely cause:  Replica worker-1 exited with code 3"),
        "{described}"
    );
    cluster.slipway(&["delete", "late"]).await.success();
    let blamed = remembered(&cluster, &job).await.cause.unwrap().attempt.unwrap();
    assert_eq!((blamed.index, blamed.number, &*blamed.message), (1, 2, "diverged"));
}

/// Waits until the job has failed. Its message, `describe` and history must tell the same story.
async fn is_blamed_on(cluster: &Cluster, job: &LiveJob, pod: &str, words: &str) -> String {
    let message = job.reaches(Phase::Failed).await.message;
    assert!(message.contains(&format!("od {pod} ")) && !message.contains(words), "{message}");
    let described = cluster.slipway(&["describe", &job.name, "-o=json"]).await.success();
    cluster.slipway(&["delete", &job.name]).await.success();
    let cause = remembered(cluster, job).await.cause.unwrap();
    assert_eq!(serde_json::from_str::<Value>(&described).unwrap()["likelyCause"], json!(cause));
    assert!(cause.attempt.as_ref().is_some_and(|it| it.pod == pod && it.message.contains(words)));
    cause.summary
}

#[tokio::test]
async fn of_ranks_that_exit_together_the_first_to_report_is_the_cause() {
    let cluster = Cluster::shared().await;
    let script = "
        mkdir /www; httpd -p 9000 -h /www
        if [ $(hostname) = tie-worker-1 ]; then
            until [ -e /go ]; do sleep 0.1; done
            echo diverged; touch /www/failed; sleep 0.5; exit 1
        fi
        until timeout 5 wget -q -O- http://tie-worker-1:9000/ 2>&1 | grep -q 404; do sleep 0.2; done
        touch /joined
        until wget -q -O- http://tie-worker-1:9000/failed 2>/dev/null; do sleep 0.05; done
        echo giving up; exit 1";
    let job = JobManifest::workers("tie", 2, "Never", script).create(&cluster).await;
    eventually("the ranks to meet", async || {
        cluster.kubectl(&["exec", "tie-worker-0", "--", "ls", "/joined"]).await.ok()
    })
    .await;
    cluster.kubectl(&["exec", "tie-worker-1", "--", "touch", "/go"]).await;
    is_blamed_on(&cluster, &job, "tie-worker-1", "diverged").await;
}

#[tokio::test]
async fn under_torchrun_the_rank_that_raised_is_the_cause_and_its_error_is_quoted() {
    let cluster = Cluster::shared().await;
    cluster.provide("pytorch").await;
    // The rank that raises closes its connections and lingers, so its peer may well exit first.
    let program = "\
import atexit, time, torch, torch.distributed as dist
dist.init_process_group('gloo')
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    atexit.register(lambda: (dist.destroy_process_group(), time.sleep(1)))
    raise ValueError('diverged')
dist.all_reduce(torch.ones(1))";
    let torchrun = |pod: &mut Value| {
        let container = &mut pod["containers"][0];
        container["image"] = "pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime".into();
        container["command"] =
            json!(["torchrun", "--nproc-per-node=1", "--no-python", "python", "-c", program]);
    };
    let job = JobManifest::new(Group::Kubeflow, Framework::PyTorch, "ddp");
    let job = job.role("Master", 1, "Never", "").pod("Master", torchrun);
    let job = job.role("Worker", 1, "Never", "").pod("Worker", torchrun).create(&cluster).await;
    is_blamed_on(&cluster, &job, "ddp-worker-0", "ValueError: diverged").await;
}

#[tokio::test]
async fn an_init_container_that_fails_is_named_with_its_last_lines() {
    let cluster = Cluster::shared().await;
    let unpack = json!({
        "name": "unpack", "image": "busybox", "command": ["sh", "-c", "echo bad archive; exit 2"],
    });
    for (name, scope) in [("whole", "job"), ("in-place", "replica")] {
        let job = JobManifest::workers(name, 1, "OnFailure", "true")
            .annotation("slipway.dev/restart-scope", scope)
            .policy("backoffLimit", 1)
            .pod("Worker", |pod| pod["initContainers"] = json!([unpack]));
        let job = job.create(&cluster).await;
        let summary =
            is_blamed_on(&cluster, &job, &format!("{name}-worker-0"), "bad archive").await;
        assert!(summary.ends_with("(container unpack)."), "{summary}");
    }
}

#[tokio::test]
async fn an_image_that_never_came_is_the_cause() {
    let cluster = Cluster::shared().await;
    let job = vanishing(JobManifest::workers("typo", 1, "Never", "true"))
        .pod("Worker", |pod| pod["containers"][0]["image"] = "busybxo".into());
    let job = job.create(&cluster).await;
    job.says("ImagePullFailed").await;
    job.patch(json!({"spec": {"runPolicy": {"activeDeadlineSeconds": 1}}})).await;
    let cause = remembered(&cluster, &job).await.cause.unwrap();
    assert!(
        cause.category == CauseCategory::Image && cause.summary.contains("busybxo"),
        "{cause:?}"
    );
}

#[tokio::test]
async fn only_a_job_whose_replicas_are_all_silent_stalls() {
    let cluster = Cluster::shared().await;
    let watched = async |name, script| {
        let job = JobManifest::workers(name, 2, "Never", script).policy("backoffLimit", 1);
        let job = job.annotation("slipway.dev/stall-timeout", "10s");
        job.annotation("slipway.dev/on-stall", "restart").create(&cluster).await
    };
    let talks = "case $(hostname) in *-1) while sleep 1; do echo step; done;; *) sleep 900;; esac";
    let talkative = watched("talkative", talks).await;
    talkative.reaches(Phase::Running).await;
    let hung = watched("hung", "echo waiting for a peer; sleep 900").await;
    assert_eq!(hung.reaches(Phase::Failed).await.reason, "Stalled");

    let story = ["created", "running", "stalled", "restarting", "running", "stalled", "failed"];
    eventually("history to have the story", async || {
        let events = cluster.server().job_events(&hung.uid).await?;
        let names = Vec::from_iter(events.iter().map(Event::name));
        ensure!(names == story, "{names:?}");
        Ok(())
    })
    .await;
    let steps = talkative.status().await.unwrap().slipway.unwrap().transitions;
    assert_eq!(steps.len(), 2, "{steps:?}");
    let log = cluster.slipway(&["logs", "hung", "--replica=worker-0", "--attempt=1"]).await;
    assert_eq!(log.success(), "waiting for a peer\n");
    let described = cluster.slipway(&["describe", "hung", "-o=json"]).await.success();
    assert_eq!(
        serde_json::from_str::<Value>(&described).unwrap()["likelyCause"]["category"],
        "Program"
    );
}
