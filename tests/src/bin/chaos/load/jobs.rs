//! Training jobs.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{QUEUED, UNQUEUED};
use crate::clock::Clock;
use crate::evidence::{Obstacle, Script, Training, Work};
use crate::observer::SharedEvidence;
use crate::system::System;

pub struct Kind {
    api_version: &'static str,
    kind: &'static str,
    field: &'static str,
    container: &'static str,
    /// Whether every replica must succeed, or only the first.
    needs_all: bool,
}

const KUBEFLOW: &str = "kubeflow.org/v1";
const KUBEDL: &str = "training.kubedl.io/v1alpha1";
const MPI_OPERATOR: &str = "kubeflow.org/v2beta1";
const TRAINER: &str = "trainer.kubeflow.org/v1alpha1";
pub const KINDS: [Kind; 6] = [
    Kind::new(KUBEFLOW, "JAXJob", "jaxReplicaSpecs", "jax", true),
    Kind::new(KUBEFLOW, "PyTorchJob", "pytorchReplicaSpecs", "pytorch", false),
    Kind::new(KUBEDL, "TFJob", "tfReplicaSpecs", "tensorflow", false),
    Kind::new(KUBEDL, "PyTorchJob", "pytorchReplicaSpecs", "pytorch", true),
    Kind::new(MPI_OPERATOR, "MPIJob", "mpiReplicaSpecs", "mpi", false),
    Kind::new(TRAINER, "TrainJob", "", "node", true),
];

impl Kind {
    const fn new(
        api_version: &'static str,
        kind: &'static str,
        field: &'static str,
        container: &'static str,
        needs_all: bool,
    ) -> Self {
        Self { api_version, kind, field, container, needs_all }
    }

    pub fn path(&self, namespace: Option<&str>) -> String {
        let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("/apis/{}{scope}/{}s", self.api_version, self.kind.to_lowercase())
    }
}

pub struct JobSpec {
    at: Duration,
    name: String,
    namespace: &'static str,
    kind: &'static Kind,
    workers: u32,
    script: Script,
    obstacle: Option<Obstacle>,
    expires: bool,
    is_held: bool,
    clean: &'static str,
    restart_policy: &'static str,
    restart_scope: &'static str,
    network: &'static str,
}

pub fn generate(random: &mut Rng, count: usize, span: Duration) -> Vec<JobSpec> {
    use Obstacle::{ContainerCannotStart, ImagePullFailed, Unschedulable};
    let workload = |number| JobSpec {
        at: span.mul_f64(random.f64()),
        name: format!("job{number}"),
        namespace: [UNQUEUED, UNQUEUED, UNQUEUED, QUEUED[0], QUEUED[0], QUEUED[1]]
            [random.usize(..6)],
        kind: &KINDS[random.usize(..KINDS.len())],
        workers: random.u32(1..=2),
        script: match random.u8(..10) {
            0 => Script::Hangs,
            1 => Script::FailsAfter(random.u64(..=1)),
            2 | 3 => Script::SucceedsAfter(random.u64(1..=2)),
            _ => Script::SucceedsAfter(0),
        },
        obstacle: [Unschedulable, ImagePullFailed, ContainerCannotStart].get(number % 20).copied(),
        expires: random.u8(..3) == 0,
        is_held: false,
        clean: ["All", "Running", "None"][random.usize(..3)],
        restart_policy: ["ExitCode", "OnFailure"][random.usize(..2)],
        restart_scope: ["job", "replica", "replica"][random.usize(..3)],
        network: ["shared", "shared", "per-replica"][random.usize(..3)],
    };
    (0..count).map(workload).map(JobSpec::within_its_kind).collect()
}

impl JobSpec {
    /// A job of one replica, with a time to live of 0.
    pub fn simple(name: &str, namespace: &'static str, script: Script, in_place: bool) -> Self {
        Self {
            at: Duration::ZERO,
            name: name.to_owned(),
            namespace,
            kind: &KINDS[0],
            workers: 1,
            script,
            obstacle: None,
            expires: true,
            is_held: false,
            clean: "All",
            restart_policy: if in_place { "OnFailure" } else { "ExitCode" },
            restart_scope: "replica",
            network: "per-replica",
        }
    }

    /// A job of one replica that stays when it has ended, though its pod goes.
    pub fn kept(name: &str, script: Script) -> Self {
        Self { expires: false, ..Self::simple(name, UNQUEUED, script, false) }
    }

    pub fn with_ranks(self, workers: u32) -> Self {
        Self { workers, restart_scope: "job", ..self }
    }

    /// Its program runs until it is released, and nothing is cleaned up after it.
    pub fn held(self) -> Self {
        Self { is_held: true, clean: "None", ..self }
    }

