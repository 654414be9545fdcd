//! TrainJobs on the real frameworks, and under Kubeflow's current SDK.

mod progress;
mod slow;

use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::kinds::JobKind;
use slipway_sandbox::Environment;
use slipway_tests::{Cluster, LiveJob, Private, WHOLE_TEST, example, fleet, run_within};

const API_VERSION: &str = "trainer.kubeflow.org/v1alpha1";

fn manifest(name: &str, runtime: &str, trainer: Value) -> Value {
    json!({
        "apiVersion": API_VERSION, "kind": "TrainJob", "metadata": {"name": name},
        "spec": {"runtimeRef": {"name": runtime}, "trainer": trainer},
    })
}

async fn find(cluster: &Cluster, name: &str) -> LiveJob {
    let kind = JobKind::find(API_VERSION, "TrainJob").unwrap();
    LiveJob::find(cluster, kind, &cluster.namespace, name).await
}

/// Waits until the job has succeeded with no retry, and finds each line in its pod's log.
async fn ends_with(cluster: &Cluster, name: &str, lines: &[(&str, &str)]) {
    let record = find(cluster, name).await.reaches(Phase::Succeeded).await;
    assert_eq!(record.retries, 0, "{record:#?}");
    for (pod, line) in lines {
        let log = cluster.log_of_succeeded(&format!("{name}-{pod}")).await;
        assert!(log.contains(line), "{pod} did not print {line:?}:\n{log}");
    }
}

/// `trainer_tour.py` holds the calls and what they must return.
async fn tour(cluster: &Cluster, part: &str, framework: &str) -> String {
    let python = Environment::named("pytorch").unwrap().install().await.unwrap().join("bin/python");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/train_jobs/trainer_tour.py");
    let image = Environment::named(framework).unwrap().image;
    let mut tour = cluster.command(python, &["-I", script, part, &cluster.namespace, image]);
    tour.arg(cluster.access.shared_dir());
    tour.env("no_proxy", "127.0.0.1").env("NO_PROXY", "127.0.0.1");
    run_within(WHOLE_TEST, tour, "").await.success()
}

#[tokio::test]
async fn the_sdk_trains_a_function_on_two_nodes_through_a_drain() {
    let cluster = Private::start_with(fleet(3, &["pytorch"])).await;
    let printed = tour(&cluster, "torch", "pytorch").await;
    assert!(printed.ends_with("the job and its pods are gone\n"), "{printed}");
}

#[tokio::test]
async fn the_example_fits_a_line_and_reports_its_progress() {
    let cluster = Cluster::shared().await;
    cluster.provide("pytorch").await;
    cluster.apply(&example("train-job.yaml")).await;
    let lines = ["node-0-0", "node-0-1"].map(|pod| (pod, "y = 3.00x + 2.00"));
    ends_with(&cluster, "line-fit", &lines).await;
    let described = cluster.slipway(&["describe", "line-fit"]).await.success();
    assert!(described.contains("100%") && described.contains("loss=0.0000"), "{described}");
}

#[tokio::test]
async fn a_trainer_starts_after_its_initializer_and_finds_the_data_in_the_jobs_claim() {
    let cluster = Cluster::shared().await;
    let class = &cluster.namespace;
    let storage = json!({"storage": "1Mi"});
    // The sandbox has no provisioner.
    let volume = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": class},
        "spec": {
            "storageClassName": class, "accessModes": ["ReadWriteMany"], "capacity": storage,
            "hostPath": {"path": cluster.access.shared_dir().join(class), "type": "DirectoryOrCreate"},
        },
    });
    let claim = json!({"metadata": {"name": "initializer"}, "spec": {
        "storageClassName": class, "accessModes": ["ReadWriteMany"],
        "resources": {"requests": storage},
    }});
    let step = |name: &str, ancestor: &str, script: &str| {
        let container = json!({
            "name": name, "image": "busybox", "command": ["sh", "-c", script],
            "volumeMounts": [{"name": "initializer", "mountPath": "/workspace"}],
        });
        json!({"name": name, "template": {
            "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": ancestor}},
            "spec": {"template": {"spec": {"containers": [container]}}},
        }})
    };
    let fetch =
        "until [ -e /workspace/go ]; do sleep 0.2; done; echo $STORAGE_URI >/workspace/data";
    let mut node =
        step("node", "trainer", "echo $JOB_COMPLETION_INDEX read $(cat /workspace/data)");
    node["dependsOn"] = json!([{"name": "dataset-initializer", "status": "Complete"}]);
    let runtime = json!({
        "apiVersion": API_VERSION, "kind": "TrainingRuntime", "metadata": {"name": "staged"},
        "spec": {"mlPolicy": {"numNodes": 1}, "template": {"spec": {
            "volumeClaimPolicies": [{"templates": [claim]}],
            "replicatedJobs": [step("dataset-initializer", "dataset-initializer", fetch), node],
        }}},
    });
    let mut job = manifest("staged", "staged", json!({"numNodes": 2}));
    job["spec"]["runtimeRef"]["kind"] = "TrainingRuntime".into();
    job["spec"]["initializer"] = json!({"dataset": {"storageUri": "s3://corpus/books"}});
    cluster.apply(&format!("{volume}\n{runtime}\n{job}")).await;

    let job = find(&cluster, "staged").await;
    job.has_pods(&["dataset-initializer-0-0"]).await;
    let initializer = "pod/staged-dataset-initializer-0-0";
    cluster
        .kubectl(&["wait", initializer, "--for=condition=Ready", "--timeout=3m"])
        .await
        .success();
    assert_eq!(job.pods().await.unwrap().len(), 1);
    std::fs::write(cluster.access.shared_dir().join(class).join("go"), "").unwrap();
    let lines =
        [("node-0-0", "0 read s3://corpus/books"), ("node-0-1", "1 read s3://corpus/books")];
    ends_with(&cluster, "staged", &lines).await;
    cluster.kubectl(&["delete", "persistentvolume", class, "--wait=false"]).await.success();
}
