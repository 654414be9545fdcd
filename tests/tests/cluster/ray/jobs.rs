//! RayJobs, with the stand-in for Ray. `slow::jobs` has the real one.

use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_client::{CauseCategory, Outcome, Phase};
use slipway_tests::ray::{
    Behaviour, LiveRayJob, RunEnd, StandIn, attempts, entrypoint, has_events, job_manifest,
};
use slipway_tests::{Cluster, Private, Service, Shape, Signal, Store, eventually};

use super::merge;

const MODES: [&str; 3] = ["K8sJobMode", "HTTPMode", "SidecarMode"];

async fn start(service: &str) -> (Private, Service, StandIn) {
    let cluster = Private::start(Shape::ApiOnly).await;
    let service = cluster.serve(service, &[StandIn::ROUTE]).await;
    let ray = StandIn::start(&cluster);
    (cluster, service, ray)
}

/// A job that runs until the test ends it.
fn held(name: &str, mode: &str) -> Value {
    job_manifest(name, mode, &entrypoint(name, Duration::from_hours(1), 0))
}

fn on_shared_cluster(name: &str, mode: &str) -> Value {
    let mut job = held(name, mode);
    job["spec"] = json!({
        "submissionMode": mode,
        "entrypoint": job["spec"]["entrypoint"],
        "clusterSelector": {"ray.io/cluster": "shared"},
    });
    job
}

async fn make_shared_cluster(cluster: &Cluster) {
    let spec = held("a", MODES[0])["spec"]["rayClusterSpec"].take();
    let metadata = json!({"name": "shared"});
    let object = json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec});
    cluster.apply(&object.to_string()).await;
}

/// How each run of the entrypoint has ended, if it has.
fn ends(ray: &StandIn, name: &str) -> Vec<Option<RunEnd>> {
    let runs = ray.runs().into_iter().filter(|run| run.name == name);
    runs.map(|run| run.end.map(|(_, cause)| cause)).collect()
}

async fn names(cluster: &Cluster, kind: &str) -> String {
    cluster.kubectl(&["get", kind, "-o=name"]).await.success()
}

#[tokio::test]
async fn a_job_takes_every_command_and_history_keeps_what_it_printed() {
    let (cluster, _all, ray) = start("all").await;
    let mut file = held("a", "K8sJobMode");
    file["spec"]["backoffLimit"] = 1.into();
    file["spec"]["jobId"] = "mine".into();
    cluster.slipway_with_input(&["submit", "-f", "-"], &file.to_string()).await.success();
    let job = LiveRayJob::named(&cluster, "a").await;
    let status = job.runs(1).await;
    assert_eq!((&*status.job_deployment_status, &*status.job_id), ("Running", "mine"));
    let service = cluster.get("service/a-head-svc").await.unwrap();
    assert_eq!(service["spec"]["selector"]["ray.io/cluster"], status.ray_cluster_name);
    let listed = cluster.slipway(&["list"]).await.success();
    assert!(listed.lines().count() == 2 && listed.contains("Running"), "{listed}");
    let described = cluster.slipway(&["describe", "a"]).await.success();
    assert!(
        ["-head-", "-small-worker-", "a-submitter-"].iter().all(|it| described.contains(it)),
        "{described}"
    );

    cluster.slipway(&["suspend", "a"]).await.success();
    job.until("to be suspended", |status, _| status.job_deployment_status == "Suspended").await;
    assert_eq!(names(&cluster, "rayclusters,pods").await, "");
    cluster.slipway(&["resume", "a"]).await.success();
    for attempt in [2, 3] {
        job.runs(attempt).await;
        ray.end("a", RunEnd::Crashed);
    }
    assert_eq!(cluster.slipway(&["wait", "a", "--timeout=3m"]).await.code, Some(1));
    let (status, record) = job.reaches(Phase::Failed).await;
    let failed = |number| (number, Outcome::Failed, "Error");
    assert_eq!(attempts(&record), [(1, Outcome::Stopped, "Suspended"), failed(2), failed(3)]);
    assert_eq!((&*status.reason, status.failed, record.retries), ("AppFailed", Some(2), 1));
    assert!(!cluster.get("rayjob/a").await.unwrap().to_string().contains("printed this"));

    let life = "created running suspended resumed running restarting running failed";
    has_events(&cluster, &job.uid, life).await;
    cluster.slipway(&["delete", "a"]).await.success();
    has_events(&cluster, &job.uid, &format!("{life} deleted")).await;
    let cause = cluster.server().job(&job.uid).await.unwrap().unwrap().cause.unwrap();
    assert_eq!(cause.category, CauseCategory::Program);
    assert_eq!(cause.attempt.unwrap().message, "a printed this: Some(Crashed)");
    let log = cluster.slipway(&["logs", "a", "--attempt=1", "--replica=driver"]).await.success();
    assert_eq!(log, "a printed this: Some(Stopped)\n");

    cluster.slipway(&["rerun", "a", "--name=again"]).await.success();
    assert_ne!(LiveRayJob::named(&cluster, "again").await.runs(1).await.job_id, "mine");
    ray.end("a", RunEnd::Finished);
    cluster.slipway(&["wait", "again", "--timeout=3m"]).await.success();
}