    /// A job that runs twice as a whole, and waits for its image first.
    pub fn collective(name: &str) -> Self {
        let simple = Self::simple(name, UNQUEUED, Script::SucceedsAfter(1), false);
        Self { obstacle: Some(Obstacle::ImagePullFailed), ..simple.with_ranks(2) }
    }

    /// Drops the choices that its kind does not have.
    fn within_its_kind(self) -> Self {
        match self.kind.api_version {
            KUBEFLOW | KUBEDL => self,
            version => Self {
                expires: self.expires && version != TRAINER,
                restart_policy: "OnFailure",
                network: "shared",
                ..self
            },
        }
    }

    fn roles(&self) -> impl Iterator<Item = (&'static str, u32)> {
        let leader = match self.kind.kind {
            "PyTorchJob" => Some(("Master", 1)),
            "MPIJob" => Some(("Launcher", 1)),
            _ => None,
        };
        leader.into_iter().chain([("Worker", self.workers)])
    }

    fn pod_name(&self, role: &str, index: u32) -> String {
        match (self.kind.api_version, role) {
            (TRAINER, _) => format!("{}-node-0-{index}", self.name),
            (_, "Launcher") => format!("{}-launcher", self.name),
            _ => format!("{}-{}-{index}", self.name, role.to_lowercase()),
        }
    }

    fn template(&self) -> Value {
        let resources = json!({"requests": {"cpu": "1"}});
        let container =
            json!({"name": self.kind.container, "image": "none", "resources": resources});
        json!({"spec": {"containers": [container]}})
    }

    /// A TrainJob's own runtime, which has its name.
    fn runtime(&self) -> Value {
        let metadata =
            json!({"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}});
        let spec =
            json!({"backoffLimit": self.script.backoff_limit(), "template": self.template()});
        let jobs = json!([{"name": "node", "template": {"metadata": metadata, "spec": spec}}]);
        json!({
            "apiVersion": TRAINER, "kind": "TrainingRuntime", "metadata": {"name": self.name},
            "spec": {"mlPolicy": {"torch": {}}, "template": {"spec": {"replicatedJobs": jobs}}},
        })
    }

    fn manifest(&self) -> Value {
        let Kind { api_version, kind, field, .. } = *self.kind;
        let policy = json!({
            "backoffLimit": self.script.backoff_limit(),
            "cleanPodPolicy": self.clean,
            "ttlSecondsAfterFinished": if self.expires { 0 } else { 86_400 },
            "activeDeadlineSeconds": if self.script == Script::Hangs { 6 } else { 86_400 },
        });
        let mut spec = match api_version {
            KUBEDL => policy,
            TRAINER => json!({
                "runtimeRef": {"kind": "TrainingRuntime", "name": self.name},
                "trainer": {"numNodes": self.workers},
                "activeDeadlineSeconds": policy["activeDeadlineSeconds"],
            }),
            _ => json!({"runPolicy": policy}),
        };
        for (role, count) in self.roles().filter(|_| api_version != TRAINER) {
            spec[field][role] = json!({"replicas": count, "restartPolicy": self.restart_policy, "template": self.template()});
        }
        let annotations = json!({
            "slipway.dev/restart-scope": self.restart_scope, "slipway.dev/network": self.network,
        });
        let metadata = json!({"name": self.name, "annotations": annotations});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
    }

    pub async fn submit(self, system: &System, evidence_log: &SharedEvidence, clock: &Clock) {
        clock.sleep_until(self.at).await;
        self.create(system, evidence_log).await;
    }

    /// Returns the job's UID.
    pub async fn create(self, system: &System, evidence_log: &SharedEvidence) -> String {
        let job @ Self { script, expires, obstacle, namespace, .. } = &self;
        let pods = |(role, count)| (0..count).map(move |index| job.pod_name(role, index));
        let replicas = Vec::from_iter(self.roles().flat_map(pods));
        let work = Work::Training(Training {
            script: *script,
            required_replicas: if self.kind.needs_all { replicas.len() } else { 1 },
            replicas,
            restarts_whole: self.restart_scope == "job",
            expires: *expires,
            obstacle: *obstacle,
            is_held: self.is_held,
        });
        let collection = self.kind.path(Some(self.namespace));
        let (uid, _) =
            super::create(system, evidence_log, &collection, &self.manifest(), work).await;
        // After the job, so that the job may have to wait for it.
        if self.kind.api_version == TRAINER {
            let runtimes = format!("/apis/{TRAINER}/namespaces/{namespace}/trainingruntimes");
            match system.api.send("POST", &runtimes, &self.runtime()).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => {}
                answer => drop(answer.expect("it is accepted")),
            }
        }
        uid
    }
}
