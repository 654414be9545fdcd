//! The watch caches that answer reads.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Event};
use kube::core::ApiResource;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_reconcile::{Cache, Key, Kube, Meta, RawObject, View, WatchState};
use slipway_resources::ray;
use tonic::Status;

use crate::convert::{self, MANAGED_BY, TEMPLATE_LABEL};
use crate::{Result, check_name, invalid, json, proto};

/// The limit applies to the service and to its cluster separately.
const MAX_EVENTS: usize = 100;
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Store {
    kube: Kube,
    pub services: Cache<ServiceView>,
    pub templates: Cache<TemplateView>,
    events: Cache<EventView>,
}

#[derive(Clone)]
pub struct ServiceView {
    pub key: Key,
    pub meta: Meta,
    without_events: Arc<proto::RayService>,
    /// The last response, which is reused until the service or its Events change.
    last_response: Arc<Mutex<Option<Arc<ServiceResponse>>>>,
}

/// A service with its Events, as the API returns it.
pub struct ServiceResponse {
    pub message: proto::RayService,
    event_versions: Vec<u64>,
    json: OnceLock<String>,
}

#[derive(Clone)]
pub struct TemplateView {
    pub meta: Meta,
    pub template: proto::ComputeTemplate,
}

#[derive(Clone)]
struct EventView {
    meta: Meta,
    /// The UID of the service that the Event is about. `None` if it is about a cluster.
    service: Option<String>,
    event: proto::RayServiceEvent,
}

impl Store {
    pub fn new(kube: Kube) -> Self {
        Self {
            kube,
            services: Cache::new(ray::service_resource()),
            templates: Cache::new(ApiResource::erase::<ConfigMap>(&())),
            events: Cache::new(ApiResource::erase::<Event>(&())),
        }
    }

    /// The caches cover only the namespaces that the server is confined to.
    pub fn check_namespace(&self, namespace: &str) -> Result<()> {
        check_name("namespace", namespace)?;
        if self.kube.scopes().iter().any(|scope| scope.is_empty() || scope == namespace) {
            return Ok(());
        }
        Err(invalid(format!("this server does not serve the namespace {namespace}")))
    }

    pub fn check_key(&self, key: &Key) -> Result<()> {
        check_name("name", &key.name).and(self.check_namespace(&key.namespace))
    }

    pub async fn watch(&self) {
        let [services, templates] =
            [MANAGED_BY, TEMPLATE_LABEL].map(|(key, value)| format!("{key}={value}"));
        let about_ray = format!("involvedObject.apiVersion={}", ray::API_VERSION);
        tokio::join!(
            self.services.watch(&self.kube, &services, drop),
            self.templates.watch(&self.kube, &templates, drop),
            self.events.watch_selected(&self.kube, "", &about_ray, drop),
        );
    }

    pub fn response(&self, view: &ServiceView) -> Arc<ServiceResponse> {
        let service = &view.without_events;
        let cluster = service.ray_service_status.as_ref().map_or("", |it| &it.ray_cluster_name);
        let mut events = self.events_of(&service.namespace, &service.name, Some(&view.meta.uid));
        events.extend(self.events_of(&service.namespace, cluster, None));
        let versions = Vec::from_iter(events.iter().map(|event| event.meta.version));
        let mut last_response = view.last_response.lock();
        last_response.take_if(|last_response| last_response.event_versions != versions);
        let fresh = || {
            let mut message = proto::RayService::clone(service);
            let named = |it: &Arc<EventView>| proto::RayServiceEvent {
                name: format!("{}-{}", service.name, it.event.id),
                ..it.event.clone()
            };
            message.ray_service_status.get_or_insert_default().ray_service_events =
                events.iter().map(named).collect();
            Arc::new(ServiceResponse { message, event_versions: versions, json: OnceLock::new() })
        };
        last_response.get_or_insert_with(fresh).clone()
    }