#[tokio::test]
async fn a_head_that_forgets_the_job_while_slipway_is_down_costs_an_attempt_and_no_retry() {
    let (cluster, service, ray) = start("ray").await;
    make_shared_cluster(&cluster).await;
    let mut jobs = Vec::new();
    let manifests = MODES.map(|mode| held(&mode.to_lowercase(), mode));
    for manifest in manifests.into_iter().chain([on_shared_cluster("guest", "HTTPMode")]) {
        jobs.push(LiveRayJob::create(&cluster, manifest).await);
    }
    let mut clusters = Vec::new();
    for job in &jobs {
        clusters.push(job.runs(1).await.ray_cluster_name);
    }
    service.stop(Signal::TERM).await;
    for name in &clusters {
        ray.reboot_head(&cluster.pods(), name).await;
    }
    let _next = cluster.serve("ray", &[StandIn::ROUTE]).await;
    for job in &jobs {
        job.runs(2).await;
        ray.end(&job.name, RunEnd::Finished);
        let record = job.has_cleaned_up().await;
        let expected = [(1, Outcome::Disrupted, "Unknown"), (2, Outcome::Succeeded, "Completed")];
        assert_eq!((attempts(&record), record.retries), (expected.into(), 0));
        assert_eq!(ends(&ray, &job.name), [Some(RunEnd::LostHead), Some(RunEnd::Finished)]);
    }
    assert_eq!(names(&cluster, "rayclusters").await, "raycluster.ray.io/shared\n");
}

#[tokio::test]
async fn a_submitter_fails_a_job_only_if_ray_never_got_it() {
    let (cluster, _all, ray) = start("all").await;
    let mut manifest = held("healthy", "K8sJobMode");
    manifest["spec"]["submitterConfig"] = json!({"backoffLimit": 0});
    let healthy = LiveRayJob::create(&cluster, manifest).await;
    healthy.runs(1).await;
    let submitters = ["get", "pods", "-l", "job-name=healthy", "-o=name"];
    let submitter = cluster.kubectl(&submitters).await.success();
    merge(&cluster, submitter.trim(), json!({"status": {"phase": "Failed"}})).await;
    let has_failed =
        |run: &slipway_resources::ray::Run| run.submitter.iter().any(|it| it.failures == 1);
    healthy.until("to see its submitter fail", |_, record| record.run.iter().any(has_failed)).await;
    ray.end("healthy", RunEnd::Finished);
    assert_eq!(attempts(&healthy.has_cleaned_up().await), [(1, Outcome::Succeeded, "Completed")]);

    for mode in ["K8sJobMode", "HTTPMode"] {
        let job =
            LiveRayJob::create(&cluster, job_manifest(&mode.to_lowercase(), mode, "bogus")).await;
        let (status, record) = job.reaches(Phase::Failed).await;
        assert_eq!((&*status.reason, &*status.job_status), ("SubmissionFailed", ""));
        assert_eq!(attempts(&record), [(1, Outcome::Failed, "SubmissionFailed")]);
        has_events(&cluster, &job.uid, "created failed").await;
    }
    let log = cluster.slipway(&["logs", "k8sjobmode", "--replica=driver"]).await.success();
    assert_eq!(log, "the submitter's last words\n");
}

