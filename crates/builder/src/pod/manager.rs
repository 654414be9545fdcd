//! The state that all build pods share: their watch cache, their number and where they run.

use std::collections::VecDeque;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use parking_lot::Mutex;
use slipway_reconcile::{ApiError, Cache, Key, Kube, Meta, Objects, View};
use slipway_resources::bento::{self, label};
use tokio::sync::watch;

use super::view::PodView;
use crate::semaphore::FairSemaphore;
use crate::settings::Settings;

const MAX_UNSUPPORTED_NODES: usize = 32;

/// Methods take the key of the BentoRequest that a pod builds for.
pub struct PodManager {
    pub(super) kube: Kube,
    build_namespace: Option<String>,
    pub cache: Cache<PodView>,
    /// Notified whenever a cached pod changes.
    pub(super) changes: watch::Sender<()>,
    /// Enforces `--max-build-pods`.
    pub semaphore: Arc<FairSemaphore>,
    /// The latest nodes on which buildah could not run.
    unsupported_nodes: Mutex<VecDeque<String>>,
}

impl PodManager {
    pub fn new(settings: &Settings, kube: Kube) -> Self {
        let max_pods = usize::from(settings.max_build_pods);
        Self {
            kube,
            build_namespace: settings.build_namespace.clone(),
            cache: Cache::new(ApiResource::erase::<Pod>(&())),
            changes: watch::Sender::new(()),
            semaphore: FairSemaphore::new(max_pods, max_pods),
            unsupported_nodes: Mutex::default(),
        }
    }

    /// Keeps the cache current, and enqueues the request of each pod that changes.
    pub async fn watch(&self, enqueue: impl Fn(Key) + Send + Sync) {
        let kube = self.kube.clone().confined_to(self.build_namespace.as_slice());
        let on_change = |change: slipway_reconcile::Change<PodView>| {
            self.changes.send_replace(());
            enqueue(request_key(change.key));
        };
        self.cache.watch(&kube, label::IS_BUILDER, on_change).await;
    }

    /// The requests that have pods.
    pub fn request_keys(&self) -> Vec<Key> {
        self.cache.keys().into_iter().map(request_key).collect()
    }

    /// Includes the pods of earlier requests of the same name.
    pub fn of_request(&self, request: &Key) -> Vec<Arc<PodView>> {
        self.cache.get(&self.cache_key(request))
    }

    /// The namespace in which the request's pods run.
    pub fn namespace<'a>(&'a self, request: &'a Key) -> &'a str {
        self.build_namespace.as_deref().unwrap_or(&request.namespace)
    }

    pub(super) fn api<'a>(&'a self, request: &'a Key) -> Objects<'a> {
        self.kube.objects(self.cache.resource(), self.namespace(request))
    }

    /// How many of the request's pods have not ended, by an uncached list.
    pub async fn count_unfinished(&self, request: &Key, uid: &str) -> Result<usize, ApiError> {
        let name = bento::label_value(&request.name);
        let selector = format!("{},{}={name}", label::IS_BUILDER, label::REQUEST);
        let listed: ObjectList<_> =
            self.api(request).list(&ListParams::default().labels(&selector)).await?;
        let pods = listed.into_iter().filter_map(PodView::read);
        Ok(pods.filter(|(_, pod)| pod.meta.is_owned_by(uid) && !pod.has_ended()).count())
    }

    pub async fn delete(&self, request: &Key, pod: &Meta) -> Result<(), ApiError> {
        self.api(request).delete(pod, None).await?;
        self.cache.mark_deleting(&self.cache_key(request), &pod.name, &pod.uid);
        Ok(())
    }

    pub(super) fn unsupported_nodes(&self) -> Vec<String> {
        self.unsupported_nodes.lock().iter().cloned().collect()
    }

    pub(super) fn add_unsupported_node(&self, node: &str) {
        let mut nodes = self.unsupported_nodes.lock();
        nodes.retain(|known| known != node);
        nodes.push_front(node.to_owned());
        nodes.truncate(MAX_UNSUPPORTED_NODES);
    }

    /// The key includes the pods' own namespace, so that a pod in another namespace cannot be
    /// mistaken for one of the request's.
    fn cache_key(&self, request: &Key) -> Key {
        match &self.build_namespace {
            Some(namespace) => Key::new(namespace, &request.to_string()),
            None => request.clone(),
        }
    }
}

/// The inverse of [`PodManager::cache_key`].
fn request_key(cache_key: Key) -> Key {
    let parts = cache_key.name.split_once('/').map(|(namespace, name)| Key::new(namespace, name));
    parts.unwrap_or(cache_key)
}
