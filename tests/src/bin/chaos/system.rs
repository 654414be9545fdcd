//! The system under test. Each service reaches NATS, Postgres and a second API server through its
//! own proxies. The observer uses the sandbox's first API server, so no fault affects it.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use slipway_sandbox::Access;
use slipway_tests::ray::StandIn;
use slipway_tests::{
    Options, Private, Process, RawApi, Shape, eventually, options, slipway_binary,
};
use sqlx::{Connection, PgConnection};
use tempfile::NamedTempFile;
use tokio::sync::Mutex;

use crate::evidence::{Evidence, NAME, items, text};
use crate::observer::SharedEvidence;
use crate::proxy::{NetworkFault, NetworkFaultGuard, Proxy};
use crate::stand_in::{FakeServers, Nodes};

pub const SERVICES: [&str; 11] = [
    "training",
    "training",
    "admission",
    "admission",
    "status",
    "status",
    "ray",
    "ray",
    "builder",
    "notifier",
    "server",
];
pub const NATS_SERVERS: u8 = 3;
/// With a shorter Lease, leaders on a busy machine would keep losing it.
pub const LEASE: Duration = Duration::from_secs(9);
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";

/// The position of the service's first replica in [`SERVICES`].
pub fn first_replica(name: &str) -> usize {
    SERVICES.iter().position(|it| *it == name).expect("there is such a service")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nats,
    Postgres,
    ApiServer,
}

/// How one service reaches the backends.
struct Routes {
    proxies: Vec<(Backend, Proxy)>,
    nats_url: String,
    database_url: String,
    kubeconfig: NamedTempFile,
}

pub struct System {
    pub api: RawApi,
    /// The services' API server, with no proxy.
    pub services_api: RawApi,
    pub access: Access,
    /// One for each of [`SERVICES`]. A fault holds the lock until it ends.
    pub services: Vec<Mutex<Process>>,
    routes: Vec<Routes>,
    /// Held by the fault that has stopped a server of that [`Backend`].
    locks: [Mutex<()>; 3],
    pub api_server: Mutex<Process>,
    pub api_port: u16,
    webhook_flags: Vec<String>,
    pub nodes: Nodes,
    pub servers: FakeServers,
    pub ray: StandIn,
    pub ray_namespace: String,
    pub cluster: Mutex<Private>,
}

impl System {
    pub async fn start(evidence_log: &SharedEvidence) -> Self {
        let options = Options { nats_servers: NATS_SERVERS, ..options(Shape::ApiOnly) };
        let cluster = Private::start_with(options).await;
        let sandbox = &cluster.sandbox;
        let access = cluster.access.clone();
        let controllers =
            "--controllers=garbage-collector-controller,job-controller,statefulset-controller";
        sandbox.controller_manager(&[controllers, "--kube-api-qps=200"]).expect("they start");
        let api_port = sandbox.port().expect("a free port");
        let api_server = sandbox.api_server(api_port).expect("a second API server starts");

        let api = RawApi(cluster.client.clone());
        let system = Self {
            webhook_flags: register_webhook(&cluster, &api).await,
            services_api: client(&access, api_port).await.expect("the kubeconfig works"),
            services: Vec::new(),
            routes: Vec::new(),
            locks: Default::default(),
            api_server: Mutex::new(api_server),
            nodes: Nodes::start(&api, evidence_log).await,
            servers: FakeServers::start(evidence_log).await,
            ray: StandIn::start(&cluster),
            ray_namespace: cluster.namespace.clone(),
            cluster: Mutex::new(cluster),
            api,
            access,
            api_port,
        };
        system.wait_for_api_server().await;
        system
    }

    pub async fn start_services(&mut self) {
        for position in 0..SERVICES.len() {
            self.routes.push(Routes::new(&self.access, self.api_port).await);
            let process = self.serve(position).await;
            self.services.push(Mutex::new(process));
        }
    }

    /// Injects a fault into one service's connections to a backend, or into every service's.
    pub fn inject_network_fault(
        &self,
        service: Option<usize>,
        to: Backend,
        how: NetworkFault,
    ) -> Vec<NetworkFaultGuard> {
        let routes = service.map_or(&self.routes[..], |service| &self.routes[service..=service]);
        let proxies = routes.iter().flat_map(|routes| &routes.proxies);
        proxies
            .filter(|(backend, _)| *backend == to)
            .map(|(_, proxy)| proxy.inject_network_fault(how))
            .collect()
    }

    pub fn lock_for(&self, backend: Backend) -> &Mutex<()> {
        &self.locks[backend as usize]
    }

