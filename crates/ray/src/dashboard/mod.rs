//! Gives each cluster the Serve config that its annotations hold, and keeps what Ray says.

mod serve;
mod transport;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Secret;
use kube::core::ApiResource;
use parking_lot::Mutex;
use serde_json::json;
use slipway_reconcile::{Key, KubeEvent};
use slipway_resources::ray::ApplicationStatus;

pub use self::serve::config_id;
pub use self::transport::Transport;

use self::serve::{Config, Dashboard, Details};
use self::transport::{Failure, Head, Turn};
use crate::cluster::head_among;
use crate::engine::Engine;
use crate::observe::{ClusterView, note};
use crate::render::{Cluster, TOKEN_KEY};

const WHILE_CHANGING: Duration = Duration::from_secs(1);
const WHILE_STEADY: Duration = Duration::from_secs(5);
/// Ray also answers 400 when its controller is in trouble, so a rejection is not final.
const RETRY_REJECTED: Duration = Duration::from_secs(60);

/// What one head said in one visit. The applications were read after the config was sent.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub head_uid: String,
    /// The config that the cluster was meant to have at the time.
    pub config_id: String,
    pub verdict: Verdict,
    pub applications: BTreeMap<String, ApplicationStatus>,
    /// Whether the head's proxy is healthy. `None` if nothing on the head could be reached.
    pub head_serves: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The applications are those of the config.
    Current,
    /// They are, but a deployment has lost every replica.
    Vacant(String),
    Behind,
    Rejected(String),
    Failed(String),
}

pub struct Dashboards {
    transport: Transport,
    memories: Mutex<HashMap<Key, Memory>>,
    /// By namespace, while one of its heads is being visited.
    turns: Mutex<HashMap<String, Weak<Turn>>>,
}

/// Nothing here is needed after a restart.
#[derive(Clone, Default)]
struct Memory {
    sighting: Option<Arc<Sighting>>,
    token: Option<String>,
    rejected: Option<Rejection>,
}

#[derive(Clone)]
struct Rejection {
    config_id: String,
    message: String,
    time: Instant,
}

struct Visit<'a> {
    engine: &'a Engine,
    view: &'a ClusterView,
    memory: &'a mut Memory,
}

impl Dashboards {
    pub fn new(transport: Transport) -> Self {
        Self { transport, memories: Mutex::default(), turns: Mutex::default() }
    }

    fn turn(&self, namespace: &str) -> Arc<Turn> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(namespace).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(namespace.to_owned(), Arc::downgrade(&turn));
        turn
    }

    pub fn sighting(&self, cluster: &Key) -> Option<Arc<Sighting>> {
        self.memories.lock().get(cluster)?.sighting.clone()
    }

    /// Another leader may have changed anything meanwhile.
    pub fn forget_all(&self) {
        self.memories.lock().clear();
    }

    /// Returns when to visit again.
    pub async fn visit(&self, engine: &Engine, key: &Key) -> Option<Duration> {
        let view = engine
            .clusters
            .get(key)
            .pop()
            .filter(|view| is_watched(view) && !engine.only_observes());
        let pods = view.as_ref().map(|view| engine.pods_of(&view.object)).unwrap_or_default();
        let head = head_among(&pods).filter(|head| head.is_ready());
        let cluster = view.as_ref().and_then(|view| Cluster::read(&view.object));
        let (Some(view), Some(pod), Some(cluster)) = (&view, head, cluster) else {
            self.memories.lock().remove(key);
            return None;
        };
        let mut memory = self.memories.lock().get(key).cloned().unwrap_or_default();
        let turn = &*self.turn(&key.namespace);
        let head = Head { transport: &self.transport, namespace: &key.namespace, pod, turn };
        let sighting = Visit { engine, view, memory: &mut memory }.run(head, &cluster).await;
        let is_steady = sighting.verdict != Verdict::Behind
            && !matches!(sighting.verdict, Verdict::Failed(_) | Verdict::Vacant(_))
            && sighting.head_serves == Some(true)
            && sighting.applications.values().all(|it| it.status == "RUNNING");
        let is_news = memory.sighting.as_deref() != Some(&sighting);
        memory.sighting = Some(Arc::new(sighting));
        self.memories.lock().insert(key.clone(), memory);
        if is_news {
            engine.wake_service_of(view);
        }
        Some(if is_steady { WHILE_STEADY } else { WHILE_CHANGING })
    }
}

/// A cluster that is not yet adopted may be KubeRay's to run.
fn is_watched(view: &ClusterView) -> bool {
    let has = |note| view.object.annotation(note).is_some();
    let is_present = !view.object.meta.deleting && view.object.meta.unreadable.is_none();
    view.service.is_some() && has(note::SHAPE) && !has(note::RETIRED) && is_present
}

