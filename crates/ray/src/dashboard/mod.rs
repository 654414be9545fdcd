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

pub use self::transport::Transport;

use self::serve::{DashboardClient, ServeConfig, ServeDetails};
use self::transport::{HeadClient, HeadError, LargeResponseLock};
use crate::auth::TOKEN_KEY;
use crate::engine::Engine;
use crate::observe::{ClusterView, ServeObservation, ServeState, current_head, own_annotation};
use crate::render::ParsedCluster;

const WHILE_CHANGING: Duration = Duration::from_secs(1);
const WHILE_STEADY: Duration = Duration::from_secs(5);
/// Ray also answers 400 when its controller is in trouble, so a rejection is not final.
const RETRY_REJECTED: Duration = Duration::from_secs(60);

pub struct Dashboards {
    transport: Transport,
    heads: Mutex<HashMap<Key, HeadState>>,
    /// By namespace, while one of its heads is being visited.
    large_response_locks: Mutex<HashMap<String, Weak<LargeResponseLock>>>,
}

/// Nothing here is needed after a restart.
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
        let mut large_response_locks = self.large_response_locks.lock();
        large_response_locks
            .retain(|_, large_response_lock| large_response_lock.strong_count() > 0);
        let large_response_lock =
            large_response_locks.get(namespace).and_then(Weak::upgrade).unwrap_or_default();
        large_response_locks.insert(namespace.to_owned(), Arc::downgrade(&large_response_lock));
        large_response_lock
    }

    pub fn observation(&self, cluster: &Key) -> Option<Arc<ServeObservation>> {
        self.heads.lock().get(cluster)?.observation.clone()
    }

    /// Another leader may have changed anything meanwhile.
    pub fn forget_all(&self) {
        self.heads.lock().clear();
    }

    /// Returns when to visit again.
    pub async fn poll(&self, engine: &Engine, key: &Key) -> Option<Duration> {
        let view = engine
            .clusters
            .get(key)
            .filter(|view| is_polled(view) && engine.clusters.observe_only().is_none());
        let pods = view.as_ref().map(|view| engine.pods_of(&view.object)).unwrap_or_default();
        let head = current_head(&pods).filter(|head| head.is_ready());
        let cluster = view.as_ref().and_then(|view| ParsedCluster::read(&view.object));
        let (Some(view), Some(pod), Some(cluster)) = (&view, head, cluster) else {
            self.heads.lock().remove(key);
            return None;
        };
        let mut head_state = self.heads.lock().get(key).cloned().unwrap_or_default();
        let large_response_lock = &*self.large_response_lock(&key.namespace);
        let head = HeadClient {
            transport: &self.transport,
            namespace: &key.namespace,
            pod,
            large_response_lock,
        };
        let observation =
            Poll { engine, view, head_state: &mut head_state }.run(head, &cluster).await;
        let is_steady = observation.state != ServeState::Outdated
            && !matches!(observation.state, ServeState::Unreachable(_) | ServeState::NoReplicas(_))
            && observation.head_serves == Some(true)
            && observation.applications.values().all(|it| it.status == "RUNNING");
        let has_changed = head_state.observation.as_deref() != Some(&observation);
        head_state.observation = Some(Arc::new(observation));
        self.heads.lock().insert(key.clone(), head_state);
        if has_changed {
            engine.enqueue_service_of(view);
        }
        Some(if is_steady { WHILE_STEADY } else { WHILE_CHANGING })
    }
}

/// A cluster that is not yet adopted may be KubeRay's to run.
fn is_polled(view: &ClusterView) -> bool {
    let has = |key| view.object.annotation(key).is_some();
    let is_present = !view.object.meta.deleting && view.object.meta.unreadable.is_none();
    view.service.is_some()
        && has(own_annotation::SPEC_HASH)
        && !has(own_annotation::RETIRED)
        && is_present
}

