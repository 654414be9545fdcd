//! One job's start, fault, recovery and stop. Nothing here depends on which operator runs it.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kube::api::DeleteParams;
use serde_json::json;
use slipway_resources::kinds::{Framework, Group};
use slipway_sandbox::NodeAction;
use slipway_tests::{Cluster, JobManifest, eventually, unique_name};

const RANKS: u32 = 4;
/// The ranks still fit when one node of three is gone.
pub const GPUS_PER_NODE: u8 = 2;
/// Longer than Kubernetes takes to mark a lost node, and then to evict its pods.
pub const PATIENCE: Duration = Duration::from_secs(420);
const IMAGE: &str = "pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Fault {
    DeletedPod,
    CrashedRank,
    LostNode,
}

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::DeletedPod => "a deleted pod",
            Self::CrashedRank => "a crashed rank",
            Self::LostNode => "a node powered off",
        }
    }
}

#[derive(Debug)]
pub struct Times {
    pub cold_start: Duration,
    /// `None` if it took longer than [`PATIENCE`].
    pub recovery: Option<Duration>,
    /// From deleting the job until its last pod has gone.
    pub stop: Duration,
    /// From the fault until the node is no longer Ready. Zero if no node fails.
    pub node_marked: Duration,
}

pub async fn run(cluster: &Cluster, fault: Fault) -> Result<Times> {
    let name = unique_name();
    let marks = cluster.access.shared_dir().join(&name);
    fs::create_dir(&marks)?;
    fs::set_permissions(&marks, Permissions::from_mode(0o777))?;
    let submitted = Instant::now();
    let job = manifest(&name, &marks).create(cluster).await;
    let cold_start = all_train(&marks, 1).await.context("the job did not start")? - submitted;

    let victim = format!("{name}-worker-0");
    let node = cluster.pods().get(&victim).await?.spec.and_then(|spec| spec.node_name);
    let node = node.context("a pod that trains has a node")?;
    let fault_at = Instant::now();
    let mut node_marked = Duration::ZERO;
    match fault {
        Fault::DeletedPod => drop(cluster.pods().delete(&victim, &DeleteParams::default()).await?),
        Fault::CrashedRank => fs::write(marks.join("crash"), "")?,
        Fault::LostNode => {
            cluster.access.act_on_node(&node, NodeAction::PowerOff).await?;
            let unknown = ["wait", "node", &node, "--for=condition=Ready=Unknown", "--timeout=3m"];
            cluster.kubectl(&unknown).await.ok()?;
            node_marked = fault_at.elapsed();
        }
    }
    let recovery = all_train(&marks, 2).await.map(|at| at - fault_at);

    if fault == Fault::LostNode {
        cluster.access.act_on_node(&node, NodeAction::Restore).await?;
    }
    let deleted = Instant::now();
    job.api.delete(&name, &DeleteParams::background()).await?;
    eventually("the job's pods to go", async || {
        ensure!(job.pods().await?.is_empty(), "some are left");
        Ok(())
    })
    .await;
    Ok(Times { cold_start, recovery, stop: deleted.elapsed(), node_marked })
}

fn manifest(name: &str, marks: &Path) -> JobManifest {
    let mut manifest = JobManifest::new(Group::Kubeflow, Framework::PyTorch, name);
    for (role, replicas) in [("Master", 1), ("Worker", RANKS - 1)] {
        manifest = manifest.role(role, replicas, "OnFailure", "").pod(role, |pod| {
            // As the first process of a container, Python would ignore SIGTERM.
            let shell = "trap 'exit 143' TERM; python -c \"$0\" & wait $!";
            pod["containers"][0] = json!({
                "name": "pytorch", "image": IMAGE,
                "command": ["sh", "-c", shell, include_str!("rank.py")],
                "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
                "resources": {"limits": {"nvidia.com/gpu": 1}},
                "volumeMounts": [{"name": "marks", "mountPath": "/marks"}],
            });
            pod["volumes"] = json!([{"name": "marks", "hostPath": {"path": marks}}]);
        });
    }
    manifest
}

/// When each rank has taken a step in so many of its processes.
async fn all_train(marks: &Path, processes: usize) -> Option<Instant> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        let mut counts = BTreeMap::<String, usize>::new();
        for mark in fs::read_dir(marks).ok()?.flatten() {
            if let Some((rank, _)) = mark.file_name().to_string_lossy().split_once('.') {
                *counts.entry(rank.to_owned()).or_default() += 1;
            }
        }
        if counts.values().filter(|count| **count >= processes).count() == RANKS as usize {
            return Some(Instant::now());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    None
}
