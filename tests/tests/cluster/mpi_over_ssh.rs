//! MPIJobs of `v2beta1` on several nodes, with the real MPIs and a real sshd.

use serde_json::{Value, json};
use slipway_client::{Outcome, Phase};
use slipway_resources::kinds::JobKind;
use slipway_tests::{Cluster, LiveJob, Private, example, fleet};

use crate::outcomes::{node_of, prints};

const UNTIL_STOPPED: &str = include_str!("../../fixtures/training/mpi_until.py");

/// Keeps the pods of a template on different nodes.
fn keep_apart(template: &mut Value, job: &str) {
    template["metadata"]["labels"]["apart"] = job.into();
    let term = json!({
        "topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"apart": job}},
    });
    template["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
}

/// Runs as root, with no retry. Its two workers have no command, and no probe.
fn manifest(cluster: &Cluster, name: &str, image: &str, command: &[&str]) -> Value {
    let template = json!({"spec": {
        "terminationGracePeriodSeconds": 1,
        "containers": [{
            "name": "mpi", "image": format!("mpioperator/mpi-pi:{image}"),
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }],
        "volumes": [{"name": "data", "hostPath": {"path": cluster.access.shared_dir()}}],
    }});
    let (mut launcher, mut worker) = (template.clone(), template);
    launcher["spec"]["containers"][0]["command"] = json!(command);
    keep_apart(&mut worker, name);
    json!({
        "apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "metadata": {"name": name},
        "spec": {
            "runPolicy": {"backoffLimit": 0},
            "mpiReplicaSpecs": {
                "Launcher": {"replicas": 1, "template": launcher},
                "Worker": {"replicas": 2, "template": worker},
            },
        },
    })
}

/// An Open MPI job that runs until [`stop`].
fn endless(cluster: &Cluster, name: &str) -> Value {
    std::fs::write(cluster.access.shared_dir().join("sum.py"), UNTIL_STOPPED).unwrap();
    let command = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "python", "/data/sum.py"];
    manifest(cluster, name, "openmpi", &command)
}

fn stop(cluster: &Cluster) {
    std::fs::write(cluster.access.shared_dir().join("stop"), "").unwrap();
}

async fn find(cluster: &Cluster, api_version: &str, name: &str) -> LiveJob {
    let kind = JobKind::find(api_version, "MPIJob").unwrap();
    LiveJob::find(cluster, kind, &cluster.namespace, name).await
}

async fn create(cluster: &Cluster, job: &Value) -> LiveJob {
    cluster.apply(&job.to_string()).await;
    let name = job["metadata"]["name"].as_str().unwrap();
    find(cluster, job["apiVersion"].as_str().unwrap(), name).await
}

/// Checks that the first attempt of the image's own program ran a rank on each of these hosts.
async fn works_out_pi(cluster: &Cluster, job: &LiveJob, user: u32, hosts: &[&str]) {
    assert_eq!(job.reaches(Phase::Succeeded).await.retries, 0);
    let log = prints(cluster, &format!("{}-launcher", job.name), 1, "pi = ").await;
    for (rank, host) in hosts.iter().enumerate() {
        let who = format!("rank {rank} of {} on {}-{host} as user {user}", hosts.len(), job.name);
        assert!(log.contains(&format!("{who}: pi = 3.141593")), "{who} is missing:\n{log}");
    }
}

#[tokio::test]
async fn open_mpi_as_a_user_and_mpich_as_root_reduce_beside_a_running_v1_job() {
    let cluster = Private::start_with(fleet(3, &["openmpi", "mpich"])).await;
    let mut old = endless(&cluster, "old");
    old["apiVersion"] = "kubeflow.org/v1".into();
    let old = create(&cluster, &old).await;
    prints(&cluster, "old-launcher", 1, "total 3 from old-worker-0 old-worker-1").await;

    cluster.apply(&example("mpi-ssh.yaml")).await;
    let mut mpich = manifest(&cluster, "mpich", "mpich", &["mpirun", "/home/mpiuser/pi"]);
    mpich["spec"]["mpiImplementation"] = "MPICH".into();
    let mpich = create(&cluster, &mpich).await;
    let open_mpi = find(&cluster, "kubeflow.org/v2beta1", "pi-ssh").await;
    works_out_pi(&cluster, &open_mpi, 1000, &["worker-0", "worker-0", "worker-1", "worker-1"])
        .await;
    works_out_pi(&cluster, &mpich, 0, &["worker-0", "worker-1"]).await;
    let logins = cluster.kubectl(&["logs", "mpich-worker-1"]).await.success();
    assert!(logins.contains("Accepted publickey for root"), "{logins}");

    // Each version reaches its workers in its own way, and gets nothing of the other's.
    let access = cluster.kubectl(&["get", "roles,secrets", "-o", "name"]).await.success();
    let expected =
        ["role.rbac.authorization.k8s.io/old-launcher", "secret/mpich-ssh", "secret/pi-ssh-ssh"];
    assert_eq!(Vec::from_iter(access.lines()), expected);
    assert_eq!(old.status().await.unwrap().slipway.unwrap().phase, Phase::Running);
    stop(&cluster);
    assert_eq!(old.reaches(Phase::Succeeded).await.retries, 0);
}

#[tokio::test]
async fn a_drain_restarts_the_whole_job_and_uses_no_retry() {
    let cluster = Private::start_with(fleet(3, &["openmpi"])).await;
    let job = create(&cluster, &endless(&cluster, "sum")).await;
    let sum = "total 3 from sum-worker-0 sum-worker-1";
    prints(&cluster, "sum-launcher", 1, sum).await;

    // The launcher stays, so that it sees its peer go and fails.
    let mut worker = "sum-worker-0";
    if node_of(&cluster, worker).await == node_of(&cluster, "sum-launcher").await {
        worker = "sum-worker-1";
    }
    cluster.kubectl(&["drain", &node_of(&cluster, worker).await]).await.success();
    prints(&cluster, "sum-launcher", 2, sum).await;
    for worker in ["sum-worker-0", "sum-worker-1"] {
        prints(&cluster, worker, 2, "Accepted publickey").await;
    }
    stop(&cluster);

    let record = job.reaches(Phase::Succeeded).await;
    assert_eq!(record.retries, 0, "{record:#?}");
    let first = record.attempts.iter().find(|it| it.pod == worker && it.number == 1).unwrap();
    assert_eq!((first.outcome, &*first.reason), (Outcome::Disrupted, "EvictionByEvictionAPI"));
}

mod slow {
    use super::*;

    #[tokio::test]
    async fn an_open_mpi_launcher_computes_too_with_no_sshd_of_its_own() {
        let cluster = Private::start_with(fleet(2, &["openmpi"])).await;
        let command = ["mpirun", "--allow-run-as-root", "/home/mpiuser/pi"];
        let mut job = manifest(&cluster, "all", "openmpi", &command);
        job["spec"]["runLauncherAsWorker"] = true.into();
        let job = create(&cluster, &job).await;
        works_out_pi(&cluster, &job, 0, &["launcher", "worker-0", "worker-1"]).await;
    }

    #[tokio::test]
    async fn intel_mpi_reduces() {
        let cluster = Private::start_with(fleet(2, &["intel-mpi"])).await;
        let mut job = manifest(&cluster, "intel", "intel", &["mpirun", "/home/mpiuser/pi"]);
        job["spec"]["mpiImplementation"] = "Intel".into();
        let job = create(&cluster, &job).await;
        works_out_pi(&cluster, &job, 0, &["worker-0", "worker-1"]).await;
    }
}
