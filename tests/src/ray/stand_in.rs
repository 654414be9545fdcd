//! A fake kubelet and fake Ray dashboards for a sandbox with no node. They can cause states that
//! real Ray cannot be made to, and handle more clusters. Each head gets a loopback address.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use slipway_resources::ray::{SUBMITTER_CONTAINER, label};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::stand_in_jobs::{self, EntrypointRun, RunEnd, Runs};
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

pub(super) struct Head {
    pub cluster: String,
    pod: String,
    /// The name of this start of Ray. `None` once its pod has stopped.
    pub session: Mutex<Option<String>>,
    pub runs: Runs,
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
    runs: Runs,
    _task: JoinSet<()>,
}

impl StandIn {
    /// The flag with which the Ray service reaches it.
    pub const ROUTE: &str = "--dashboard-route=direct";

    pub fn start(cluster: &Cluster) -> Self {
        let (heads, runs) = (Heads::default(), Runs::default());
        let mut task = JoinSet::new();
        task.spawn(start_pods(cluster.pods(), heads.clone(), runs.clone()));
        Self { heads, runs, _task: task }
    }

    /// Every run of an entrypoint so far, oldest first.
    pub fn runs(&self) -> Vec<EntrypointRun> {
        self.runs.with(|runs| runs.clone())
    }

    /// Ends the running entrypoints of that name.
    pub fn end(&self, name: &str, cause: RunEnd) {
        self.runs.end(cause, |run| run.name == name);
    }

    /// Submits as a user would.
    pub fn submit(&self, cluster: &str, id: &str, entrypoint: &str) {
        self.heads.lock()[cluster].submit(id, entrypoint).expect("Ray takes the job");
    }