impl Visit<'_> {
    async fn run(mut self, head: Head<'_>, cluster: &Cluster<'_>) -> Sighting {
        let config = self.view.object.annotation(note::CONFIG).map(Config::new);
        let converse = async {
            let token = self.token(cluster.callers_secret(head.pod)).await?;
            let dashboard = Dashboard { head, port: cluster.dashboard_port(), token };
            self.converse(&dashboard, config.as_ref()).await
        };
        let (answer, proxy) =
            tokio::join!(converse, serve::check_proxy(head, cluster.head_serve_port()));
        // A network policy that shuts us out need not shut out the service's callers.
        let is_cut_off =
            matches!((&answer, &proxy), (Err(a), Err(b)) if a.is_silence && b.is_silence);
        let (verdict, applications) = answer.unwrap_or_else(|failure| {
            self.memory.token.take_if(|_| !failure.is_silence);
            (Verdict::Failed(failure.message), BTreeMap::new())
        });
        Sighting {
            head_uid: head.pod.meta.uid.clone(),
            config_id: config.map(|config| config.id).unwrap_or_default(),
            verdict,
            applications,
            head_serves: (!is_cut_off).then_some(proxy.is_ok()),
        }
    }

    async fn converse(
        &mut self,
        dashboard: &Dashboard<'_>,
        config: Option<&Config<'_>>,
    ) -> Result<(Verdict, BTreeMap<String, ApplicationStatus>), Failure> {
        let details = dashboard.details().await?;
        let Some(config) = config else { return Ok(judge(details, true)) };
        let cluster = &self.view.object;
        if cluster.annotation(note::ACCEPTED) == Some(&config.id) && details.may_run(config) {
            return Ok(judge(details, true));
        }
        let Some(rejection) = self.send(dashboard, config).await? else {
            let details = dashboard.details().await?;
            let is_current = details.may_run(config);
            return Ok(judge(details, is_current));
        };
        // The head has restarted, and the old applications must come back.
        if let Some(fallback) = cluster.annotation(note::FALLBACK).filter(|_| details.is_empty()) {
            dashboard.deploy(&Config::new(fallback)).await?;
        }
        Ok((Verdict::Rejected(rejection), details.into_statuses()))
    }

    /// Returns Ray's message if it rejects the config.
    async fn send(
        &mut self,
        dashboard: &Dashboard<'_>,
        config: &Config<'_>,
    ) -> Result<Option<String>, Failure> {
        let known = self.memory.rejected.clone().filter(|it| it.config_id == config.id);
        if let Some(recent) = known.as_ref().filter(|it| it.time.elapsed() < RETRY_REJECTED) {
            return Ok(Some(recent.message.clone()));
        }
        let rejection = dashboard.deploy(config).await?;
        self.memory.rejected = rejection.clone().map(|message| Rejection {
            config_id: config.id.clone(),
            message,
            time: Instant::now(),
        });
        let name = &self.view.object.key.name;
        let event = match &rejection {
            Some(_) if known.is_some() => return Ok(rejection),
            Some(why) => KubeEvent::warning(
                "FailedToUpdateServeApplications",
                format!("Cluster {name}: {why}"),
            ),
            None => {
                self.note_accepted(&config.id).await;
                KubeEvent::normal(
                    "UpdatedServeApplications",
                    format!("Sent the Serve config to {name}"),
                )
            }
        };
        let owner = self.view.service.as_ref().and_then(|key| self.engine.services.get(key).pop());
        owner.into_iter().for_each(|service| self.engine.record(&service.object, event.clone()));
        Ok(rejection)
    }

    /// If this fails the config is sent again, which Ray takes as no change.
    async fn note_accepted(&self, id: &str) {
        let (clusters, cluster) = (&self.engine.clusters, &self.view.object);
        let patch = json!({"metadata": {"annotations": {note::ACCEPTED: id}}});
        let objects = self.engine.kube.objects(clusters.resource(), &cluster.key.namespace);
        match objects.merge(&cluster.meta, patch).await {
            // The answer may hold another writer's change, which the watch will now pass over.
            Ok(answer) => {
                clusters.insert(answer).into_iter().for_each(|view| self.engine.on_cluster(&view))
            }
            Err(error) => {
                tracing::warn!(cluster = %cluster.key, %error, "cannot note the config that was sent")
            }
        }
    }

    async fn token(&mut self, secret: Option<String>) -> Result<Option<String>, Failure> {
        let Some(name) = secret else { return Ok(None) };
        if self.memory.token.is_none() {
            let failure = |why: &str| Failure {
                message: format!("Cannot read {TOKEN_KEY} from the Secret {name}: {why}"),
                is_silence: false,
            };
            let resource = ApiResource::erase::<Secret>(&());
            let secrets = self.engine.kube.objects(&resource, &self.view.object.key.namespace);
            let secret =
                secrets.get::<Secret>(&name).await.map_err(|error| failure(&error.to_string()))?;
            let token = secret
                .and_then(|it| it.data?.remove(TOKEN_KEY))
                .ok_or_else(|| failure("it is missing"))?;
            self.memory.token = Some(String::from_utf8_lossy(&token.0).trim().to_owned());
        }
        Ok(self.memory.token.clone())
    }
}

fn judge(details: Details, is_current: bool) -> (Verdict, BTreeMap<String, ApplicationStatus>) {
    let verdict = if is_current && !details.is_empty() {
        details.vacancy().map_or(Verdict::Current, Verdict::Vacant)
    } else {
        Verdict::Behind
    };
    (verdict, details.into_statuses())
}
