//! A cluster that runs one contender's controller, and that contender's manifest for a job.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::config::KubeConfigOptions;
use serde_json::{Value, json};
use slipway_sandbox::Access;
use slipway_tests::processes::Processes;
use slipway_tests::{Cluster, Private, Process, RawApi, Shape, Signal, WatchEvent, unique_name};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::queue;

/// How many requests the harness itself keeps in flight.
const CLIENTS: usize = 16;
const SERVICES: [&str; 7] =
    ["admission", "training", "ray", "builder", "status", "notifier", "server"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    /// Each service in a process of its own, and the webhook, as the chart installs them.
    Slipway,
    /// Kubernetes' own, with its client's rate limit lifted.
    JobController,
    /// With no controller, or with one that is not ours to start.
    Bare,
}

/// `SANDBOX=PID,…`: a running sandbox, and the processes of the operators that serve it.
#[derive(Clone)]
pub struct Peer {
    sandbox: String,
    processes: Processes,
}

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.split_once('=').and_then(|(sandbox, ids)| {
            let ids = ids.split(',').map(|id| id.parse().ok()).collect::<Option<_>>()?;
            Some(Self { sandbox: sandbox.to_owned(), processes: Processes(ids) })
        });
        parsed.ok_or("expected a sandbox and its operators' process ids, as in peers=4120,4133")
    }
}

/// What a job is made of, besides its replicas.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    /// A Service for each pod, which is the default.
    Plain,
    SharedNetwork,
    /// Plain, and in the queue that has its namespace's name.
    Queued,
}

pub struct TestCluster {
    pub contender: Contender,
    pub api: RawApi,
    /// `None` unless it is a sandbox.
    pub access: Option<Access>,
    pub controllers: Processes,
    started: Vec<Process>,
    own: Option<Private>,
    webhook_flags: [String; 2],
    namespaces: RefCell<Vec<String>>,
}

impl TestCluster {
    fn new(contender: Contender, client: kube::Client, access: Option<Access>) -> Self {
        Self {
            contender,
            api: RawApi(client),
            access,
            controllers: Processes::default(),
            started: Vec::new(),
            own: None,
            webhook_flags: Default::default(),
            namespaces: RefCell::default(),
        }
    }

    pub async fn start(contender: Contender) -> Self {
        eprintln!("measuring {contender:?}");
        let cluster = Private::start(Shape::ApiOnly).await;
        let mut target = Self::new(contender, cluster.client.clone(), Some(cluster.access.clone()));
        if contender == Contender::Slipway {
            target.webhook_flags = cluster.sandbox.register_webhook().await.expect("it registers");
        }
        target.own = Some(cluster);
        queue::add_nodes(&target).await;
        target.start_controllers().await;
        target
    }

    pub async fn join(peer: &Peer) -> Self {
        eprintln!("measuring the operators of {}", peer.sandbox);
        let access = Access::find(&peer.sandbox).unwrap_or_else(|error| panic!("{error}"));
        let client = Cluster::join(access.clone()).await.client.clone();
        let controllers = peer.processes.clone();
        // Fails for a process that is not there.
        controllers.resident();
        let target = Self { controllers, ..Self::new(Contender::Bare, client, Some(access)) };
        queue::add_nodes(&target).await;
        target.run_first_job().await;
        target
    }

    pub async fn in_context(context: &str) -> Self {
        slipway_runtime::install_crypto();
        let options = KubeConfigOptions { context: Some(context.into()), ..Default::default() };
        let config = kube::Config::from_kubeconfig(&options).await.expect("the context exists");
        Self::new(Contender::Bare, config.try_into().expect("the context is usable"), None)
    }

    /// Returns once they have made a pod.
    pub async fn start_controllers(&mut self) {
        let cluster = self.own.as_ref().expect("it is our sandbox");
        match self.contender {
            Contender::Slipway => {
                let webhook = self.webhook_flags.each_ref().map(String::as_str);
                for service in SERVICES {
                    let flags = if service == "admission" { &webhook[..] } else { &[] };
                    self.started.push(Process::clone(&*cluster.serve(service, flags).await));
                }
            }
            Contender::JobController => {
                let flags = [
                    "--controllers=job-controller",
                    "--kube-api-qps=100000",
                    "--kube-api-burst=100000",
                ];
                self.started.push(cluster.sandbox.controller_manager(&flags).expect("it starts"));
            }
            Contender::Bare => return,
        }
        self.controllers = Processes(self.started.iter().map(Process::id).collect());
        self.run_first_job().await;
    }

    async fn run_first_job(&self) {
        let namespace = self.namespace().await;
        let mut pods = self.watch(&namespace, "pods").await;
        self.submit(&namespace, "first", 1, Variant::Plain).await;
        next(&mut pods).await;
        self.wait_until_idle().await;
    }

    pub async fn stop_controllers(&mut self) {
        for process in self.started.drain(..) {
            process.stop(Signal::TERM).await;
        }
    }

    pub async fn remove_webhook(&self) {
        let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/slipway";
        self.api.send("DELETE", path, &Value::Null).await.expect("it is registered");
    }

    /// The API server and etcd.
    pub fn control_plane(&self) -> Processes {
        self.programs(&["kube-apiserver", "etcd"])
    }

