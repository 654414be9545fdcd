//! Jobs that another operator began: first observed, then taken over.
//!
//! The test plays that operator, and makes pods, Services and status as Training Operator 1.9 and
//! KubeDL were seen to.

use anyhow::ensure;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, LiveJob, Private, Shape, Signal, eventually, run};

use crate::history::{LIFE, ask, assert_recorded};
use crate::tools::{fetch, items};

const SCRIPT: &str = "until [ -e /tmp/done ]; do sleep 1; done";

struct Theirs {
    job: LiveJob,
    /// What its conditions' reasons start with.
    prefix: &'static str,
    pods: Vec<String>,
}

impl Theirs {
    async fn start(cluster: &Cluster, group: Group, name: &str) -> Self {
        let manifest =
            JobManifest::new(group, Framework::TensorFlow, name).role("Worker", 2, "Never", SCRIPT);
        let mut spec =
            manifest.json["spec"]["tfReplicaSpecs"]["Worker"]["template"]["spec"].clone();
        spec["restartPolicy"] = "Never".into();
        let job = manifest.create(cluster).await;
        let (keys, operator, prefix) = match group {
            Group::Kubeflow => {
                ("training.kubeflow.org/", ("operator-name", "tfjob-controller"), "TFJob")
            }
            _ => ("", ("group-name", "training.kubedl.io"), "Job"),
        };
        let owner = owner(group, &job);
        let mut pods = Vec::new();
        for index in ["0", "1"] {
            let labels = [
                operator,
                ("job-name", name),
                ("replica-type", "worker"),
                ("replica-index", index),
            ];
            let labels: Value =
                labels.map(|(key, value)| (format!("{keys}{key}"), value)).into_iter().collect();
            let name = format!("{name}-worker-{index}");
            let metadata = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
            let ports = json!([{"name": "tfjob-port", "port": 2222}]);
            let headless = json!({"clusterIP": "None", "selector": labels, "ports": ports});
            let mut pod = object("Pod", &metadata, &spec);
            if group == Group::Kubeflow && index == "0" {
                pod["metadata"]["labels"]["training.kubeflow.org/job-role"] = "master".into();
            }
            cluster.apply(&format!("{pod}\n{}", object("Service", &metadata, &headless))).await;
            pods.push(format!("pod/{name}"));
        }
        for pod in &pods {
            cluster
                .kubectl(&["wait", "--for=condition=Ready", "--timeout=3m", pod])
                .await
                .success();
        }
        let theirs = Self { job, prefix, pods };
        // KubeDL stores no `Created` for a new job.
        let conditions = [("Created", "True"), ("Running", "True")];
        theirs.set_status(&conditions[usize::from(group == Group::KubeDl)..], "active").await;
        theirs
    }

    async fn set_status(&self, conditions: &[(&str, &str)], count: &str) {
        let created = self.job.api.get(&self.job.name).await.unwrap().metadata.creation_timestamp;
        let condition = |(name, status): &(&str, &str)| {
            json!({
                "type": name, "status": status, "reason": format!("{}{name}", self.prefix),
                "lastUpdateTime": created, "lastTransitionTime": created,
            })
        };
        let conditions: Vec<_> = conditions.iter().map(condition).collect();
        let status = json!({"conditions": conditions, "replicaStatuses": {"Worker": {count: 2}}, "startTime": created});
        let patch = Patch::Merge(json!({"status": status}));
        self.job.api.patch_status(&self.job.name, &PatchParams::default(), &patch).await.unwrap();
    }

    async fn let_end(&self, cluster: &Cluster) {
        // The first worker's success ends the job, so it goes last.
        for pod in self.pods.iter().rev() {
            cluster.kubectl(&["exec", pod, "--", "touch", "/tmp/done"]).await;
            let ended = "--for=jsonpath={.status.phase}=Succeeded";
            cluster.kubectl(&["wait", ended, "--timeout=3m", pod]).await.success();
        }
    }