    /// Starts Ray afresh in the cluster's head, as a kubelet does after a reboot. It forgets its
    /// jobs, and keeps its address.
    pub async fn reboot_head(&self, pods: &Api<Pod>, cluster: &str) {
        let head = self.heads.lock()[cluster].clone();
        let lost =
            json!({"exitCode": 255, "reason": "Unknown", "finishedAt": Time(Timestamp::now())});
        let container = json!({
            "name": "ray", "image": "", "imageID": "", "ready": true, "restartCount": 1,
            "state": {"running": {}}, "lastState": {"terminated": lost},
        });
        let status = Patch::Merge(json!({"status": {"containerStatuses": [container]}}));
        let was_up = head.session.lock().is_some();
        head.replace_session(None);
        if was_up && pods.patch_status(&head.pod, &PatchParams::default(), &status).await.is_ok() {
            head.replace_session(Some(uuid::Uuid::new_v4().to_string()));
        }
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

async fn start_pods(api: Api<Pod>, heads: Heads, runs: Runs) {
    let mut events = pin!(watcher(api.clone(), watcher::Config::default()).default_backoff());
    let mut started = HashMap::<Option<String>, watch::Sender<Pod>>::new();
    let mut tasks = JoinSet::new();
    while let Some(event) = events.next().await {
        let pod = match event {
            Ok(Event::Apply(pod) | Event::InitApply(pod)) => pod,
            Ok(Event::Delete(pod)) => {
                started.remove(&pod.uid());
                continue;
            }
            _ => continue,
        };
        if let Some(updates) = started.get(&pod.uid()) {
            updates.send_replace(pod);
            continue;
        }
        let (uid, labels) = (pod.uid(), pod.labels().clone());
        let updates = started.entry(uid).or_insert(watch::Sender::new(pod)).subscribe();
        if labels.contains_key(label::CLUSTER) {
            tasks.spawn(run_pod(api.clone(), updates, heads.clone(), runs.clone()));
        } else if labels.contains_key(label::SUBMITTER) {
            tasks.spawn(run_submitter(api.clone(), updates, heads.clone()));
        }
    }
}

/// Returns once the pod has been told to stop, has failed or has gone.
async fn stopped(mut updates: watch::Receiver<Pod>) {
    let has_failed = |pod: &Pod| pod.status.iter().any(|it| it.phase.as_deref() == Some("Failed"));
    let _ = updates.wait_for(|it| it.metadata.deletion_timestamp.is_some() || has_failed(it)).await;
}

async fn set_status(api: &Api<Pod>, pod: &Pod, status: Value) -> bool {
    // As a kubelet's does, it keeps `PodScheduled`, from which the pod is charged.
    let patch = Patch::Strategic(json!({"status": status}));
    api.patch_status(&pod.name_any(), &PatchParams::default(), &patch).await.is_ok()
}

/// Runs the script of the pod's submitter against the head that its address leads to now.
async fn submit_from(pod: &Pod, heads: &Heads) -> Option<i32> {
    let container = pod.spec.as_ref()?.containers.last()?;
    let variable =
        |name: &str| container.env.iter().flatten().find(|it| it.name == name)?.value.clone();
    let address = variable("RAY_DASHBOARD_ADDRESS")?;
    let head = heads.lock().get(address.split("-head-svc").next()?)?.clone();
    Some(
        head.run_script(&variable("RAY_JOB_SUBMISSION_ID")?, container.args.as_ref()?.first()?)
            .await,
    )
}

async fn run_submitter(api: Api<Pod>, updates: watch::Receiver<Pod>, heads: Heads) {
    let pod = updates.borrow().clone();
    set_status(&api, &pod, json!({"phase": "Running"})).await;
    let code = tokio::select! {
        biased;
        () = stopped(updates) => return,
        code = submit_from(&pod, &heads) => code.unwrap_or(1),
    };
    // A kubelet gives the time, by which the pod is charged if the watch is late.
    let now = Time(Timestamp::now());
    let ended =
        json!({"exitCode": code, "message": "the submitter's last words", "finishedAt": now});
    let container = json!({
        "name": SUBMITTER_CONTAINER, "image": "", "imageID": "", "ready": false, "restartCount": 0,
        "state": {"terminated": ended},
    });
    let phase = if code == 0 { "Succeeded" } else { "Failed" };
    set_status(&api, &pod, json!({"phase": phase, "containerStatuses": [container]})).await;
}

/// A random loopback address. It does not use `fastrand`'s own seed, which two tests that start at
/// once can share.
fn random_address() -> Ipv4Addr {
    let mut random = fastrand::Rng::with_seed(uuid::Uuid::new_v4().as_u64_pair().0);
    Ipv4Addr::new(127, random.u8(1..255), random.u8(..), random.u8(1..255))
}

async fn run_pod(api: Api<Pod>, mut updates: watch::Receiver<Pod>, heads: Heads, runs: Runs) {
    let pod = updates.borrow().clone();
    let cluster = &pod.labels()[label::CLUSTER];
    let mut own_head = None;
    let behaviour = Behaviour::of(&pod);
    let is_head = pod.labels()[label::NODE_TYPE] == "head";
    let ip = random_address();
    let mut servers = JoinSet::new();
    if is_head {
        let head = Arc::new(Head {
            cluster: cluster.clone(),
            pod: pod.name_any(),
            session: Mutex::new(pod.uid()),
            runs: runs.clone(),
            behaviour: watch::Sender::new(behaviour),
            configs: Mutex::default(),
            authorization: authorization(&api, &pod).await,
        });
        heads.lock().insert(cluster.clone(), head.clone());
        own_head = Some(head.clone());
        let routes = stand_in_jobs::routes()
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
    // It fails if the pod is already gone.
    if !set_status(&api, &pod, json!({"phase": "Running", "podIP": ip, "conditions": conditions}))
        .await
    {
        return;
    }
    let stopped = stopped(updates.clone());
    let sidecar = async {
        let may_submit = |pod: &Pod| pod.annotations().contains_key("slipway.dev/may-submit");
        if updates.wait_for(may_submit).await.is_ok() {
            submit_from(&pod, &heads).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = stopped => {}
        () = sidecar => {}
    }
    match own_head {
        Some(head) => head.replace_session(None),
        None => runs.end(RunEnd::LostWorker, |run| run.cluster == *cluster),
    }
    servers.join_all().await;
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
    pub(super) fn authorize(&self, headers: &HeaderMap) -> Result<(), StatusCode> {
        let given = headers.get("x-ray-authorization").and_then(|it| it.to_str().ok());
        (given == self.authorization.as_deref()).then_some(()).ok_or(StatusCode::UNAUTHORIZED)
    }

    pub(super) async fn until_not_hung(&self) -> Behaviour {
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
