//! One `torchrun` job meets every fault of a fleet in turn.

use std::path::PathBuf;

use kube::api::EvictParams;
use serde_json::json;
use slipway_client::Phase;
use slipway_resources::kinds::{Framework, Group};
use slipway_tests::{JobManifest, LiveJob, Options, Private, fleet};

use super::{GPUS, node_of, preempt_on, prints, take_gpus};

const PROGRAM: &str = include_str!("../../../fixtures/training/ddp.py");
const STEPS: u32 = 60;
/// The master goes on alone after the others have exited, as one that exports a model does.
const SCRIPT: &str = "torchrun $FOLDER/ddp.py && if [ $RANK = 0 ]; then \
                      until [ -e $FOLDER/exported ]; do sleep 0.2; done; fi";

/// Two ranks that take a node each, which leaves one node spare.
pub struct Training<'a> {
    cluster: &'a Private,
    pub job: LiveJob,
    pub folder: PathBuf,
    attempt: u32,
}

pub async fn three_nodes() -> Private {
    Private::start_with(Options { gpus: GPUS, ..fleet(3, &["pytorch"]) }).await
}

impl<'a> Training<'a> {
    pub async fn start(cluster: &'a Private, name: &str) -> Self {
        let folder = cluster.access.shared_dir().join(name);
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("ddp.py"), PROGRAM).unwrap();
        std::fs::write(folder.join("allowed"), "0").unwrap();
        let mut job = JobManifest::new(Group::Kubeflow, Framework::PyTorch, name);
        for role in ["Master", "Worker"] {
            job = job.role(role, 1, "Never", SCRIPT).pod(role, |pod| {
                take_gpus(pod, GPUS);
                pod["volumes"] = json!([{"name": "run", "hostPath": {"path": folder}}]);
                let main = &mut pod["containers"][0];
                main["image"] = json!("pytorch/pytorch:2.14.1-cuda13.2-cudnn9-runtime");
                main["volumeMounts"] = json!([{"name": "run", "mountPath": "/data"}]);
                main["env"] = json!([{"name": "FOLDER", "value": "/data"}]);
            });
        }
        let job = job.spec("nprocPerNode", json!("1")).policy("backoffLimit", 0);
        Self { cluster, job: job.create(cluster).await, folder, attempt: 0 }
    }

    fn pod(&self, role: &str) -> String {
        format!("{}-{role}-0", self.job.name)
    }

    pub fn allow(&self, step: u32) {
        std::fs::write(self.folder.join("allowed"), step.to_string()).unwrap();
    }

    /// Waits until the next attempt runs, and then lets it train up to `step`.
    async fn trains_to(&mut self, step: u32) {
        self.attempt += 1;
        prints(self.cluster, &self.pod("master"), self.attempt, "resumed after").await;
        self.allow(step);
        for role in ["master", "worker"] {
            prints(self.cluster, &self.pod(role), self.attempt, &format!("took step {step}."))
                .await;
        }
    }

    pub async fn survives_every_fault_of_a_node(&mut self) {
        let (cluster, master, worker) = (self.cluster, self.pod("master"), self.pod("worker"));
        self.trains_to(10).await;
        let node = node_of(cluster, &worker).await;
        cluster.kubectl(&["drain", &node]).await.success();
        self.trains_to(19).await;
        cluster.kubectl(&["uncordon", &node]).await.success();

        preempt_on(cluster, &node_of(cluster, &master).await).await;
        self.trains_to(30).await;

        let node = node_of(cluster, &worker).await;
        cluster.power_off(&node).await;
        self.trains_to(39).await;
        cluster.restore(&node).await;

        let node = node_of(cluster, &master).await;
        cluster.cut_off(&node).await;
        self.trains_to(50).await;
        cluster.restore(&node).await;
    }

    async fn weights(&self) -> String {
        std::fs::write(self.folder.join("exported"), "").unwrap();
        assert_eq!(self.job.reaches(Phase::Succeeded).await.retries, 0);
        let log = self.cluster.log_of_succeeded(&self.pod("master")).await;
        log.lines().find(|line| line.starts_with("weights [")).expect(&log).to_owned()
    }
}

#[tokio::test]
async fn it_ends_with_no_retry_used_and_the_weights_of_an_undisturbed_run() {
    let cluster = three_nodes().await;
    let mut calm = Training::start(&cluster, "calm").await;
    calm.trains_to(STEPS).await;
    let expected = calm.weights().await;

    let mut run = Training::start(&cluster, "run").await;
    run.survives_every_fault_of_a_node().await;
    run.allow(STEPS);
    let has_exited = |it: &slipway_client::JobRecord| it.roles["Worker"].succeeded.contains(0);
    run.job.until("to have a rank exit", has_exited).await;
    cluster.pods().evict("run-master-0", &EvictParams::default()).await.unwrap();
    prints(&cluster, "run-worker-0", 6, &format!("resumed after step {STEPS}")).await;
    assert_eq!(run.weights().await, expected);

    let attempts = cluster.server().attempts(&run.job.uid).await.unwrap();
    let faults = [
        (1, "Worker", "EvictionByEvictionAPI"),
        (2, "Master", "TerminationByKubelet"),
        (3, "Worker", "NodeUnreachable"),
        (4, "Master", "NodeUnreachable"),
        (5, "Master", "EvictionByEvictionAPI"),
    ];
    for fault in faults {
        let is_there = attempts.iter().any(|it| (it.number, &*it.role, &*it.reason) == fault);
        assert!(is_there, "{fault:?} is not among {attempts:#?}");
    }
}