#[tokio::test]
async fn on_a_shared_cluster_a_deadline_and_a_deletion_stop_the_job_and_nothing_else() {
    let (cluster, _ray, ray) = start("ray").await;
    let late = LiveRayJob::create(&cluster, on_shared_cluster("late", "K8sJobMode")).await;
    assert!(late.says("ClusterNotFound").await.contains("shared"));
    make_shared_cluster(&cluster).await;
    let id = late.runs(1).await.job_id;

    let mut twin = on_shared_cluster("twin", "HTTPMode");
    twin["spec"]["jobId"] = id.into();
    let message = LiveRayJob::create(&cluster, twin).await.says("SubmissionFailed").await;
    assert!(message.contains("already has a job with the id"), "{message}");
    let by_hand =
        LiveRayJob::create(&cluster, on_shared_cluster("by-hand", "InteractiveMode")).await;
    by_hand.until("to wait", |status, _| status.job_deployment_status == "Waiting").await;
    ray.submit("shared", "mine", &entrypoint("by-hand", Duration::from_hours(1), 0));
    by_hand.edit(json!({"jobId": "mine"})).await;
    by_hand.runs(1).await;

    late.edit(json!({"activeDeadlineSeconds": 1})).await;
    let (status, _) = late.reaches(Phase::Failed).await;
    assert_eq!((&*status.reason, &*status.job_status), ("DeadlineExceeded", "STOPPED"));
    assert_eq!([ends(&ray, "late"), ends(&ray, "by-hand")], [[Some(RunEnd::Stopped)], [None]]);
    cluster.kubectl(&["delete", "rayjob", "by-hand", "late"]).await.success();
    assert_eq!(ends(&ray, "by-hand"), [Some(RunEnd::Stopped)]);

    let unheard = LiveRayJob::create(&cluster, on_shared_cluster("unheard", "HTTPMode")).await;
    unheard.runs(1).await;
    ray.set("shared", Behaviour::Hung);
    assert!(unheard.says("DashboardUnreachable").await.ends_with("no answer in 10s"));
    cluster.kubectl(&["delete", "rayjob", "unheard", "--timeout=2m"]).await.success();
    assert_eq!(names(&cluster, "rayclusters").await, "raycluster.ray.io/shared\n");
}