    /// Edits the job, and waits until Slipway has seen that and says why it does not act.
    async fn is_observed_because(&self, cluster: &Cluster, why: &str) {
        self.job
            .patch(json!({"metadata": {"annotations": {"test": format!("because {why}")}}}))
            .await;
        eventually(why, async || {
            let row = ask(cluster, &format!("jobs/{}", self.job.uid)).await?;
            ensure!(row["phase"] == "Running" && row["message"].to_string().contains(why), "{row}");
            Ok(())
        })
        .await;
    }
}

fn owner(group: Group, job: &LiveJob) -> Value {
    json!({
        "apiVersion": group.api_version(), "kind": "TFJob", "name": job.name, "uid": job.uid,
        "controller": true, "blockOwnerDeletion": true,
    })
}

fn object(kind: &str, metadata: &Value, spec: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
}

async fn replicas(cluster: &Cluster) -> Vec<Value> {
    let all = cluster.get("pods,services").await.unwrap();
    items(&all["items"]).iter().map(|it| it["metadata"]["uid"].clone()).collect()
}

/// Every write leaves its manager's name on the object, and an Event names its source.
async fn assert_untouched(cluster: &Cluster) {
    let kinds = "pods,services,events,tfjobs.kubeflow.org,tfjobs.training.kubedl.io";
    let all = cluster.kubectl(&["get", kinds, "--show-managed-fields", "-o=json"]).await.success();
    assert!(all.contains("managedFields") && !all.contains("\"slipway"), "{all}");
}

async fn prune_our_status(cluster: &Cluster, crd: &str) {
    let ours = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/slipway";
    let patch = json!([{"op": "remove", "path": ours}]).to_string();
    cluster.kubectl(&["patch", "crd", crd, "--type=json", "-p", &patch]).await.success();
}

