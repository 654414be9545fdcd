//! The jobs and queues of a run.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use slipway_tests::RawApi;

use crate::evidence::{Fate, Submitted, UID, text};
use crate::witness::Witness;

pub const UNQUEUED: &str = "free";
/// Each has a queue of its name, and the two lend each other their quota.
pub const QUEUED: [&str; 2] = ["north", "south"];
/// Of each queue, in CPUs. Every pod requests one.
pub const QUOTA: usize = 8;
pub const QUEUES: &str = "/apis/slipway.dev/v1alpha1/queues";

pub struct Kind {
    api_version: &'static str,
    kind: &'static str,
    field: &'static str,
    container: &'static str,
    has_master: bool,
}

const KUBEFLOW: &str = "kubeflow.org/v1";
const KUBEDL: &str = "training.kubedl.io/v1alpha1";
pub const KINDS: [Kind; 4] = [
    Kind::new(KUBEFLOW, "JAXJob", "jaxReplicaSpecs", "jax", false),
    Kind::new(KUBEFLOW, "PyTorchJob", "pytorchReplicaSpecs", "pytorch", true),
    Kind::new(KUBEDL, "TFJob", "tfReplicaSpecs", "tensorflow", false),
    Kind::new(KUBEDL, "PyTorchJob", "pytorchReplicaSpecs", "pytorch", true),
];

impl Kind {
    const fn new(
        api_version: &'static str,
        kind: &'static str,
        field: &'static str,
        container: &'static str,
        has_master: bool,
    ) -> Self {
        Self { api_version, kind, field, container, has_master }
    }

    pub fn path(&self, namespace: Option<&str>) -> String {
        let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("/apis/{}{scope}/{}s", self.api_version, self.kind.to_lowercase())
    }
}

pub struct Order {
    pub at: Duration,
    pub name: String,
    pub namespace: &'static str,
    pub kind: &'static Kind,
    pub workers: u32,
    pub fate: Fate,
    pub expires: bool,
    pub clean: &'static str,
    pub restart_scope: &'static str,
    pub network: &'static str,
}

pub fn orders(random: &mut Rng, count: usize, span: Duration) -> Vec<Order> {
    let order = |number| Order {
        at: span.mul_f64(random.f64() * 0.9),
        name: format!("job{number}"),
        namespace: [UNQUEUED, UNQUEUED, UNQUEUED, QUEUED[0], QUEUED[0], QUEUED[1]]
            [random.usize(..6)],
        kind: &KINDS[random.usize(..KINDS.len())],
        workers: random.u32(1..=2),
        fate: match random.u8(..10) {
            0 => Fate::Hangs,
            1 => Fate::FailsAfter(random.u64(..=1)),
            2 | 3 => Fate::SucceedsAfter(random.u64(1..=2)),
            _ => Fate::SucceedsAfter(0),
        },
        expires: random.u8(..4) == 0,
        clean: ["All", "Running", "None"][random.usize(..3)],
        restart_scope: ["job", "replica", "replica"][random.usize(..3)],
        network: ["shared", "per-replica"][random.usize(..2)],
    };
    (0..count).map(order).collect()
}

impl Order {
    fn manifest(&self) -> Value {
        let Kind { api_version, kind, field, container, has_master } = *self.kind;
        let container =
            json!({"name": container, "image": "none", "resources": {"requests": {"cpu": "1"}}});
        let template = json!({"spec": {"containers": [container]}});
        let role =
            |count| json!({"replicas": count, "restartPolicy": "ExitCode", "template": template});
        let policy = json!({
            "backoffLimit": self.fate.backoff_limit(),
            "cleanPodPolicy": self.clean,
            "ttlSecondsAfterFinished": if self.expires { 0 } else { 86_400 },
            "activeDeadlineSeconds": if self.fate == Fate::Hangs { 6 } else { 86_400 },
        });
        let mut spec = if api_version == KUBEFLOW { json!({"runPolicy": policy}) } else { policy };
        spec[field]["Worker"] = role(self.workers);
        if has_master {
            spec[field]["Master"] = role(1);
        }
        let annotations = json!({
            "slipway.dev/restart-scope": self.restart_scope, "slipway.dev/network": self.network,
        });
        let metadata = json!({"name": self.name, "annotations": annotations});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
    }
}

pub async fn prepare(api: &RawApi) {
    for name in QUEUED.iter().chain([&UNQUEUED]) {
        let namespace = json!({"metadata": {"name": name}});
        api.send("POST", "/api/v1/namespaces", &namespace).await.expect("a new namespace");
    }
    for name in QUEUED {
        let queue = json!({
            "apiVersion": "slipway.dev/v1alpha1", "kind": "Queue", "metadata": {"name": name},
            "spec": {"namespaces": [name], "quota": {"cpu": QUOTA.to_string()}, "pool": "all"},
        });
        api.send("POST", QUEUES, &queue).await.expect("a new queue");
    }
}

/// Returns the job's path.
pub async fn submit(api: &RawApi, witness: &Witness, order: Order) -> String {
    tokio::time::sleep(order.at).await;
    let collection = order.kind.path(Some(order.namespace));
    let job = api.send("POST", &collection, &order.manifest()).await.expect("the job is accepted");
    let job: Value = job.parse().expect("the answer is JSON");
    let Order { name, fate, expires, restart_scope, .. } = order;
    let restarts_whole = restart_scope == "job";
    let path = format!("{collection}/{name}");
    let submitted =
        Submitted { name, path: path.clone(), fate, restarts_whole, expires, deleted: false };
    witness.record().edit(|all| all.submitted.insert(text(&job, UID).to_owned(), submitted));
    path
}