#[tokio::test]
async fn a_queue_holds_a_job_until_the_last_ones_cluster_has_gone_and_may_preempt_it() {
    let (cluster, _all, ray) = start("all").await;
    // The shared cluster takes two.
    let spec = json!({"namespaces": [cluster.namespace], "quota": {"pods": "6"}, "preemption": {"withinQueue": true}});
    let queue = json!({"apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "q"}, "spec": spec});
    cluster.apply(&queue.to_string()).await;
    cluster.kubectl(&["create", "priorityclass", "urgent", "--value=10"]).await.success();
    cluster.kubectl(&["wait", "queue/q", "--for=jsonpath={.status.admitted}=0"]).await.success();
    make_shared_cluster(&cluster).await;

    let mut large = held("large", "HTTPMode");
    for field in ["replicas", "maxReplicas"] {
        large["spec"]["rayClusterSpec"]["workerGroupSpecs"][0][field] = 9.into();
    }
    LiveRayJob::create(&cluster, large).await.says("NeverFits").await;
    let first = LiveRayJob::create(&cluster, held("first", "K8sJobMode")).await;
    first.runs(1).await;
    let guest = LiveRayJob::create(&cluster, on_shared_cluster("guest", "HTTPMode")).await;
    guest.runs(1).await;
    let second = LiveRayJob::create(&cluster, held("second", "HTTPMode")).await;
    second.says("WaitingForQuota").await;

    // A deleted job's pods hold its quota, though its cluster owns them. No collector runs here.
    cluster.slipway(&["delete", "first"]).await.success();
    has_events(&cluster, &first.uid, "created queued admitted running deleted").await;
    assert_eq!(second.reaches(Phase::Queued).await.1.run, None);
    let all_of_first = ["delete", "rayclusters,pods", "-l=ray.io/originated-from-cr-name=first"];
    cluster.kubectl(&all_of_first).await.success();
    second.runs(1).await;

    let mut urgent = held("urgent", "K8sJobMode");
    urgent["metadata"]["labels"] = json!({"ray.io/priority-class-name": "urgent"});
    LiveRayJob::create(&cluster, urgent).await.runs(1).await;
    assert_eq!(ends(&ray, "second"), [Some(RunEnd::Stopped)]);
    ray.end("urgent", RunEnd::Finished);
    second.runs(2).await;
    ray.end("second", RunEnd::Finished);
    assert_eq!(second.has_cleaned_up().await.retries, 0);
    let life = "created queued admitted running preempted admitted running succeeded";
    has_events(&cluster, &second.uid, life).await;
}

#[tokio::test]
async fn a_job_deletes_itself_only_once_history_has_it_without_its_password() {
    let (mut cluster, _all, ray) = start("all").await;
    let mut manifest = held("a", "HTTPMode");
    let rule = |policy: &str| json!({"policy": policy, "condition": {"jobStatus": "SUCCEEDED"}});
    let spec = &mut manifest["spec"];
    spec["shutdownAfterJobFinishes"] = false.into();
    spec["deletionStrategy"] =
        json!({"deletionRules": [rule("DeleteWorkers"), rule("DeleteSelf")]});
    spec["rayClusterSpec"]["headGroupSpec"]["rayStartParams"] =
        json!({"redis-password": "hunter2"});
    let job = LiveRayJob::create(&cluster, manifest).await;
    job.runs(1).await;
    cluster.sandbox.stop_store(Store::Postgres).await;
    ray.end("a", RunEnd::Finished);
    job.until("to wait for history", |_, it| it.message.ends_with("once history has it.")).await;
    assert_eq!(names(&cluster, "rayclusters").await, "");
    cluster.sandbox.start_store(Store::Postgres).await.unwrap();
    has_events(&cluster, &job.uid, "created running succeeded deleted").await;
    let stored = cluster.server().manifest(&job.uid).await.unwrap();
    assert!(!stored.to_string().contains("hunter2"), "{stored}");
    let refused = cluster.slipway(&["rerun", "a"]).await;
    assert!(refused.stderr.contains("spec.rayClusterSpec.headGroupSpec"), "{refused:?}");
}

#[tokio::test]
async fn a_job_that_kuberay_runs_is_observed_and_then_taken_over_as_it_runs() {
    let (cluster, service, ray) = start("ray").await;
    make_shared_cluster(&cluster).await;
    cluster
        .kubectl(&["wait", "raycluster/shared", "--for=jsonpath={.status.state}=ready"])
        .await
        .success();
    service.stop(Signal::TERM).await;

    let observer = cluster.serve("all", &["--observe"]).await;
    let job = LiveRayJob::create(&cluster, on_shared_cluster("a", "K8sJobMode")).await;
    ray.submit("shared", "a-theirs", &entrypoint("a", Duration::from_hours(1), 0));
    let status = json!({
        "jobDeploymentStatus": "Running", "jobStatus": "RUNNING", "jobId": "a-theirs",
        "rayClusterName": "shared", "startTime": "2020-01-01T00:00:00Z",
    });
    merge(&cluster, "rayjob/a", json!({"status": status})).await;
    has_events(&cluster, &job.uid, "created running").await;
    let untouched = cluster.get("rayjob/a").await.unwrap();
    assert_eq!(
        (&untouched["status"], &untouched["metadata"]["finalizers"]),
        (&status, &Value::Null)
    );
    observer.stop(Signal::TERM).await;

    let all = cluster.serve("all", &[StandIn::ROUTE]).await;
    let other = LiveRayJob::create(&cluster, on_shared_cluster("b", "HTTPMode")).await;
    job.until("to be followed", |_, it| it.run.iter().any(|run| run.head.is_some())).await;
    ray.end("a", RunEnd::Finished);
    has_events(&cluster, &job.uid, "created running succeeded").await;
    assert_eq!(ends(&ray, "a"), [Some(RunEnd::Finished)]);

    other.runs(1).await;
    all.stop(Signal::TERM).await;
    cluster.kubectl(&["delete", "rayjob/b", "--wait=false"]).await.success();
    assert!(cluster.slipway(&["release-pods"]).await.success().contains("rayjob"));
    eventually("the released job to go", async || {
        let left = names(&cluster, "rayjobs").await;
        ensure!(left == "rayjob.ray.io/a\n", "{left}");
        Ok(())
    })
    .await;
}
