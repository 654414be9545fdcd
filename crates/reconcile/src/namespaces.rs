//! Namespaces' UIDs, to which history belongs, and their labels.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::{ApiResource, ObjectMeta};
use serde::de::IgnoredAny;

use crate::api::{ApiError, Kube};
use crate::cache::Cache;
use crate::coverage::Labels;
use crate::object::{Key, Meta, RawObject, View};

pub struct Namespaces(Cache<NamespaceView>);

#[derive(Clone)]
struct NamespaceView {
    meta: Meta,
    labels: Labels,
}

impl View for NamespaceView {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;
    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let view = Self { meta: raw.meta(), labels: raw.metadata.labels.unwrap_or_default() };
        Some((Key::new("", &view.meta.name), view))
    }

    crate::meta_field!();
}

impl Default for Namespaces {
    fn default() -> Self {
        Self(Cache::new(ApiResource::erase::<Namespace>(&())))
    }
}

impl Namespaces {
    /// Calls `notify` with the name of each namespace that changes.
    pub async fn watch(&self, kube: &Kube, notify: impl Fn(&str)) {
        self.0.watch(kube, "", |change| notify(&change.key.name)).await;
    }

    pub(crate) fn cache(&self) -> &Cache<impl View> {
        &self.0
    }

    pub async fn synced(&self) {
        self.0.synced().await;
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.0.readiness()
    }

    pub fn names(&self) -> Vec<String> {
        self.0.keys().into_iter().map(|key| key.name).collect()
    }

    /// `None` if the cache lacks the namespace.
    pub fn cached_labels(&self, name: &str) -> Option<Labels> {
        self.cached(name).map(|view| view.labels.clone())
    }

    /// Empty if the namespace is gone.
    pub async fn labels(&self, kube: &Kube, name: &str) -> Result<Labels, ApiError> {
        match self.cached_labels(name) {
            Some(labels) => Ok(labels),
            None => Ok(latest(kube, name).await?.labels.unwrap_or_default()),
        }
    }

    /// Empty if the namespace is gone.
    pub async fn uid(&self, kube: &Kube, name: &str) -> Result<String, ApiError> {
        // One that is being deleted may already have a successor that the cache has not seen.
        match self.cached(name).filter(|view| !view.meta.deleting) {
            Some(view) => Ok(view.meta.uid.clone()),
            None => Ok(latest(kube, name).await?.uid.unwrap_or_default()),
        }
    }

    /// The UID of the namespace that had this name at `time`, or an empty one if that has gone.
    pub async fn uid_at(kube: &Kube, name: &str, time: Timestamp) -> Result<String, ApiError> {
        let found = latest(kube, name).await?;
        let existed = found.creation_timestamp.is_some_and(|created| created.0 <= time);
        Ok(found.uid.filter(|_| existed).unwrap_or_default())
    }

    /// Empty if the cache lacks the namespace.
    pub fn cached_uid(&self, name: &str) -> String {
        self.cached(name).map(|view| view.meta.uid.clone()).unwrap_or_default()
    }

    pub fn is_deleting(&self, name: &str) -> bool {
        self.cached(name).is_some_and(|view| view.meta.deleting)
    }

    fn cached(&self, name: &str) -> Option<Arc<NamespaceView>> {
        self.0.get(&Key::new("", name)).pop()
    }
}

/// An uncached read. The result is empty if the namespace is gone.
pub(crate) async fn latest(kube: &Kube, name: &str) -> Result<ObjectMeta, ApiError> {
    let resource = ApiResource::erase::<Namespace>(&());
    let found = kube.objects(&resource, "").get::<RawObject<IgnoredAny, IgnoredAny>>(name).await?;
    Ok(found.unwrap_or_default().metadata)
}