    /// NATS and Postgres, where they have work.
    pub fn stores(&self) -> Processes {
        let is_used = self.contender == Contender::Slipway;
        self.programs(if is_used { &["nats-server", "postgres"] } else { &[] })
    }

    fn programs(&self, names: &[&str]) -> Processes {
        self.access.as_ref().map(|it| Processes::of_sandbox(&it.dir, names)).unwrap_or_default()
    }

    pub async fn namespace(&self) -> String {
        let name = unique_name();
        self.create("/api/v1/namespaces", &json!({"metadata": {"name": name}})).await;
        self.namespaces.borrow_mut().push(name.clone());
        name
    }

    pub async fn remove_namespaces(&self) {
        for name in self.namespaces.take() {
            let path = format!("/api/v1/namespaces/{name}");
            self.api.send("DELETE", &path, &Value::Null).await.expect("it can be deleted");
        }
    }

    pub async fn create(&self, path: &str, object: &Value) -> String {
        self.api.send("POST", path, object).await.expect("the object is accepted")
    }

    /// Like [`Self::create`], for what an earlier run may have left in a peer's sandbox.
    pub async fn ensure(&self, path: &str, object: &Value) {
        match self.api.send("POST", path, object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            answer => drop(answer.expect("the object is accepted")),
        }
    }

    pub async fn watch(&self, namespace: &str, plural: &str) -> UnboundedReceiver<WatchEvent> {
        self.api.watch_metadata(&format!("/api/v1/namespaces/{namespace}/{plural}")).await
    }

    pub fn jobs_path(&self, namespace: &str) -> String {
        match self.contender {
            Contender::JobController => format!("/apis/batch/v1/namespaces/{namespace}/jobs"),
            _ => format!("/apis/kubeflow.org/v1/namespaces/{namespace}/jaxjobs"),
        }
    }

    pub fn job(&self, name: &str, replicas: usize, variant: Variant) -> Value {
        let mut template = json!({"spec": pod_spec()});
        if self.access.is_none() {
            // No scheduler has this name, so no pod runs on a cluster that has nodes.
            template["spec"]["schedulerName"] = json!("nobody");
        }
        if self.contender == Contender::JobController {
            template["spec"]["restartPolicy"] = json!("Never");
            let spec = json!({
                "completionMode": "Indexed", "completions": replicas, "parallelism": replicas,
                "template": template,
            });
            return json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec});
        }
        let workers = json!({"replicas": replicas, "restartPolicy": "Never", "template": template});
        let mut job = json!({
            "apiVersion": "kubeflow.org/v1", "kind": "JAXJob", "metadata": {"name": name},
            "spec": {"jaxReplicaSpecs": {"Worker": workers}},
        });
        if variant == Variant::SharedNetwork {
            job["metadata"]["annotations"] = json!({"slipway.dev/network": "shared"});
        }
        job
    }

    /// Returns when the request was sent.
    pub async fn submit(&self, namespace: &str, name: &str, size: usize, of: Variant) -> Instant {
        let mut job = self.job(name, size, of);
        if of == Variant::Queued {
            job["metadata"]["labels"] = json!({queue::LABEL: namespace});
        }
        let sent = Instant::now();
        self.create(&self.jobs_path(namespace), &job).await;
        sent
    }

    /// All but those for Leases. A cluster that hides its metrics has none.
    pub async fn requests(&self) -> BTreeMap<String, f64> {
        let mut counts = self.api.request_counts().await.unwrap_or_default();
        counts.retain(|what, _| !what.ends_with(" leases"));
        counts
    }

    /// Waits until the controllers have done with what they were given. One that is held back by
    /// a rate limit uses next to no CPU, so its requests must have ceased too.
    pub async fn wait_until_idle(&self) {
        let allowed = 0.015 * if cfg!(debug_assertions) { 5.0 } else { 1.0 };
        let mut quiet_requests = None;
        loop {
            let before = self.controllers.cpu();
            tokio::time::sleep(Duration::from_millis(400)).await;
            let is_quiet = self.controllers.cpu() - before < allowed;
            let requests = if is_quiet { Some(self.requests().await) } else { None };
            // Other clients of a real cluster never cease.
            if is_quiet && (requests == quiet_requests || self.access.is_none()) {
                return;
            }
            quiet_requests = requests;
        }
    }
}

pub fn pod_spec() -> Value {
    let container =
        json!({"name": "jax", "image": "none", "resources": {"requests": {"cpu": "1"}}});
    json!({"containers": [container]})
}

pub async fn next(changes: &mut UnboundedReceiver<WatchEvent>) -> WatchEvent {
    let change = tokio::time::timeout(Duration::from_secs(300), changes.recv()).await;
    change.expect("the controller makes progress").expect("the watch holds")
}

/// Waits for `count` new objects, and returns when the last was seen.
pub async fn created(changes: &mut UnboundedReceiver<WatchEvent>, mut count: usize) -> Instant {
    let mut last = Instant::now() - Duration::from_secs(1);
    while count > 0 {
        let change = next(changes).await;
        count -= usize::from(change.is_new);
        last = change.at;
    }
    last
}

/// Does `work` for each number below `count`, several at a time. The results keep their order.
pub async fn each<T>(count: usize, work: impl AsyncFn(usize) -> T) -> Vec<T> {
    futures::stream::iter(0..count).map(|number| work(number)).buffered(CLIENTS).collect().await
}