impl Poll<'_> {
    async fn run(mut self, head: HeadClient<'_>, cluster: &ParsedCluster<'_>) -> ServeObservation {
        let config = self.view.object.annotation(own_annotation::CONFIG).map(ServeConfig::new);
        let sync_config = async {
            let token = self.token(cluster.dashboard_secret(head.pod)).await?;
            let dashboard = DashboardClient { head, port: cluster.dashboard_port(), token };
            self.sync_config(&dashboard, config.as_ref()).await
        };
        let (answer, proxy) =
            tokio::join!(sync_config, serve::check_proxy(head, cluster.head_serve_port()));
        // A network policy that shuts us out need not shut out the service's callers.
        let is_unreachable =
            matches!((&answer, &proxy), (Err(a), Err(b)) if a.is_unreachable && b.is_unreachable);
        let (state, applications) = answer.unwrap_or_else(|failure| {
            self.head_state.token.take_if(|_| !failure.is_unreachable);
            (ServeState::Unreachable(failure.message), BTreeMap::new())
        });
        ServeObservation {
            head_uid: head.pod.meta.uid.clone(),
            config_id: config.map(|config| config.id).unwrap_or_default(),
            state,
            applications,
            head_serves: (!is_unreachable).then_some(proxy.is_ok()),
        }
    }

    async fn sync_config(
        &mut self,
        dashboard: &DashboardClient<'_>,
        config: Option<&ServeConfig<'_>>,
    ) -> Result<(ServeState, BTreeMap<String, ApplicationStatus>), HeadError> {
        let details = dashboard.details().await?;
        let Some(config) = config else { return Ok(classify(details, true)) };
        let cluster = &self.view.object;
        if cluster.annotation(own_annotation::ACCEPTED) == Some(&config.id)
            && details.may_run(config)
        {
            return Ok(classify(details, true));
        }
        let Some(rejection) = self.send(dashboard, config).await? else {
            let details = dashboard.details().await?;
            let is_current = details.may_run(config);
            return Ok(classify(details, is_current));
        };
        // The head has restarted, and the old applications must come back.
        if let Some(fallback) =
            cluster.annotation(own_annotation::FALLBACK).filter(|_| details.is_empty())
        {
            dashboard.deploy(&ServeConfig::new(fallback)).await?;
        }
        Ok((ServeState::Rejected(rejection), details.into_statuses()))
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
            Some(why) => KubeEvent::warning(
                "FailedToUpdateServeApplications",
                format!("Cluster {name}: {why}"),
            ),
            None => {
                self.annotate_accepted(&config.id).await;
                KubeEvent::normal(
                    "UpdatedServeApplications",
                    format!("Sent the Serve config to {name}"),
                )
            }
        };
        let owner = self.view.service.as_ref().and_then(|key| self.engine.services.get(key));
        owner.into_iter().for_each(|service| self.engine.record(&service.object, event.clone()));
        Ok(rejection)
    }

    /// If this fails the config is sent again, which Ray takes as no change.
    async fn annotate_accepted(&self, id: &str) {
        let (clusters, cluster) = (&self.engine.clusters.cache, &self.view.object);
        let patch = json!({"metadata": {"annotations": {own_annotation::ACCEPTED: id}}});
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

    async fn token(&mut self, secret: Option<String>) -> Result<Option<String>, HeadError> {
        let Some(name) = secret else { return Ok(None) };
        if self.head_state.token.is_none() {
            let failure = |why: &str| HeadError {
                message: format!("Cannot read {TOKEN_KEY} from the Secret {name}: {why}"),
                is_unreachable: false,
            };
            let resource = ApiResource::erase::<Secret>(&());
            let secrets = self.engine.kube.objects(&resource, &self.view.object.key.namespace);
            let secret =
                secrets.get::<Secret>(&name).await.map_err(|error| failure(&error.to_string()))?;
            let token = secret
                .and_then(|it| it.data?.remove(TOKEN_KEY))
                .ok_or_else(|| failure("it is missing"))?;
            self.head_state.token = Some(String::from_utf8_lossy(&token.0).trim().to_owned());
        }
        Ok(self.head_state.token.clone())
    }
}

fn classify(
    details: ServeDetails,
    is_current: bool,
) -> (ServeState, BTreeMap<String, ApplicationStatus>) {
    let state = if is_current && !details.is_empty() {
        details.deployment_without_replicas().map_or(ServeState::Current, ServeState::NoReplicas)
    } else {
        ServeState::Outdated
    };
    (state, details.into_statuses())
}
