//! Two versions of MPIJob in one CRD: coming from an earlier release, and from the MPI Operator.

use anyhow::ensure;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{Cluster, JobManifest, LiveJob, Private, Shape, eventually, run};

use crate::history::{LIFE, ask, assert_recorded};
use crate::tools::items;

const CRD: &str = "mpijobs.kubeflow.org";

fn mpi(group: Group, name: &str) -> JobManifest {
    let job = JobManifest::new(group, Framework::Mpi, name);
    job.role("Launcher", 1, "Never", "true").role("Worker", 1, "Never", "sleep 100000")
}

async fn kubectl(cluster: &Cluster, line: &str, input: &str) -> slipway_tests::Output {
    run(cluster.command(cluster.access.kubectl(), &Vec::from_iter(line.split(' '))), input).await
}

/// Replaces the CRD with one that marks no job, and stores the first of these versions.
async fn use_other_crd(cluster: &Cluster, versions: &[Group], status: Value) {
    let mut crd =
        json!(slipway_kinds::crds().iter().find(|it| it.metadata.name.as_deref() == Some(CRD)));
    let spec = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"type": "object", "properties": {"spec": spec, "status": status}});
    let version = |group: &Group| {
        json!({
            "name": group.version(), "served": true, "storage": *group == versions[0],
            "subresources": {"status": {}}, "schema": {"openAPIV3Schema": schema},
        })
    };
    crd["spec"]["versions"] = versions.iter().map(version).collect();
    kubectl(cluster, &format!("delete crd {CRD}"), "").await.success();
    kubectl(cluster, "create -f -", &crd.to_string()).await.success();
    kubectl(cluster, &format!("wait --for=condition=Established crd/{CRD}"), "").await.success();
}

async fn apply_our_crds(cluster: &Cluster) {
    let crds = cluster.slipway(&["crds"]).await.success();
    kubectl(cluster, "apply --server-side --force-conflicts -f -", &crds).await.success();
    eventually("both versions to be served with their mark", async || {
        for version in ["v1", "v2beta1"] {
            let path = format!("/apis/kubeflow.org/{version}/mpijobs");
            ensure!(cluster.kubectl(&["get", "--raw", &path]).await.ok()?.contains("mpi-version"));
        }
        Ok(())
    })
    .await;
}

fn any_status() -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

async fn names(cluster: &Cluster, kind: &str) -> Vec<String> {
    let all = cluster.get(kind).await.unwrap();
    items(&all["items"])
        .iter()
        .map(|it| it["metadata"]["name"].as_str().unwrap().to_owned())
        .collect()
}

#[tokio::test]
async fn a_job_keeps_the_version_that_it_was_created_in() {
    let cluster = Private::start(Shape::ApiOnly).await;
    use_other_crd(&cluster, &[Group::Kubeflow], any_status()).await;
    let stored = mpi(Group::Kubeflow, "stored").create(&cluster).await;
    apply_our_crds(&cluster).await;
    let new = mpi(Group::MpiOperator, "new").create(&cluster).await;

    // With no reconciler running, each is written through the other's version.
    for other in ["mpijobs.v2beta1.kubeflow.org/stored", "mpijobs.v1.kubeflow.org/new"] {
        kubectl(&cluster, &format!("--cache-dir= label {other} touched=yes"), "").await.success();
    }
    let rewritten = mpi(Group::MpiOperator, "stored").json.to_string();
    let refused = kubectl(&cluster, "--cache-dir= replace -f -", &rewritten).await;
    assert!(refused.stderr.contains("keeps the version that it was created in"), "{refused:?}");
    // kubectl prints either as v1.
    let exported = kubectl(&cluster, "get mpijobs.v1.kubeflow.org/new -o json", "").await.success();
    let mut copy = mpi(Group::Kubeflow, "copy");
    copy.json["spec"] = serde_json::from_str::<Value>(&exported).unwrap()["spec"].take();
    let checked =
        cluster.slipway_with_input(&["validate", "-f", "-"], &copy.json.to_string()).await;
    assert!(checked.stderr.contains("runs as kubeflow.org/v2beta1"), "{checked:?}");
    let copy = copy.create(&cluster).await;

    let _training = cluster.serve("training", &[]).await;
    for job in [&stored, &new, &copy] {
        job.has_pods(&["worker-0"]).await;
    }
    assert_eq!(names(&cluster, "roles").await, ["stored-launcher"]);
    assert_eq!(names(&cluster, "secrets").await, ["copy-ssh", "new-ssh"]);
    let listed = cluster.slipway(&["list", "-o", "json"]).await.success();
    assert_eq!(items(&serde_json::from_str::<Value>(&listed).unwrap()["items"]).len(), 3);
    cluster.slipway(&["suspend", "mpijob/new"]).await.success();
    new.reaches(Phase::Suspended).await;
}

async fn is_observed_because(cluster: &Cluster, job: &LiveJob, why: &str) {
    eventually(why, async || {
        let row = ask(cluster, &format!("jobs/{}", job.uid)).await?;
        ensure!(row["message"].to_string().contains(why), "{row}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_crd_that_hides_the_version_is_only_observed() {
    let cluster = Private::start(Shape::ApiOnly).await;
    use_other_crd(&cluster, &[Group::MpiOperator, Group::Kubeflow], any_status()).await;
    let job = mpi(Group::MpiOperator, "either").create(&cluster).await;
    let _services = tokio::join!(
        cluster.serve("training", &[]),
        cluster.serve("status", &[]),
        cluster.serve("server", &[]),
    );
    is_observed_because(&cluster, &job, "version cannot be told").await;
    assert_eq!(job.pods().await.unwrap(), []);
}

#[tokio::test]
async fn a_job_of_the_mpi_operator_ends_with_its_launcher_and_gets_no_second_one() {
    let cluster = Private::start(Shape::Node).await;
    let conditions = json!({"type": "array", "items": any_status()});
    let status = json!({"type": "object", "properties": {"conditions": conditions}});
    use_other_crd(&cluster, &[Group::MpiOperator], status).await;
    let manifest = mpi(Group::MpiOperator, "theirs");
    let job = manifest.clone().create(&cluster).await;
    let script = "until [ -e /tmp/done ]; do sleep 1; done";
    let container = json!({"name": "mpi", "image": "busybox", "command": ["sh", "-c", script]});
    let owner = json!({
        "apiVersion": manifest.kind.api_version(), "kind": "MPIJob", "name": "theirs", "uid": job.uid,
        "controller": true,
    });
    let launcher = json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"name": "theirs-launcher", "ownerReferences": [owner]},
        "spec": {"template": {"spec": {"restartPolicy": "OnFailure", "containers": [container]}}},
    });
    cluster.apply(&launcher.to_string()).await;
    let _services = tokio::join!(
        cluster.serve("training", &[]),
        cluster.serve("status", &[]),
        cluster.serve("server", &[]),
    );
    is_observed_because(&cluster, &job, "would drop status.slipway").await;

    apply_our_crds(&cluster).await;
    assert!(job.says("Inherited").await.contains("Job theirs-launcher"));
    eventually("the launcher to be told to end", async || {
        kubectl(&cluster, "exec job/theirs-launcher -- touch /tmp/done", "").await.ok()
    })
    .await;
    job.reaches(Phase::Succeeded).await;
    assert_recorded(&cluster, &job.uid, &LIFE).await;
    assert_eq!(
        ask(&cluster, &format!("jobs/{}", job.uid)).await.unwrap()["apiVersion"],
        "kubeflow.org/v2beta1"
    );
    assert_eq!(names(&cluster, "pods").await.len(), 1);
}
