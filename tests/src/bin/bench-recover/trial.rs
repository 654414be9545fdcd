//! One job's start, fault, recovery and stop, timed by a watch on its pods.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use kube::api::DeleteParams;
use serde_json::{Value, json};
use slipway_client::Phase;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{JobManifest, Private, RawApi, WatchEvent, unique_name};
use tokio::sync::mpsc::UnboundedReceiver;

/// Sixteen ranks still fit when one node of three is gone.
pub const GPUS_PER_NODE: u8 = 8;
const TIMEOUT: Duration = Duration::from_secs(300);
/// A rank does not notice that it has lost a peer, like one that waits in a collective.
const RANK: &str = "mkfifo /tmp/crash; read _ </tmp/crash; exit 1";

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    DeletedPod,
    CrashedRank,
    PoweredOffNode,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DeletedPod => "a deleted pod",
            Self::CrashedRank => "a crashed rank",
            Self::PoweredOffNode => "a node powered off",
        })
    }
}

#[derive(Debug)]
pub struct Times {
    pub cold_start: Duration,
    pub recovery: Duration,
    /// From deleting the job until its last pod has gone.
    pub stop: Duration,
    /// From the fault until the node is no longer Ready. Zero if no node fails.
    pub node_marked: Duration,
}

pub async fn run(cluster: &Private, ranks: u32, fault: Fault) -> Times {
    let api = RawApi(cluster.client.clone());
    let name = unique_name();
    let changes = api.watch(&format!("/api/v1/namespaces/{}/pods", cluster.namespace)).await;
    let mut pods = Objects { changes, latest: BTreeMap::new() };
    let mut manifest = JobManifest::new(Group::Kubeflow, Framework::PyTorch, &name);
    for (role, replicas) in [("Master", 1), ("Worker", ranks - 1)] {
        manifest = manifest.role(role, replicas, "OnFailure", RANK).pod(role, |pod| {
            pod["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": 1}});
        });
    }
    let all_run = |attempt: &'static str| {
        move |pods: &BTreeMap<String, Value>| {
            pods.values().filter(|pod| runs(pod, attempt)).count() == ranks as usize
        }
    };
    let submitted = Instant::now();
    let job = manifest.create(cluster).await;
    let cold_start = pods.until(all_run("1")).await - submitted;

    let target = format!("{name}-worker-0");
    let node = pods.latest[&target]["spec"]["nodeName"].as_str().expect("it runs").to_owned();
    let mut nodes = Objects { changes: api.watch("/api/v1/nodes").await, latest: BTreeMap::new() };
    let fault_at = Instant::now();
    let mut node_marked = Duration::ZERO;
    match fault {
        Fault::DeletedPod => drop(
            cluster.pods().delete(&target, &DeleteParams::default()).await.expect("the pod exists"),
        ),
        // The command may die with the container that it ends.
        Fault::CrashedRank => {
            drop(cluster.kubectl(&["exec", &target, "--", "sh", "-c", "echo >/tmp/crash"]).await)
        }
        Fault::PoweredOffNode => {
            cluster.power_off(&node).await;
            node_marked =
                nodes.until(|nodes| nodes.get(&node).is_some_and(is_unreachable)).await - fault_at;
        }
    }
    let recovery = pods.until(all_run("2")).await - fault_at;
    let retries = job.reaches(Phase::Running).await.retries;
    assert_eq!(retries, u32::from(fault == Fault::CrashedRank), "retries after {fault}");

    let deleted = Instant::now();
    job.api.delete(&name, &DeleteParams::background()).await.expect("the job exists");
    let stop = pods.until(BTreeMap::is_empty).await - deleted;
    if fault == Fault::PoweredOffNode {
        cluster.restore(&node).await;
    }
    Times { cold_start, recovery, stop, node_marked }
}

fn runs(pod: &Value, attempt: &str) -> bool {
    pod["metadata"]["annotations"]["slipway.dev/attempt"] == attempt
        && pod["status"]["containerStatuses"][0]["state"]["running"].is_object()
}

fn is_unreachable(node: &Value) -> bool {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "Unknown")
}

/// What a watch has shown so far, by name.
struct Objects {
    changes: UnboundedReceiver<WatchEvent>,
    latest: BTreeMap<String, Value>,
}

impl Objects {
    /// When the change arrived that made `holds` true.
    async fn until(&mut self, holds: impl Fn(&BTreeMap<String, Value>) -> bool) -> Instant {
        let follow = async {
            loop {
                let change = self.changes.recv().await.expect("the watch goes on");
                let name =
                    change.object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
                if change.is_gone {
                    self.latest.remove(&name);
                } else {
                    self.latest.insert(name, change.object);
                }
                if holds(&self.latest) {
                    return change.at;
                }
            }
        };
        tokio::time::timeout(TIMEOUT, follow).await.expect("the job gets there in time")
    }
}
