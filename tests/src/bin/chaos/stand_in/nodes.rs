//! Fake nodes with heartbeats, which can be drained or lose power, and a fake node controller.
//!
//! The nodes have no address, so the API server never calls a kubelet for a log or a command.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use slipway_tests::RawApi;
use tokio::time::sleep;

use super::{kubelet, seconds};
use crate::evidence::{UID, has_ended, pod_path, present, text};
use crate::observer::SharedEvidence;

const NODES: usize = 3;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const HEARTBEAT: Duration = Duration::from_secs(4);
/// How long a node is silent before it is marked. Its pods' peers have crashed by then.
const MONITOR_GRACE: Duration = Duration::from_secs(6);
/// From a boot to the first heartbeat.
const BOOT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub struct NodeState {
    pub is_off: bool,
    /// When it last lost power.
    pub lost_at: Option<Timestamp>,
    /// The node controller has marked it unreachable.
    pub is_marked: bool,
    is_cordoned: bool,
}

#[derive(Clone)]
pub struct Nodes {
    api: RawApi,
    evidence_log: SharedEvidence,
    states: Arc<Mutex<[NodeState; NODES]>>,
    /// Held by the fault on that node.
    locks: Arc<[tokio::sync::Mutex<()>; NODES]>,
}

pub fn name(node: usize) -> String {
    format!("stand-in-{node}")
}

impl Nodes {
    pub async fn start(api: &RawApi, evidence_log: &SharedEvidence) -> Self {
        let api = api.clone();
        let evidence_log = evidence_log.clone();
        let nodes = Self { api, evidence_log, states: Arc::default(), locks: Arc::default() };
        for node in 0..NODES {
            let metadata = json!({"name": name(node)});
            let capacity = json!({"cpu": "64", "memory": "256Gi", "pods": "250"});
            let object = json!({"metadata": metadata, "status": {"capacity": capacity}});
            nodes.api.send("POST", "/api/v1/nodes", &object).await.expect("a new node");
            let spec = json!({"leaseDurationSeconds": 4 * HEARTBEAT.as_secs()});
            let lease = json!({"metadata": metadata, "spec": spec});
            nodes.api.send("POST", LEASES, &lease).await.expect("a new Lease");
            nodes.mark(node, false).await;
            tokio::spawn(nodes.clone().send_heartbeats(node));
        }
        kubelet::start(&nodes.api, &nodes.evidence_log, &nodes).await;
        nodes
    }

    pub fn state(&self, node: usize) -> NodeState {
        self.states.lock()[node]
    }

    /// Picks a node as a scheduler would, which may be one that is off but not yet marked
    /// unreachable.
    pub fn choose(&self) -> Option<usize> {
        let is_schedulable =
            |node: &usize| !self.state(*node).is_marked && !self.state(*node).is_cordoned;
        fastrand::choice(Vec::from_iter((0..NODES).filter(is_schedulable)))
    }

    async fn send_heartbeats(self, node: usize) {
        let mut beats = tokio::time::interval(HEARTBEAT);
        loop {
            beats.tick().await;
            if !self.state(node).is_off && !self.state(node).is_marked {
                let renewal = json!({"spec": {"renewTime": format!("{:.6}", Timestamp::now())}});
                let _ = self.api.send("PATCH", &format!("{LEASES}/{}", name(node)), &renewal).await;
            }
        }
    }

    async fn patch(&self, node: usize, part: &str, patch: Value) {
        let path = format!("/api/v1/nodes/{}{part}", name(node));
        self.api.send("PATCH", &path, &patch).await.expect("the node can be changed");
    }

    async fn mark(&self, node: usize, is_lost: bool) {
        let status = if is_lost { "Unknown" } else { "True" };
        let now = seconds(Timestamp::now());
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": now});
        self.patch(node, "/status", json!({"status": {"conditions": [ready]}})).await;
        let taint = json!([{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]);
        self.patch(node, "", json!({"spec": {"taints": is_lost.then_some(taint)}})).await;
        self.states.lock()[node].is_marked = is_lost;
    }

    pub async fn drain(&self, node: usize, duration: Duration) {
        let _guard = self.locks[node].lock().await;
        self.patch(node, "", json!({"spec": {"unschedulable": true}})).await;
        self.states.lock()[node].is_cordoned = true;
        let is_there = |pod: &Arc<Value>| pod["spec"]["nodeName"] == name(node) && !has_ended(pod);
        let pods =
            self.evidence_log.edit(|all| Vec::from_iter(present(&all.pods).into_iter().cloned()));
        for pod in pods.into_iter().filter(is_there) {
            evict(&self.api, &pod).await;
        }
        sleep(duration).await;
        self.patch(node, "", json!({"spec": {"unschedulable": false}})).await;
        self.states.lock()[node].is_cordoned = false;
    }

    /// The node stays off for `duration` after it is marked, and until its pods' jobs have reported
    /// it.
    pub async fn power_off(&self, node: usize, duration: Duration) {
        let _guard = self.locks[node].lock().await;
        let off =
            NodeState { is_off: true, lost_at: Some(Timestamp::now()), ..NodeState::default() };
        self.states.lock()[node] = off;
        sleep(MONITOR_GRACE).await;
        self.mark(node, true).await;
        sleep(duration).await;
        self.evidence_log
            .until(|all| {
                all.blocked_pods.iter().all(|it| it.node != Some(node) || it.until.is_some())
            })
            .await;
        self.states.lock()[node].is_off = false;
        sleep(BOOT).await;
        self.mark(node, false).await;
    }
}

/// Returns whether the pod with this UID was there to be evicted.
pub async fn evict(api: &RawApi, pod: &Value) -> bool {
    let eviction = json!({
        "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]},
        "deleteOptions": {"preconditions": {"uid": text(pod, UID)}},
    });
    api.send("POST", &format!("{}/eviction", pod_path(pod)), &eviction).await.is_ok()
}
