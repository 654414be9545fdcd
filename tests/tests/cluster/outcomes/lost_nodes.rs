//! One node dies under several jobs at once.

use serde_json::{Value, json};
use slipway_client::{Outcome, Phase};
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{JobManifest, Options, Private, fleet};

use super::{FOREVER, GPUS, endings, node_of, prints};

const JAX: &str = include_str!("../../../fixtures/training/jax_sum.py");
const MPI: &str = include_str!("../../../fixtures/training/mpi_sum.py");
const DOOMED: &str = "node-2";

/// Gives each replica a node of its own, and prefers the node that will be powered off.
fn spread(job: JobManifest) -> JobManifest {
    let name = job.json["metadata"]["name"].clone();
    let labels = json!({"training.kubeflow.org/job-name": name, "training.kubeflow.org/replica-type": "worker"});
    let apart =
        json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}});
    let doomed = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [DOOMED]});
    let preference = json!({"weight": 100, "preference": {"matchExpressions": [doomed]}});
    job.policy("backoffLimit", 0).pod("Worker", |pod| {
        pod["terminationGracePeriodSeconds"] = json!(2);
        pod["affinity"] = json!({
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]},
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]},
        });
    })
}

fn run(pod: &mut Value, image: &str, command: &[&str]) {
    pod["containers"][0]["image"] = json!(image);
    pod["containers"][0]["command"] = json!(command);
}

#[tokio::test]
async fn jax_and_open_mpi_leave_it_behind_and_no_crash_that_it_causes_is_blamed() {
    let cluster = Private::start_with(Options { gpus: GPUS, ..fleet(3, &["jax", "python"]) }).await;
    let jax = JobManifest::workers("jax", 2, "Never", "").pod("Worker", |pod| {
        run(pod, "ghcr.io/nvidia/jax:jax", &["python", "-c", JAX]);
        pod["containers"][0]["env"] = json!([{"name": "JAX_PLATFORMS", "value": "cpu"}]);
    });
    let mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--bind-to",
        "none",
        "--mca",
        "mpi_yield_when_idle",
        "1",
        "python",
        "-c",
        MPI,
    ];
    let mpi = JobManifest::new(Group::Kubeflow, Framework::Mpi, "mpi")
        .role("Launcher", 1, "Never", "")
        .role("Worker", 2, "Never", FOREVER)
        .pod("Worker", |pod| pod["containers"][0]["image"] = json!("python:3.13"))
        .pod("Launcher", |pod| {
            run(pod, "python:3.13", &mpirun);
            pod["nodeSelector"] = json!({"kubernetes.io/hostname": "node"});
        });
    // These crash as soon as their peer goes quiet, long before Kubernetes knows why.
    let ping = "[ $SLIPWAY_ATTEMPT != 1 ] && exit 0; echo >/tmp/index.html; httpd -h /tmp; \
                peer=jumpy-worker-$((1 - PROCESS_ID)); get() { timeout 3 wget -qO- $peer; }; \
                until get; do sleep 1; done; echo joined; while get; do sleep 1; done; exit 1";
    let jumpy = JobManifest::workers("jumpy", 2, "Never", ping);
    let shards = JobManifest::workers("shards", 2, "Never", FOREVER)
        .annotation("slipway.dev/restart-scope", "replica");
    let mut jobs = Vec::new();
    for job in [jax, mpi, jumpy, shards] {
        jobs.push(spread(job).create(&cluster).await);
    }
    let ready = [
        ("jax-worker-0", "total 3"),
        ("mpi-launcher", "total 3"),
        ("jumpy-worker-0", "joined"),
        ("jumpy-worker-1", "joined"),
    ];
    for (pod, words) in ready {
        prints(&cluster, pod, 1, words).await;
    }
    for job in &jobs {
        let node = async |index| node_of(&cluster, &format!("{}-worker-{index}", job.name)).await;
        assert!([node(0).await, node(1).await].contains(&DOOMED.to_owned()), "{}", job.name);
    }
    let shards = jobs.pop().unwrap();
    shards.has_active(2).await;

    cluster.power_off(DOOMED).await;
    for job in &jobs {
        let record = job.reaches(Phase::Succeeded).await;
        assert_eq!(record.retries, 0);
        let lost = (Outcome::Disrupted, "NodeUnreachable");
        assert!(endings(&record).contains(&lost), "{record:#?}");
        let crash = (Outcome::Disrupted, "PeerDisrupted");
        assert!(job.name != "jumpy" || endings(&record).contains(&crash), "{record:#?}");
    }
    for (pod, words) in &ready[..2] {
        prints(&cluster, pod, 2, words).await;
    }

    // An independent replica may still be running behind a cut, so it waits for its node.
    assert!(shards.says("NodeUnreachable").await.contains(DOOMED));
    cluster.restore(DOOMED).await;
    let record = shards
        .until("to run again", |it| it.phase == Phase::Running && !it.attempts.is_empty())
        .await;
    assert_eq!(endings(&record), [(Outcome::Disrupted, "Unknown")]);
}