    pub async fn serve(&self, position: usize) -> Process {
        let name = SERVICES[position];
        let routes = &self.routes[position];
        let server = self.access.url.trim_start_matches("http://");
        let mut command = self.access.command(slipway_binary());
        command.args(["serve", name]).args((name == "ray").then_some(StandIn::ROUTE));
        if name == "admission" {
            // The API server calls one address, so only the first replica gets its calls.
            let is_called = position == first_replica(name);
            let own = |flag: &&String| is_called || !flag.starts_with("--webhook-listen");
            command.args(self.webhook_flags.iter().filter(own)).arg("--unheld-work=refuse");
            command.env("SLIPWAY_WEBHOOK_LISTEN", "127.0.0.1:0");
        }
        command.env("KUBECONFIG", routes.kubeconfig.path()).envs([
            ("SLIPWAY_NATS_URL", &*routes.nats_url),
            ("SLIPWAY_DATABASE_URL", &routes.database_url),
            ("SLIPWAY_LISTEN", if name == "server" { server } else { "127.0.0.1:0" }),
            ("SLIPWAY_LEASE_SECONDS", &LEASE.as_secs().to_string()),
            ("SLIPWAY_DISRUPTION_WINDOW", "5s"),
            (
                "SLIPWAY_KINDS",
                "JAXJob,PyTorchJob,TrainJob,mpijobs.kubeflow.org,tfjobs.training.kubedl.io",
            ),
            ("SLIPWAY_ALLOW_HOSTS", "127.0.0.1"),
            ("SLIPWAY_REGISTRY", &self.servers.url),
            ("SLIPWAY_REGISTRY_MIRROR", &format!("docker.io={}/hub", self.servers.url)),
        ]);
        let sandbox = &self.cluster.lock().await.sandbox;
        sandbox.spawn(&format!("slipway-{name}-{position}"), &command).expect("the service starts")
    }

    pub async fn wait_for_api_server(&self) {
        let is_ready = async || Ok(self.services_api.send("GET", "/readyz", &Value::Null).await?);
        eventually("the services' API server", is_ready).await;
    }

    /// Nothing is charged for pods that end before the meter has run for the first time.
    pub async fn wait_for_meter(&self) {
        let has_begun = async || {
            let mut database = PgConnection::connect(&self.access.database_url).await?;
            let query = sqlx::query("SELECT FROM meters WHERE seen_at IS NOT NULL");
            Ok(query.fetch_one(&mut database).await.map(drop)?)
        };
        eventually("the meter to begin", has_begun).await;
    }

    async fn leases_of(&self, holder: &Process) -> Vec<Value> {
        let leases = self.api.get(LEASES).await.unwrap_or_default();
        let is_holder =
            |it: &&Value| text(it, "/spec/holderIdentity").contains(&format!("_{}_", holder.id()));
        items(&leases["items"]).iter().filter(is_holder).cloned().collect()
    }

    pub async fn leads(&self, process: &Process, kind: &str) -> bool {
        self.leases_of(process).await.iter().any(|lease| text(lease, NAME).contains(kind))
    }

    /// Releases the Leases of a dead process, instead of waiting for them to expire.
    pub async fn expire_leases(&self, dead: &Process) {
        for lease in &self.leases_of(dead).await {
            let metadata = json!({"resourceVersion": lease["metadata"]["resourceVersion"]});
            let patch = json!({"metadata": metadata, "spec": {"holderIdentity": null}});
            let _ =
                self.api.send("PATCH", &format!("{LEASES}/{}", text(lease, NAME)), &patch).await;
        }
    }

    /// Copies the evidence and the logs to a directory that outlives the sandbox.
    pub fn save(&self, evidence: &Evidence) -> PathBuf {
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

impl Routes {
    async fn new(access: &Access, api_port: u16) -> Self {
        let mut proxies = Vec::new();
        // Puts a proxy in place of each loopback address in `text`.
        let mut reroute = async |backend, text: &str| {
            let mut parts = text.split("127.0.0.1:");
            let mut rerouted = parts.next().unwrap_or_default().to_owned();
            for part in parts {
                let after = part.trim_start_matches(|letter: char| letter.is_ascii_digit());
                let port = part[..part.len() - after.len()].parse().expect("it has a port");
                let proxy =
                    Proxy::to(if backend == Backend::ApiServer { api_port } else { port }).await;
                rerouted += &format!("127.0.0.1:{}{after}", proxy.port);
                proxies.push((backend, proxy));
            }
            rerouted
        };
        let nats_url = reroute(Backend::Nats, &access.nats_url).await;
        let database_url = reroute(Backend::Postgres, &access.database_url).await;
        let config = std::fs::read_to_string(&access.kubeconfig).expect("a kubeconfig");
        let config = reroute(Backend::ApiServer, &config).await;
        let kubeconfig = NamedTempFile::new().expect("a temporary file");
        std::fs::write(&kubeconfig, config).expect("it can be written");
        Self { proxies, nats_url, database_url, kubeconfig }
    }
}

/// Returns admission's flags. Nothing is validated, so that extreme objects reach the reconcilers.
async fn register_webhook(cluster: &Private, api: &RawApi) -> Vec<String> {
    let flags = cluster.sandbox.register_webhook().await.expect("it can be registered");
    let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/slipway";
    let mut configuration = api.get(path).await.expect("it is there");
    configuration["webhooks"][0]["rules"] = json!([]);
    api.send("PUT", path, &configuration).await.expect("it can be changed");
    flags.into()
}

async fn client(access: &Access, port: u16) -> anyhow::Result<RawApi> {
    let config = kube::config::Kubeconfig::read_from(&access.kubeconfig)?;
    let mut config = kube::Config::from_custom_kubeconfig(config, &Default::default()).await?;
    config.cluster_url = format!("https://127.0.0.1:{port}").parse()?;
    Ok(RawApi(config.try_into()?))
}