#[tokio::test]
async fn jobs_are_observed_with_no_write_and_then_adopted_with_their_pods() {
    let cluster = Private::start(Shape::Node).await;
    let kubectl =
        async |line: &str| cluster.kubectl(&Vec::from_iter(line.split(' '))).await.success();
    prune_our_status(&cluster, "tfjobs.kubeflow.org").await;
    prune_our_status(&cluster, "tfjobs.training.kubedl.io").await;
    let (kubeflow, kubedl, finished, ..) = tokio::join!(
        Theirs::start(&cluster, Group::Kubeflow, "kubeflow"),
        Theirs::start(&cluster, Group::KubeDl, "kubedl"),
        Theirs::start(&cluster, Group::Kubeflow, "finished"),
        cluster.serve("status", &[]),
        cluster.serve("server", &[]),
    );
    let before = replicas(&cluster).await;

    let observer = cluster.serve("training", &["--observe"]).await;
    for theirs in [&kubeflow, &kubedl, &finished] {
        theirs.is_observed_because(&cluster, "--observe").await;
    }
    finished.let_end(&cluster).await;
    finished.set_status(&[("Running", "False"), ("Succeeded", "True")], "succeeded").await;
    assert_recorded(&cluster, &finished.job.uid, &LIFE).await;
    let attempts = ask(&cluster, &format!("jobs/{}/attempts", finished.job.uid)).await.unwrap();
    assert_eq!(items(&attempts["items"]).len(), 2);
    observer.stop(Signal::TERM).await;

    // The second one has the image of an operator, and none of its rights.
    kubectl("create namespace kubeflow").await;
    kubectl("-n kubeflow create deployment operator --image=kubeflow/training-operator").await;
    kubectl("-n default create deployment idle --image=kubedl/kubedl").await;
    kubectl("create clusterrole operator --verb=update --resource=tfjobs.kubeflow.org/status")
        .await;
    kubectl("create clusterrolebinding operator --clusterrole=operator --serviceaccount=kubeflow:default").await;
    let training = cluster.serve("training", &[]).await;
    kubeflow.is_observed_because(&cluster, "scale deployment/operator").await;
    kubedl.is_observed_because(&cluster, "slipway crds").await;
    let doctor = cluster.slipway(&["doctor"]).await;
    for said in ["kubeflow/operator runs TFJob\n", "FAIL  CRDs      would drop status.slipway"] {
        assert!(doctor.code == Some(1) && doctor.stdout.contains(said), "{doctor:?}");
    }
    assert_untouched(&cluster).await;

    let crds = cluster.slipway(&["crds"]).await.success();
    let apply = ["apply", "--server-side", "--force-conflicts", "-f", "-"];
    run(cluster.command(cluster.access.kubectl(), &apply), &crds).await.success();
    kubedl.job.reaches(Phase::Running).await;
    let metrics = fetch(&format!("{}/metrics", training.url)).await.unwrap();
    assert!(metrics.contains(r#"held_back{kind="tfjobs.kubeflow.org"} 1"#), "{metrics}");
    kubectl("-n kubeflow scale deployment/operator --replicas=0").await;
    kubeflow.job.reaches(Phase::Running).await;
    assert_eq!(replicas(&cluster).await, before);
    let adopted = cluster.get("tfjobs.training.kubedl.io/kubedl").await.unwrap();
    let first = &adopted["status"]["conditions"][0];
    assert_eq!(first["type"], "Created");
    assert_eq!(first["lastTransitionTime"], adopted["metadata"]["creationTimestamp"]);
    let doctor = cluster.slipway(&["doctor"]).await.success();
    assert!(doctor.contains("are current") && doctor.contains("no known operator"), "{doctor}");

    for theirs in [&kubeflow, &kubedl] {
        theirs.let_end(&cluster).await;
        let record = theirs.job.reaches(Phase::Succeeded).await;
        assert!(record.attempts.iter().all(|attempt| attempt.number == 1), "{record:#?}");
        assert_recorded(&cluster, &theirs.job.uid, &LIFE).await;
    }
    assert_recorded(&cluster, &finished.job.uid, &LIFE).await;
}

fn kubedl_job(name: &str) -> JobManifest {
    JobManifest::new(Group::KubeDl, Framework::TensorFlow, name).role("Worker", 1, "Never", "")
}

#[tokio::test]
async fn kubedls_tensorboard_is_kept_until_its_settings_change() {
    const CONFIG: &str = "kubedl.io/tensorboard-config";
    let cluster = Private::start(Shape::ApiOnly).await;
    let job = kubedl_job("a").annotation(CONFIG, r#"{"logDir": "/old"}"#).create(&cluster).await;
    let metadata = json!({
        "name": "a-tensorboard-0",
        "labels": {"job-name": "a", "replica-type": "tensorboard", "replica-index": "0"},
        "ownerReferences": [owner(Group::KubeDl, &job)],
    });
    let spec = json!({"containers": [{"name": "tensorboard", "image": "busybox"}]});
    cluster.apply(&object("Pod", &metadata, &spec).to_string()).await;
    let board = async || cluster.get("pod/a-tensorboard-0").await;
    let theirs = board().await.unwrap()["metadata"]["uid"].take();

    let _training = cluster.serve("training", &["--kinds=tfjobs.training.kubedl.io"]).await;
    let uid_once = async |log_dir: &str| {
        eventually(log_dir, async || {
            let mut metadata = board().await?["metadata"].take();
            ensure!(metadata["annotations"][CONFIG].to_string().contains(log_dir), "{metadata}");
            Ok(metadata["uid"].take())
        })
        .await
    };
    assert_eq!(uid_once("/old").await, theirs);
    job.patch(json!({"metadata": {"annotations": {CONFIG: r#"{"logDir": "/new"}"#}}})).await;
    assert_ne!(uid_once("/new").await, theirs);
}

#[tokio::test]
async fn a_run_that_kubedls_cron_started_holds_back_the_next_and_is_never_pruned() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let cron = json!({"schedule": "@every 1s", "concurrencyPolicy": "Forbid", "historyLimit": 0});
    let job = kubedl_job("a").policy("cronPolicy", cron).create(&cluster).await;
    let succeed = async |job: &LiveJob| {
        let conditions = json!([{"type": "Succeeded", "status": "True", "reason": "JobSucceeded"}]);
        let status = json!({"status": {"conditions": conditions, "replicaStatuses": {}}});
        let options = PatchParams::default();
        job.api.patch_status(&job.name, &options, &Patch::Merge(status)).await.unwrap();
    };
    succeed(&job).await;
    let mut run = kubedl_job("a-1700000000");
    run.json["metadata"]["labels"] = json!({"kubedl.io/cron-name": "a"});
    run.json["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "apps.kubedl.io/v1alpha1", "kind": "Cron", "name": "a", "uid": "1",
        "controller": true,
    }]);
    let run = run.create(&cluster).await;
    // It never ends, and the schedule must ignore it.
    let mut rerun = kubedl_job("a-1600000000-abcde");
    rerun.json["metadata"]["labels"] =
        json!({"kubedl.io/cron-name": "a", "slipway.dev/rerun-of": "u"});
    rerun.create(&cluster).await;
    let runs = async || {
        let scheduled = "-l=kubedl.io/cron-name=a,!slipway.dev/rerun-of";
        let list = ["get", "tfjobs.training.kubedl.io", scheduled, "-o=name"];
        cluster.kubectl(&list).await.success().lines().count()
    };

    let flags = ["--kinds=tfjobs.training.kubedl.io", "--history-wait=0s"];
    let _training = cluster.serve("training", &flags).await;
    let schedule_moves_on = async || {
        let first = job.reaches(Phase::Succeeded).await.last_schedule_time;
        eventually("the next time on the schedule", async || {
            ensure!(job.reaches(Phase::Succeeded).await.last_schedule_time > first);
            Ok(())
        })
        .await;
    };
    schedule_moves_on().await;
    assert_eq!(runs().await, 1);
    succeed(&run).await;
    eventually("the next run", async || {
        ensure!(runs().await == 2);
        Ok(())
    })
    .await;
    schedule_moves_on().await;
    assert_eq!(runs().await, 2);
}

#[tokio::test]
async fn one_command_frees_the_pods_of_a_slipway_that_is_down() {
    let cluster = Private::start(Shape::ApiOnly).await;
    let training = cluster.serve("training", &["--disable-istio-sidecar"]).await;
    let job = JobManifest::workers("a", 1, "Never", "true").create(&cluster).await;
    let labels = job.has_pods(&["worker-0"]).await.remove(0).metadata.labels.unwrap();
    assert_eq!(labels["sidecar.istio.io/inject"], "false");
    training.stop(Signal::KILL).await;
    cluster.kubectl(&["delete", "pod/a-worker-0", "--wait=false"]).await.success();

    assert!(cluster.slipway(&["release-pods", "--dry-run"]).await.success().contains("a-worker-0"));
    assert_eq!(job.pods().await.unwrap().len(), 1);
    for (name, annotation) in [("ours", "slipway.dev/format"), ("theirs", "note")] {
        let finalizers = ["ray.io/gcs-ft-redis-cleanup-finalizer", "example.com/other"];
        let ray = json!({
            "apiVersion": "ray.io/v1", "kind": "RayCluster",
            "metadata": {"name": name, "annotations": {annotation: "2"}, "finalizers": finalizers},
            "spec": {"headGroupSpec": {"template": {}}},
        });
        cluster.apply(&ray.to_string()).await;
    }
    cluster.slipway(&["release-pods", "-A"]).await.success();
    let left = cluster.get("rayclusters").await.unwrap()["items"].take();
    assert_eq!(left[0]["metadata"]["finalizers"], json!(["example.com/other"]));
    assert_eq!(left[1]["metadata"]["finalizers"].as_array().unwrap().len(), 2);
    assert_eq!(job.pods().await.unwrap().len(), 0);
}
