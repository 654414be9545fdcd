//! Polls each cluster's dashboard: sends it the Serve config in the cluster's annotations, and
//! caches the status that Ray reports.

mod job_polls;
mod jobs;
mod serve;
mod transport;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Secret;
use kube::core::ApiResource;
use parking_lot::Mutex;
use serde_json::json;
use slipway_reconcile::{Key, KubeEvent};

pub use self::job_polls::JobPolls;
pub use self::transport::Transport;

use self::serve::{DashboardClient, ServeConfig, ServeDetails};
use self::transport::{HeadClient, HeadError, LargeResponseLock};
use crate::auth::TOKEN_KEY;
use crate::engine::Engine;
use crate::observe::own_annotation::{ACCEPTED, CONFIG, FALLBACK, RETIRED, SPEC_HASH};
use crate::observe::{ClusterView, ServeObservation, ServeState, current_head};
use crate::render::ParsedCluster;

const POLL_WHILE_CHANGING: Duration = Duration::from_secs(1);
const POLL_WHILE_STEADY: Duration = Duration::from_secs(5);
/// A rejected config is sent again, because Ray also answers 400 when its controller fails.
const RETRY_REJECTED: Duration = Duration::from_secs(60);

pub struct Dashboards {
    transport: Transport,
    heads: Mutex<HashMap<Key, HeadState>>,
    /// By namespace. An entry lives only while a head in that namespace is being polled.
    large_response_locks: Mutex<HashMap<String, Weak<LargeResponseLock>>>,
}

/// What one poll of a head caches for the next. A restart may lose all of it.
#[derive(Clone, Default)]
struct HeadState {
    observation: Option<Arc<ServeObservation>>,
    token: Option<String>,
    rejected: Option<Rejection>,
}

#[derive(Clone)]
struct Rejection {
    config_id: String,
    message: String,
    time: Instant,
}

struct Poll<'a> {
    engine: &'a Engine,
    view: &'a ClusterView,
    head_state: &'a mut HeadState,
}

impl Dashboards {
    pub fn new(transport: Transport) -> Self {
        Self { transport, heads: Mutex::default(), large_response_locks: Mutex::default() }
    }

    fn large_response_lock(&self, namespace: &str) -> Arc<LargeResponseLock> {
        let mut locks = self.large_response_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(namespace).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(namespace.to_owned(), Arc::downgrade(&lock));
        lock
    }

    pub fn observation(&self, cluster: &Key) -> Option<Arc<ServeObservation>> {
        self.heads.lock().get(cluster)?.observation.clone()
    }

    /// Call this on becoming the leader, because another leader may have changed the clusters.
    pub fn forget_all(&self) {
        self.heads.lock().clear();
    }

    /// Returns the delay until the next poll, or `None` if the cluster is not to be polled.
    pub async fn poll(&self, engine: &Engine, key: &Key) -> Option<Duration> {
        let is_ours = engine.clusters.observe_only().is_none();
        let view = engine.clusters.get(key).filter(|view| is_ours && is_polled(view));
        let pods = view.as_ref().map(|view| engine.pods_of(&view.object)).unwrap_or_default();
        let head = current_head(&pods).filter(|head| head.is_ready());
        let cluster = view.as_ref().and_then(|view| ParsedCluster::read(&view.object));
        let (Some(view), Some(pod), Some(cluster)) = (&view, head, cluster) else {
            self.heads.lock().remove(key);
            return None;
        };
        let mut head_state = self.heads.lock().get(key).cloned().unwrap_or_default();
        let large_response_lock = &*self.large_response_lock(&key.namespace);
        let head = HeadClient { transport: &self.transport, pod, large_response_lock };
        let poll = Poll { engine, view, head_state: &mut head_state };
        let observation = poll.run(head, &cluster).await;
        let is_steady = matches!(observation.state, ServeState::Current | ServeState::Rejected(_))
            && observation.head_serves == Some(true)
            && observation.applications.values().all(|it| it.status == "RUNNING");
        let has_changed = head_state.observation.as_deref() != Some(&observation);
        head_state.observation = Some(Arc::new(observation));
        self.heads.lock().insert(key.clone(), head_state);
        if has_changed {
            engine.enqueue_users_of(view);
        }
        Some(if is_steady { POLL_WHILE_STEADY } else { POLL_WHILE_CHANGING })
    }
}

/// A cluster with no spec hash is not polled: it has not been adopted, so KubeRay may still run it.
fn is_polled(view: &ClusterView) -> bool {
    let has = |key| view.object.annotation(key).is_some();
    let is_present = !view.object.meta.deleting && view.object.meta.unreadable.is_none();
    is_present && view.service.is_some() && has(SPEC_HASH) && !has(RETIRED)
}

