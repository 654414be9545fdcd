//! RayJobs on real Ray, under its token.

use anyhow::{Context, ensure};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::{Value, json};
use slipway_client::{Outcome, Phase};
use slipway_resources::manifest;
use slipway_tests::ray::{LiveRayJob, TIMEOUT, attempts, has_events};
use slipway_tests::{Cluster, Pod, Private, eventually_within, example, fleet};

const PROGRAM: &str = include_str!("../../../../fixtures/training/ray_sum.py");
const DOOMED: &str = "node-2";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// The example's job under another name, with the test's program in place of the example's.
async fn job(cluster: &Cluster, name: &str, entrypoint: &str) -> Value {
    let mut documents = manifest::read(example("ray-job.yaml").as_bytes()).unwrap();
    documents[0].object["data"] = json!({"sum.py": PROGRAM});
    cluster.apply(&documents[0].object.to_string()).await;
    let mut job = documents.remove(1).object;
    job["metadata"]["name"] = name.into();
    job["spec"]["entrypoint"] = entrypoint.into();
    job
}

/// A job whose cluster is one head, which stays.
async fn on_a_head(cluster: &Cluster, name: &str, mode: &str, entrypoint: &str) -> Value {
    let mut job = job(cluster, name, entrypoint).await;
    job["spec"]["submissionMode"] = mode.into();
    job["spec"]["shutdownAfterJobFinishes"] = false.into();
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"] = json!([]);
    job
}

