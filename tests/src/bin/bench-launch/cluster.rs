//! A cluster that runs one contender's controller, and that contender's manifest for a job.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::config::KubeConfigOptions;
use serde_json::{Value, json};
use slipway_tests::{Private, Process, RawApi, Shape, Signal, WatchEvent, unique_name};
use tokio::sync::mpsc::UnboundedReceiver;

/// How many requests the harness itself keeps in flight.
const CLIENTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Slipway,
    JobControllerUnthrottled,
    JobControllerDefault,
    /// With no controller, or with one that is not ours to start.
    Bare,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    PerReplica,
    Shared,
}

pub struct TestCluster {
    pub contender: Contender,
    pub api: RawApi,
    controller: Option<Process>,
    pub cluster: Option<Private>,
    namespaces: RefCell<Vec<String>>,
}

impl TestCluster {
    pub async fn start(contender: Contender) -> Self {
        eprintln!("measuring {contender:?}");
        let cluster = Private::start(Shape::ApiOnly).await;
        let api = RawApi(cluster.client.clone());
        let namespaces = RefCell::default();
        let mut target =
            Self { contender, api, controller: None, cluster: Some(cluster), namespaces };
        target.start_controller().await;
        target
    }

    pub async fn in_context(context: &str) -> Self {
        slipway_runtime::install_crypto();
        let options = KubeConfigOptions { context: Some(context.into()), ..Default::default() };
        let config = kube::Config::from_kubeconfig(&options).await.expect("the context exists");
        let api = RawApi(config.try_into().expect("the context is usable"));
        let namespaces = RefCell::default();
        Self { contender: Contender::Bare, api, controller: None, cluster: None, namespaces }
    }

    /// Returns once it has made a pod.
    pub async fn start_controller(&mut self) {
        let cluster = self.cluster.as_ref().expect("it is a sandbox");
        let peer = |limits: &[&str]| {
            let flags = [&["--controllers=job-controller"], limits].concat();
            cluster.sandbox.controller_manager(&flags).expect("the peer starts")
        };
        self.controller = Some(match self.contender {
            Contender::Slipway => Process::clone(&*cluster.serve("all", &[]).await),
            Contender::JobControllerUnthrottled => {
                peer(&["--kube-api-qps=100000", "--kube-api-burst=100000"])
            }
            Contender::JobControllerDefault => peer(&[]),
            Contender::Bare => return,
        });
        let namespace = self.namespace().await;
        let mut pods = self.watch(&namespace, "pods").await;
        self.submit(&namespace, "first", 1, Network::Shared).await;
        next(&mut pods).await;
    }

    pub async fn stop_controller(&mut self) {
        self.controller.take().expect("it runs").stop(Signal::TERM).await;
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

    pub async fn watch(&self, namespace: &str, plural: &str) -> UnboundedReceiver<WatchEvent> {
        self.api.watch_metadata(&format!("/api/v1/namespaces/{namespace}/{plural}")).await
    }

    fn is_job_controller(&self) -> bool {
        matches!(
            self.contender,
            Contender::JobControllerUnthrottled | Contender::JobControllerDefault
        )
    }

    pub fn jobs_path(&self, namespace: &str) -> String {
        match self.is_job_controller() {
            true => format!("/apis/batch/v1/namespaces/{namespace}/jobs"),
            false => format!("/apis/kubeflow.org/v1/namespaces/{namespace}/jaxjobs"),
        }
    }

    pub fn job(&self, name: &str, replicas: usize, network: Network) -> Value {
        let template = json!({"spec": pod_spec()});
        if self.is_job_controller() {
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
        if network == Network::Shared {
            job["metadata"]["annotations"] = json!({"slipway.dev/network": "shared"});
        }
        job
    }

    /// Returns when the request was sent.
    pub async fn submit(&self, namespace: &str, name: &str, size: usize, net: Network) -> Instant {
        let job = self.job(name, size, net);
        let sent = Instant::now();
        self.create(&self.jobs_path(namespace), &job).await;
        sent
    }

    /// The API server's count of all requests and of writes, leaving out watches and Leases.
    pub async fn requests(&self) -> (f64, f64) {
        let metrics = self.api.send("GET", "/metrics", &Value::Null).await.unwrap_or_default();
        let counts = metrics.lines().filter(|line| line.starts_with("apiserver_request_total"));
        let excluded = [",resource=\"\"", ",resource=\"leases\"", "verb=\"WATCH\""];
        let counts = counts.filter(|line| !excluded.iter().any(|label| line.contains(label)));
        counts.fold((0.0, 0.0), |(all, writes), line| {
            let count = line.rsplit(' ').next().and_then(|n| n.parse().ok()).unwrap_or(0.0);
            let is_read = line.contains("verb=\"GET\"") || line.contains("verb=\"LIST\"");
            (all + count, writes + if is_read { 0.0 } else { count })
        })
    }

    /// The seconds for which the controller's threads have run.
    pub fn cpu(&self) -> f64 {
        let Some(process) = &self.controller else { return 0.0 };
        let threads = std::fs::read_dir(format!("/proc/{}/task", process.id())).expect("it runs");
        let nanos = threads.flatten().filter_map(|thread| {
            let counters = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            counters.split(' ').next()?.parse::<f64>().ok()
        });
        nanos.sum::<f64>() / 1e9
    }

    /// The controller's resident memory, in MiB.
    pub fn memory(&self) -> f64 {
        let id = self.controller.as_ref().expect("there is a controller").id();
        let status = std::fs::read_to_string(format!("/proc/{id}/status")).expect("it runs");
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let kib = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<f64>().ok());
        kib.expect("the kernel gives its size") / 1024.0
    }

    /// Waits until the controller has done with what it was given.
    pub async fn wait_until_idle(&self) {
        loop {
            let before = self.cpu();
            tokio::time::sleep(Duration::from_millis(400)).await;
            if self.cpu() - before < 0.01 + 0.03 * f64::from(cfg!(debug_assertions)) {
                return;
            }
        }
    }
}

/// No scheduler has this name, so no pod runs on a cluster that has nodes.
pub fn pod_spec() -> Value {
    let container = json!({"name": "jax", "image": "none"});
    json!({"restartPolicy": "Never", "schedulerName": "nobody", "containers": [container]})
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