impl Poll<'_> {
    async fn run(mut self, head: HeadClient<'_>, cluster: &ParsedCluster<'_>) -> ServeObservation {
        let config = self.view.object.annotation(CONFIG).map(ServeConfig::new);
        let sync_config = async {
            let (namespace, secret) =
                (&cluster.object.key.namespace, cluster.dashboard_secret(head.pod));
            let token =
                read_token(self.engine, namespace, secret, &mut self.head_state.token).await?;
            let dashboard = DashboardClient { head, port: cluster.dashboard_port(), token };
            self.sync_config(&dashboard, config.as_ref()).await
        };
        let (result, proxy) =
            tokio::join!(sync_config, serve::check_proxy(head, cluster.head_serve_port()));
        // If neither port answers, the proxy's health is unknown. A network policy may block the
        // reconciler and still admit the service's clients.
        let is_unreachable =
            matches!((&result, &proxy), (Err(a), Err(b)) if a.is_unreachable && b.is_unreachable);
        let (state, details) = result.unwrap_or_else(|error| {
            self.head_state.token.take_if(|_| !error.is_unreachable);
            (ServeState::Unreachable(error.message), ServeDetails::default())
        });
        ServeObservation {
            head_uid: head.pod.meta.uid.clone(),
            config_id: config.map(|config| config.id).unwrap_or_default(),
            state,
            applications: details.into_statuses(),
            head_serves: (!is_unreachable).then_some(proxy.is_ok()),
        }
    }

    async fn sync_config(
        &mut self,
        dashboard: &DashboardClient<'_>,
        config: Option<&ServeConfig<'_>>,
    ) -> Result<(ServeState, ServeDetails), HeadError> {
        let details = dashboard.details().await?;
        let cluster = &self.view.object;
        let runs =
            |it: &ServeConfig| cluster.annotation(ACCEPTED) == Some(&it.id) && details.may_run(it);
        let Some(config) = config.filter(|config| !runs(config)) else {
            return Ok((details.state(), details));
        };
        let Some(rejection) = self.send(dashboard, config).await? else {
            let details = dashboard.details().await?;
            let state =
                if details.may_run(config) { details.state() } else { ServeState::Outdated };
            return Ok((state, details));
        };
        // A head with no applications has restarted, so it gets the last accepted config.
        if let Some(fallback) = cluster.annotation(FALLBACK).filter(|_| details.is_empty()) {
            dashboard.deploy(&ServeConfig::new(fallback)).await?;
        }
        Ok((ServeState::Rejected(rejection), details))
    }

    /// Returns Ray's message if it rejects the config.
    async fn send(
        &mut self,
        dashboard: &DashboardClient<'_>,
        config: &ServeConfig<'_>,
    ) -> Result<Option<String>, HeadError> {
        let known = self.head_state.rejected.clone().filter(|it| it.config_id == config.id);
        if let Some(recent) = known.as_ref().filter(|it| it.time.elapsed() < RETRY_REJECTED) {
            return Ok(Some(recent.message.clone()));
        }
        let rejection = dashboard.deploy(config).await?;
        self.head_state.rejected = rejection.clone().map(|message| Rejection {
            config_id: config.id.clone(),
            message,
            time: Instant::now(),
        });
        let name = &self.view.object.key.name;
        let event = match &rejection {
            Some(_) if known.is_some() => return Ok(rejection),
            Some(why) => {
                let message = format!("Cluster {name}: {why}");
                KubeEvent::warning("FailedToUpdateServeApplications", message)
            }
            None => {
                self.annotate_accepted(&config.id).await;
                let message = format!("Sent the Serve config to {name}");
                KubeEvent::normal("UpdatedServeApplications", message)
            }
        };
        let owner = self.view.service.as_ref().and_then(|key| self.engine.services.get(key));
        owner.into_iter().for_each(|service| self.engine.record(&service.object, event.clone()));
        Ok(rejection)
    }

    /// If this patch fails, the config is sent again, which changes nothing in Ray.
    async fn annotate_accepted(&self, id: &str) {
        let clusters = &self.engine.clusters;
        let cluster = &self.view.object;
        let patch = json!({"metadata": {"annotations": {ACCEPTED: id}}});
        match clusters.api(&cluster.key).merge(&cluster.meta, patch).await {
            // The response may include another writer's change, for which the watch will send no
            // notification once the response is cached.
            Ok(new) => clusters.cache.insert(new).iter().for_each(|it| self.engine.on_cluster(it)),
            Err(error) => {
                tracing::warn!(cluster = %cluster.key, %error, "cannot note the config that was sent")
            }
        }
    }
}

/// The token in the Secret of that name, which is read only if it is not `cached`.
async fn read_token(
    engine: &Engine,
    namespace: &str,
    secret: Option<String>,
    cached: &mut Option<String>,
) -> Result<Option<String>, HeadError> {
    let Some(name) = secret else { return Ok(None) };
    if cached.is_none() {
        let failure = |why: &str| HeadError {
            message: format!("Cannot read {TOKEN_KEY} from the Secret {name}: {why}"),
            is_unreachable: false,
        };
        let resource = ApiResource::erase::<Secret>(&());
        let secrets = engine.kube.objects(&resource, namespace);
        let secret = secrets.get::<Secret>(&name).await.map_err(|it| failure(&it.to_string()))?;
        let token = secret.and_then(|it| it.data?.remove(TOKEN_KEY));
        let token = token.ok_or_else(|| failure("it is missing"))?;
        *cached = Some(String::from_utf8_lossy(&token.0).trim().to_owned());
    }
    Ok(cached.clone())
}
