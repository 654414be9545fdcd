//! Every service, each in a process of its own.

use anyhow::ensure;
use futures::future::join_all;
use slipway_tests::extreme::LOOPBACK;
use slipway_tests::ray::StandIn;
use slipway_tests::{Private, Service, Signal, eventually};

use crate::services::rig::probe;

const NAMES: [&str; 7] =
    ["admission", "training", "ray", "builder", "status", "notifier", "server"];
/// A longer line holds some object's body.
const LONGEST_LOG_LINE: usize = 64 * 1024;

pub struct Services {
    running: Vec<Service>,
    stopped: Vec<Service>,
}

impl Services {
    pub async fn start(cluster: &Private, webhook: &[String]) -> Self {
        let registry = format!("--registry=http://{LOOPBACK}");
        let start = async |name| {
            let flags = match name {
                "admission" => webhook.iter().map(String::as_str).collect(),
                "builder" => vec![registry.as_str()],
                "ray" => vec![StandIn::ROUTE],
                _ => Vec::new(),
            };
            cluster.serve(name, &flags).await
        };
        Self { running: join_all(NAMES.map(start)).await, stopped: Vec::new() }
    }

    pub async fn restart_with_webhook(&mut self, cluster: &Private) {
        self.are_ready().await;
        let stop = async |service: &Service| {
            assert!(service.stop(Signal::TERM).await.success(), "{}", service.log_tail());
        };
        join_all(self.running.iter().map(stop)).await;
        self.stopped.append(&mut self.running);
        let webhook = cluster.sandbox.register_webhook().await.unwrap();
        self.running = Self::start(cluster, &webhook).await.running;
    }

    /// The sum of a metric's series in one service.
    pub async fn metric(&self, service: &str, metric: &str) -> anyhow::Result<f64> {
        let service = &self.running[NAMES.iter().position(|name| *name == service).unwrap()];
        let (_, text) = probe(service, "/metrics").await?;
        let series = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(metric));
        Ok(series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum())
    }

    async fn are_ready(&self) {
        for service in &self.running {
            eventually(&format!("{} to be ready", service.name()), async || {
                assert_eq!(service.status(), None, "it has exited: {}", service.log_tail());
                let (code, text) = probe(service, "/readyz").await?;
                ensure!(code == 200, "{text}");
                Ok(())
            })
            .await;
        }
    }

    /// All are ready, and none has panicked or logged what a tenant stored.
    pub async fn are_sound(&self, canaries: &[&str]) {
        self.are_ready().await;
        let mut faults = Vec::new();
        for service in self.running.iter().chain(&self.stopped) {
            let log = String::from_utf8_lossy(&std::fs::read(service.log()).unwrap()).into_owned();
            assert!(!log.is_empty(), "{} logs elsewhere", service.name());
            let words = canaries.iter().chain(&["panicked"]);
            let found = words.filter_map(|word| log.lines().find(|line| line.contains(word)));
            let long = log.lines().find(|line| line.len() > LONGEST_LOG_LINE);
            let show =
                |line: &str| format!("{}, in {} bytes: {line:.600}", service.name(), line.len());
            faults.extend(found.chain(long).map(show));
        }
        assert!(faults.is_empty(), "a panic or a body in the logs:\n{}", faults.join("\n"));
    }
}
