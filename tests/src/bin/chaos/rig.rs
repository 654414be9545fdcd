//! The system under test. Its services reach NATS, Postgres and an API server of their own through
//! relays, so no fault blinds the witness, which uses the sandbox's first API server.

use std::path::PathBuf;

use slipway_sandbox::Access;
use slipway_tests::{Private, Process, RawApi, Shape, eventually, slipway_binary};
use tempfile::NamedTempFile;
use tokio::sync::Mutex;

use crate::evidence::Evidence;
use crate::relay::Relay;

pub const SERVICES: [&str; 7] =
    ["training", "training", "admission", "admission", "status", "status", "server"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nats,
    Postgres,
    ApiServer,
}

pub struct Rig {
    pub api: RawApi,
    pub access: Access,
    /// One for each of [`SERVICES`]. A fault holds the lock until it has healed.
    pub services: Vec<Mutex<Process>>,
    /// One for each [`Backend`], locked in the same way.
    relays: [Mutex<Relay>; 3],
    pub api_server: Mutex<Process>,
    pub api_port: u16,
    addresses: [(&'static str, String); 3],
    _kubeconfig: NamedTempFile,
    pub cluster: Mutex<Private>,
}

impl Rig {
    pub async fn start() -> Self {
        let cluster = Private::start(Shape::ApiOnly).await;
        let (sandbox, access) = (&cluster.sandbox, cluster.access.clone());
        let collector = ["--controllers=garbage-collector-controller", "--kube-api-qps=200"];
        sandbox.controller_manager(&collector).expect("the garbage collector starts");
        let api_port = sandbox.port().expect("a free port");
        let api_server = sandbox.api_server(api_port).expect("a second API server starts");

        let config = std::fs::read_to_string(&access.kubeconfig).expect("a kubeconfig");
        let (nats, nats_url) = reroute(&access.nats_url, None).await;
        let (postgres, database_url) = reroute(&access.database_url, None).await;
        let (api, config) = reroute(&config, Some(api_port)).await;
        let kubeconfig = NamedTempFile::new().expect("a temporary file");
        std::fs::write(&kubeconfig, config).expect("it can be written");
        let mut rig = Self {
            api: RawApi(cluster.client.clone()),
            services: Vec::new(),
            relays: [nats, postgres, api].map(Mutex::new),
            api_server: Mutex::new(api_server),
            addresses: [
                ("SLIPWAY_NATS_URL", nats_url),
                ("SLIPWAY_DATABASE_URL", database_url),
                ("KUBECONFIG", kubeconfig.path().display().to_string()),
            ],
            _kubeconfig: kubeconfig,
            cluster: Mutex::new(cluster),
            access,
            api_port,
        };
        rig.api_server_is_ready().await;
        for position in 0..SERVICES.len() {
            let process = rig.serve(position).await;
            rig.services.push(Mutex::new(process));
        }
        rig
    }

    pub fn relay(&self, backend: Backend) -> &Mutex<Relay> {
        &self.relays[backend as usize]
    }

    pub async fn serve(&self, position: usize) -> Process {
        let name = SERVICES[position];
        let server = self.access.url.trim_start_matches("http://");
        let mut command = self.access.command(slipway_binary());
        command.args(["serve", name]).envs(self.addresses.clone()).envs([
            ("SLIPWAY_LISTEN", if name == "server" { server } else { "127.0.0.1:0" }),
            // Short, so that a pause often outlasts a Lease.
            ("SLIPWAY_LEASE_SECONDS", "4"),
            ("SLIPWAY_DISRUPTION_WINDOW", "5s"),
            ("SLIPWAY_KINDS", "JAXJob,PyTorchJob,tfjobs.training.kubedl.io"),
        ]);
        let sandbox = &self.cluster.lock().await.sandbox;
        sandbox.spawn(&format!("slipway-{name}-{position}"), &command).expect("the service starts")
    }

    pub async fn api_server_is_ready(&self) {
        let server = format!("--server=https://127.0.0.1:{}", self.api_port);
        eventually("the services' API server", async || {
            let mut kubectl = self.access.command(self.access.kubectl());
            kubectl.args([&server, "get", "--raw=/readyz"]);
            slipway_tests::run(kubectl, "").await.ok()
        })
        .await;
    }

    /// Saves what it takes to find the cause, past the sandbox's end.
    pub async fn keep(&self, evidence: &Evidence) -> PathBuf {
        let dir = tempfile::Builder::new().prefix("slipway-chaos-").tempdir();
        let dir = dir.expect("a temporary directory").keep();
        let json = serde_json::to_vec(evidence).expect("evidence is JSON");
        std::fs::write(dir.join("evidence.json"), json).expect("it can be written");
        for log in std::fs::read_dir(self.access.logs()).into_iter().flatten().flatten() {
            std::fs::copy(log.path(), dir.join(log.file_name())).expect("a log can be copied");
        }
        dir
    }
}

/// Puts a relay in place of the loopback address in `text`. It leads there, or else to `target`.
async fn reroute(text: &str, target: Option<u16>) -> (Relay, String) {
    let (before, rest) = text.split_once("127.0.0.1:").expect("the address is on loopback");
    let after = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
    let port = rest[..rest.len() - after.len()].parse().expect("it has a port");
    let relay = Relay::to(target.unwrap_or(port)).await;
    let text = format!("{before}127.0.0.1:{}{after}", relay.port);
    (relay, text)
}