/// Starts a job with its head and its submitter on `node`, and one of its workers on the node that
/// will be lost. It has no retries.
async fn start_on_three_nodes(cluster: &Cluster, program: &str) -> LiveRayJob {
    let mut job = job(cluster, "sum", &format!("python /srv/code/sum.py {program}")).await;
    let submitter = json!({"name": "submit", "image": super::IMAGE});
    job["spec"]["submitterPodTemplate"] =
        json!({"spec": {"containers": [submitter], "nodeSelector": {HOSTNAME: "node"}}});
    let spec = &mut job["spec"]["rayClusterSpec"];
    spec["headGroupSpec"]["template"]["spec"]["nodeSelector"] = json!({HOSTNAME: "node"});
    let workers = json!({"matchLabels": {"ray.io/node-type": "worker"}});
    let doomed = json!({"key": HOSTNAME, "operator": "In", "values": [DOOMED]});
    let worker = &mut spec["workerGroupSpecs"][0]["template"]["spec"];
    worker["affinity"] = json!({
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": HOSTNAME, "labelSelector": workers},
        ]},
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "preference": {"matchExpressions": [doomed]}},
        ]},
    });
    worker["tolerations"] = json!([{"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}]);
    LiveRayJob::create(cluster, job).await
}

async fn pods(cluster: &Cluster, selector: &str) -> Vec<Pod> {
    let pods = cluster.pods().list(&ListParams::default().labels(selector)).await.unwrap().items;
    pods.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).collect()
}

/// Waits until the submitter has printed a total from the two workers that there are now. Returns
/// the submitter's name and the workers' nodes.
async fn sums_on_two_workers(cluster: &Cluster) -> (String, Vec<String>) {
    eventually_within(TIMEOUT, "a total from both workers", async || {
        let workers = pods(cluster, "ray.io/node-type=worker").await;
        let names = Vec::from_iter(workers.iter().map(Pod::name_any)).join(" ");
        let submitter =
            pods(cluster, "job-name=sum").await.pop().context("no submitter")?.name_any();
        let log = cluster.kubectl(&["logs", &submitter]).await.ok()?;
        ensure!(log.contains(&format!("total 20100 from 2 workers: {names}")), "{names}: {log}");
        Ok((submitter, workers.into_iter().filter_map(|pod| pod.spec?.node_name).collect()))
    })
    .await
}

async fn in_head(cluster: &Cluster, name: &str, command: &[&str]) -> String {
    let head = pods(cluster, &format!("ray.io/cluster={name},ray.io/node-type=head")).await;
    let exec = ["exec", &head[0].name_any(), "-c", "ray", "--"];
    cluster.kubectl(&[&exec, command].concat()).await.success()
}

async fn driver_log(cluster: &Cluster, name: &str) -> String {
    let logs = ["logs", name, "--replica=driver"];
    eventually_within(TIMEOUT, "the entrypoint's log", async || cluster.slipway(&logs).await.ok())
        .await
}

#[tokio::test]
async fn a_job_computes_on_two_workers_and_outlives_its_submitter_and_a_workers_node() {
    let cluster = Private::start_with(fleet(3, &["ray"])).await;
    let job = start_on_three_nodes(&cluster, "tasks").await;
    let status = job.runs(1).await;
    let (submitter, nodes) = sums_on_two_workers(&cluster).await;
    assert!(nodes.contains(&DOOMED.to_owned()), "{nodes:?}");

    cluster.kubectl(&["delete", "pod", &submitter, "--grace-period=1"]).await.success();
    assert_ne!(sums_on_two_workers(&cluster).await.0, submitter);
    cluster.power_off(DOOMED).await;
    eventually_within(TIMEOUT, "a worker in place of the lost one", async || {
        let (_, nodes) = sums_on_two_workers(&cluster).await;
        ensure!(!nodes.contains(&DOOMED.to_owned()), "{nodes:?}");
        Ok(())
    })
    .await;

    in_head(&cluster, &status.ray_cluster_name, &["touch", "/tmp/finish"]).await;
    let record = job.has_cleaned_up().await;
    assert_eq!(attempts(&record), [(1, Outcome::Succeeded, "Completed")]);
    has_events(&cluster, &job.uid, "created running succeeded").await;
    assert_eq!(driver_log(&cluster, "sum").await.matches("Connected to Ray cluster").count(), 1);
}

#[tokio::test]
async fn a_job_that_falls_with_a_workers_node_runs_again_and_uses_no_retry() {
    let cluster = Private::start_with(fleet(3, &["ray"])).await;
    let job = start_on_three_nodes(&cluster, "actors").await;
    let first = job.runs(1).await;
    assert!(sums_on_two_workers(&cluster).await.1.contains(&DOOMED.to_owned()));

    cluster.power_off(DOOMED).await;
    let second = job.runs(2).await;
    assert!(second.ray_cluster_name != first.ray_cluster_name && second.job_id != first.job_id);
    sums_on_two_workers(&cluster).await;
    in_head(&cluster, &second.ray_cluster_name, &["touch", "/tmp/finish"]).await;
    let (status, record) = job.reaches(Phase::Succeeded).await;
    let outcomes = Vec::from_iter(record.attempts.iter().map(|attempt| attempt.outcome));
    assert_eq!(outcomes, [Outcome::Disrupted, Outcome::Succeeded], "{record:#?}");
    assert_eq!((record.retries, status.failed), (0, Some(0)));
    has_events(&cluster, &job.uid, "created running restarting running succeeded").await;
}

#[tokio::test]
async fn the_example_prints_pi_and_its_cluster_goes() {
    let cluster = Cluster::shared().await;
    cluster.provide("ray").await;
    let submit = ["submit", "-f", "-"];
    cluster.slipway_with_input(&submit, &example("ray-job.yaml")).await.success();
    let record = LiveRayJob::named(&cluster, "darts").await.has_cleaned_up().await;
    assert_eq!(record.phase, Phase::Succeeded, "{record:#?}");
    let log = cluster.slipway(&["logs", "darts", "--replica=submitter"]).await.success();
    assert!(log.contains("pi = 3.14, from 2 workers"), "{log}");
    assert_eq!(cluster.kubectl(&["get", "rayclusters", "-o=name"]).await.success(), "");
}

#[tokio::test]
async fn a_sidecar_submits_all_that_the_manifest_gives() {
    let cluster = Cluster::shared().await;
    cluster.provide("ray").await;
    let program = "import os, ray; ray.init(); \
                   print(os.environ['WORD'], ray.available_resources().get('disk'), ray.get_runtime_context().worker.core_worker.get_job_config().metadata['team'])";
    let mut job =
        on_a_head(&cluster, "side", "SidecarMode", &format!("python -c \"{program}\"")).await;
    let spec = &mut job["spec"];
    spec["runtimeEnvYAML"] = r#"env_vars: {WORD: "it's `id` $(RAY_JOB_SUBMISSION_ID) $$"}"#.into();
    spec["metadata"] = json!({"team": "vision"});
    spec["entrypointResources"] = r#"{"disk": 1}"#.into();
    spec["entrypointNumCpus"] = 0.5.into();
    spec["rayClusterSpec"]["headGroupSpec"]["resources"] = json!({"disk": "3", "cpu": "1"});
    LiveRayJob::create(&cluster, job).await.reaches(Phase::Succeeded).await;
    let log = driver_log(&cluster, "side").await;
    assert!(log.contains("it's `id` $(RAY_JOB_SUBMISSION_ID) $$ 2.0 vision"), "{log}");
}

#[tokio::test]
async fn slipway_and_a_user_submit_over_http_and_a_deadline_stops_the_job_in_ray() {
    let cluster = Cluster::shared().await;
    cluster.provide("ray").await;
    let crash = "echo $THROWS darts; exit 3";
    let failing =
        LiveRayJob::create(&cluster, on_a_head(&cluster, "http", "HTTPMode", crash).await).await;
    let (status, record) = failing.reaches(Phase::Failed).await;
    assert_eq!((&*status.job_status, &*status.reason), ("FAILED", "AppFailed"));
    assert_eq!(record.message, "The entrypoint exited with code 3.");
    assert!(driver_log(&cluster, "http").await.contains("500000 darts"));

    let name = status.ray_cluster_name;
    let on_it = async |job: &str, mut spec: Value| {
        spec["clusterSelector"] = json!({"ray.io/cluster": name});
        let job = json!({"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": job}, "spec": spec});
        LiveRayJob::create(&cluster, job).await
    };
    let unusable = json!({"submissionMode": "HTTPMode", "entrypoint": "true", "runtimeEnvYAML": "env_vars: {A: 1}"});
    let (status, _) = on_it("unusable", unusable).await.reaches(Phase::Failed).await;
    assert_eq!(status.message, "Ray failed the job (JOB_SUPERVISOR_ACTOR_START_FAILURE).");
    assert!(driver_log(&cluster, "unusable").await.contains("env_vars"));

    let late =
        on_it("late", json!({"submissionMode": "HTTPMode", "entrypoint": "sleep 100000"})).await;
    late.runs(1).await;
    late.edit(json!({"activeDeadlineSeconds": 1})).await;
    let (status, _) = late.reaches(Phase::Failed).await;
    assert_eq!((&*status.job_status, &*status.reason), ("STOPPED", "DeadlineExceeded"));

    let by_hand = on_it("by-hand", json!({"submissionMode": "InteractiveMode"})).await;
    by_hand.says("WaitingForSubmission").await;
    let submit = "ray job submit --address http://127.0.0.1:8265 --no-wait --submission-id mine -- echo by hand";
    in_head(&cluster, &name, &["sh", "-c", submit]).await;
    by_hand.edit(json!({"jobId": "mine"})).await;
    by_hand.reaches(Phase::Succeeded).await;
    assert!(driver_log(&cluster, "by-hand").await.contains("by hand"));
}
