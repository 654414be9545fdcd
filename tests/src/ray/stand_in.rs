//! A fake kubelet and fake Ray dashboards for a sandbox with no node. They can cause states that
//! real Ray cannot be made to, and handle more clusters. Each head gets a loopback address.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Json, Router};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use slipway_resources::ray::label;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{Cluster, Pod};

const BEHAVIOUR: &str = "example.com/behaviour";
const DASHBOARD_PORT: u16 = 18265;
const SERVE_PORT: u16 = 18000;

/// How a head answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// It runs any config at once, but rejects one that has the word `bogus`.
    Healthy,
    NoApplications,
    Deploying,
    /// Its applications run, but its proxy is not healthy.
    NoEndpoint,
    /// It accepts connections and never responds.
    Hung,
}

impl Behaviour {
    /// A pod template for a head that starts with this behaviour. A worker made from it becomes
    /// ready only if it is `Healthy`.
    pub fn template(self) -> Value {
        let ports = json!([
            {"name": "dashboard", "containerPort": DASHBOARD_PORT},
            {"name": "serve", "containerPort": SERVE_PORT},
        ]);
        json!({
            "metadata": {"annotations": {BEHAVIOUR: format!("{self:?}")}},
            "spec": {"containers": [{"name": "ray", "image": "ray:1", "ports": ports}]},
        })
    }

    fn of(pod: &Pod) -> Self {
        let given = pod.annotations().get(BEHAVIOUR);
        let mut faults =
            [Self::NoApplications, Self::Deploying, Self::NoEndpoint, Self::Hung].into_iter();
        faults.find(|fault| Some(&format!("{fault:?}")) == given).unwrap_or(Self::Healthy)
    }
}

struct Head {
    behaviour: watch::Sender<Behaviour>,
    /// The Serve configs that it accepted, oldest first.
    configs: Mutex<Vec<Value>>,
    /// The header that every call to its dashboard must carry. Like Ray, it refuses a token if it
    /// has none.
    authorization: Option<String>,
}

/// By cluster.
type Heads = Arc<Mutex<HashMap<String, Arc<Head>>>>;

/// Starts every Ray pod of a namespace, until it is dropped.
pub struct StandIn {
    heads: Heads,
    _task: JoinSet<()>,
}

impl StandIn {
    /// The flag with which the Ray service reaches it.
    pub const ROUTE: &str = "--dashboard-route=direct";

    pub fn start(cluster: &Cluster) -> Self {
        let heads = Heads::default();
        let mut task = JoinSet::new();
        task.spawn(start_pods(cluster.pods(), heads.clone()));
        Self { heads, _task: task }
    }

    pub fn set(&self, cluster: &str, behaviour: Behaviour) {
        self.heads.lock()[cluster].behaviour.send_replace(behaviour);
    }

    /// The application's name in each config that the cluster's present head has accepted.
    pub fn received(&self, cluster: &str) -> Vec<Value> {
        let head = self.heads.lock()[cluster].clone();
        head.configs.lock().iter().map(|config| config["applications"][0]["name"].clone()).collect()
    }

    /// Whether a call to the cluster's head is waiting for an answer.
    pub fn is_called(&self, cluster: &str) -> bool {
        self.heads.lock()[cluster].behaviour.receiver_count() > 0
    }
}

async fn start_pods(api: Api<Pod>, heads: Heads) {
    let pods = watcher(api.clone(), watcher::Config::default().labels(label::CLUSTER));
    let mut pods = pin!(pods.default_backoff().applied_objects());
    let mut started = HashSet::new();
    let mut tasks = JoinSet::new();
    while let Some(pod) = pods.next().await {
        if let Some(pod) = pod.ok().filter(|pod| started.insert(pod.uid())) {
            tasks.spawn(run_pod(api.clone(), pod, heads.clone()));
        }
    }
}

/// A random loopback address. It does not use `fastrand`'s own seed, which two tests that start at
/// once can share.
fn random_address() -> Ipv4Addr {
    let mut random = fastrand::Rng::with_seed(uuid::Uuid::new_v4().as_u64_pair().0);
    Ipv4Addr::new(127, random.u8(1..255), random.u8(..), random.u8(1..255))
}