    /// The latest Events about an object, oldest first.
    fn events_of(&self, namespace: &str, name: &str, service: Option<&str>) -> Vec<Arc<EventView>> {
        let mut events = self.events.get(&Key::new(namespace, name));
        events.retain(|event| event.service.as_deref() == service);
        events.sort_by_key(|event| event.meta.version);
        events.split_off(events.len().saturating_sub(MAX_EVENTS))
    }
}

impl ServiceResponse {
    pub fn json(&self) -> &str {
        self.json.get_or_init(|| json::write("RayService", &self.message))
    }
}

pub fn get<T: View>(cache: &Cache<T>, key: &Key) -> Option<Arc<T>> {
    cache.get(key).pop().filter(|view| !view.meta().deleting)
}

/// Sorted by namespace and name.
pub async fn list<T: View>(cache: &Cache<T>, namespace: Option<&str>) -> Result<Vec<Arc<T>>> {
    let state = tokio::time::timeout(FIRST_LIST_TIMEOUT, cache.first_attempt()).await;
    if state == Ok(WatchState::NotInstalled) {
        let advice = "the cluster lacks Ray's CRDs; apply `slipway crds`";
        return Err(Status::failed_precondition(advice));
    }
    cache.readiness().map_err(Status::unavailable)?;
    let mut all = match namespace {
        Some(namespace) => cache.starting_with(&Key::new(namespace, "")),
        None => cache.keys().iter().flat_map(|key| cache.get(key)).collect(),
    };
    all.retain(|view| !view.meta().deleting);
    Ok(all)
}

/// Adds a response from Kubernetes to the cache, in place of any earlier object of its name.
/// `None` if the object is not one of this API's.
pub fn insert<T: View>(cache: &Cache<T>, object: &Value) -> Option<Arc<T>> {
    let raw: RawObject<T::Spec, T::Status> = serde::Deserialize::deserialize(object).ok()?;
    let meta = raw.meta();
    let key = raw.key(&meta.name);
    let is_earlier = |it: &Arc<T>| it.meta().uid != meta.uid && it.meta().version < meta.version;
    if let Some(earlier) = cache.get(&key).pop().filter(is_earlier) {
        cache.forget(&key, earlier.meta());
    }
    cache.insert(raw)
}

/// In these caches, `deleting` is set only once a delete of ours has removed the object, and hides
/// it until the watch catches up. An object that finalizers keep is still shown.
fn undeleted(meta: Meta) -> Meta {
    Meta { deleting: false, ..meta }
}

macro_rules! has_meta {
    () => {
        slipway_reconcile::meta_field!();

        fn inherit(&mut self, previous: &Self) {
            self.meta.deleting = previous.meta.deleting;
        }
    };
}

impl View for ServiceView {
    type Spec = Value;
    type Status = Value;

    fn read(raw: RawObject<Value, Value>) -> Option<(Key, Self)> {
        raw.label(MANAGED_BY.0).filter(|value| *value == MANAGED_BY.1)?;
        let meta = undeleted(raw.meta());
        let without_events = Arc::new(convert::read_service(&raw));
        let key = raw.key(&meta.name);
        Some((key.clone(), Self { key, meta, without_events, last_response: Arc::default() }))
    }

    has_meta!();
}

impl View for TemplateView {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        raw.label(TEMPLATE_LABEL.0).filter(|value| *value == TEMPLATE_LABEL.1)?;
        let meta = undeleted(raw.meta());
        let key = raw.key(&meta.name);
        let template = convert::read_template(&key, raw.rest.get("data").unwrap_or(&Value::Null));
        Some((key, Self { meta, template }))
    }

    has_meta!();
}

impl View for EventView {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn read(mut raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let fields = Value::from(std::mem::take(&mut raw.rest));
        let about = &fields["involvedObject"];
        let service = match about["kind"].as_str()? {
            "RayService" => Some(about["uid"].as_str()?.to_owned()),
            "RayCluster" => None,
            _ => return None,
        };
        let event = convert::read_event(&raw.metadata, &fields);
        Some((raw.key(about["name"].as_str()?), Self { meta: raw.meta(), service, event }))
    }

    has_meta!();
}