async fn run_pod(api: Api<Pod>, pod: Pod, heads: Heads) {
    let behaviour = Behaviour::of(&pod);
    let is_head = pod.labels()[label::NODE_TYPE] == "head";
    let ip = random_address();
    let mut servers = JoinSet::new();
    if is_head {
        let head = Arc::new(Head {
            behaviour: watch::Sender::new(behaviour),
            configs: Mutex::default(),
            authorization: authorization(&api, &pod).await,
        });
        heads.lock().insert(pod.labels()[label::CLUSTER].clone(), head.clone());
        let routes = Router::new()
            .route("/api/serve/applications/", get(details).put(deploy))
            .route("/-/healthz", get(proxy_health))
            .with_state(head);
        for port in [DASHBOARD_PORT, SERVE_PORT] {
            let listener = TcpListener::bind((ip, port)).await.expect("the address is free");
            servers.spawn(axum::serve(listener, routes.clone()).into_future());
        }
    }
    let ready = if is_head || behaviour == Behaviour::Healthy { "True" } else { "False" };
    let conditions = json!([{"type": "Ready", "status": ready}]);
    let status = json!({"status": {"phase": "Running", "podIP": ip, "conditions": conditions}});
    // It fails if the pod is already gone.
    if api
        .patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Merge(status))
        .await
        .is_ok()
    {
        servers.join_all().await;
    }
}

/// The header for the token that the pod's variables give it.
async fn authorization(api: &Api<Pod>, pod: &Pod) -> Option<String> {
    let mut variables = pod.spec.as_ref()?.containers[0].env.iter().flatten();
    let source = variables.find(|it| it.name == "RAY_AUTH_TOKEN")?.value_from.as_ref()?;
    let source = source.secret_key_ref.as_ref()?;
    let secrets = Api::<Secret>::namespaced(api.clone().into_client(), &pod.namespace()?);
    loop {
        // A kubelet waits for the Secret too.
        if let Ok(secret) = secrets.get(&source.name).await {
            let token = secret.data?.remove(&source.key)?;
            return Some(format!("Bearer {}", String::from_utf8_lossy(&token.0)));
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}

impl Head {
    fn authorize(&self, headers: &HeaderMap) -> Result<(), StatusCode> {
        let given = headers.get("x-ray-authorization").and_then(|it| it.to_str().ok());
        (given == self.authorization.as_deref()).then_some(()).ok_or(StatusCode::UNAUTHORIZED)
    }

    async fn until_not_hung(&self) -> Behaviour {
        let mut changes = self.behaviour.subscribe();
        *changes.wait_for(|it| *it != Behaviour::Hung).await.expect("the head holds the sender")
    }
}

async fn details(
    State(head): State<Arc<Head>>,
    headers: HeaderMap,
) -> Result<Json<Value>, StatusCode> {
    head.authorize(&headers)?;
    let behaviour = head.until_not_hung().await;
    let config = head.configs.lock().last().cloned();
    let Some(config) = config.filter(|_| behaviour != Behaviour::NoApplications) else {
        return Ok(Json(json!({"applications": {}})));
    };
    let name = config["applications"][0]["name"].as_str().unwrap_or("default");
    let status = if behaviour == Behaviour::Deploying { "DEPLOYING" } else { "RUNNING" };
    Ok(Json(
        json!({"applications": {name: {"status": status}}, "applied_config_id": config["config_id"]}),
    ))
}

async fn deploy(
    State(head): State<Arc<Head>>,
    headers: HeaderMap,
    Json(config): Json<Value>,
) -> (StatusCode, &'static str) {
    if let Err(status) = head.authorize(&headers) {
        return (status, "");
    }
    head.until_not_hung().await;
    if config.to_string().contains("bogus") {
        return (StatusCode::BAD_REQUEST, "bogus is not allowed");
    }
    head.configs.lock().push(config);
    (StatusCode::OK, "")
}

async fn proxy_health(State(head): State<Arc<Head>>) -> StatusCode {
    let is_healthy =
        head.until_not_hung().await == Behaviour::Healthy && !head.configs.lock().is_empty();
    if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}
