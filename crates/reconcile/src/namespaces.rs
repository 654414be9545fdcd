//! Namespaces' UIDs, to which history belongs, and their labels.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Namespace;
use kube::core::ApiResource;
use serde::de::IgnoredAny;

use crate::api::{ApiError, Kube};
use crate::cache::Cache;
use crate::object::{Key, Meta, RawObject, View};

pub struct Namespaces(Cache<NamespaceView>);

#[derive(Clone)]
struct NamespaceView {
    meta: Meta,
    labels: BTreeMap<String, String>,
}

impl View for NamespaceView {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;
    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        Some((
            Key::new("", &meta.name),
            Self { meta, labels: raw.metadata.labels.unwrap_or_default() },
        ))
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
    pub fn cached_labels(&self, name: &str) -> Option<BTreeMap<String, String>> {
        self.0.get(&Key::new("", name)).pop().map(|view| view.labels.clone())
    }

    /// Empty if the namespace is gone.
    pub async fn labels(
        &self,
        kube: &Kube,
        name: &str,
    ) -> Result<BTreeMap<String, String>, ApiError> {
        if let Some(labels) = self.cached_labels(name) {
            return Ok(labels);
        }
        let found = kube
            .objects(self.0.resource(), "")
            .get::<RawObject<IgnoredAny, IgnoredAny>>(name)
            .await?;
        Ok(found.and_then(|raw| raw.metadata.labels).unwrap_or_default())
    }

    /// Empty if the namespace is gone.
    pub async fn uid(&self, kube: &Kube, name: &str) -> Result<String, ApiError> {
        // One that is being deleted may already have a successor that the cache has not seen.
        if let Some(cached) = self.cached(name).filter(|meta| !meta.deleting) {
            return Ok(cached.uid);
        }
        let found = kube
            .objects(self.0.resource(), "")
            .get::<RawObject<IgnoredAny, IgnoredAny>>(name)
            .await?;
        Ok(found.map(|raw| raw.meta().uid).unwrap_or_default())
    }

    /// Empty if the cache lacks the namespace.
    pub fn cached_uid(&self, name: &str) -> String {
        self.cached(name).map(|meta| meta.uid).unwrap_or_default()
    }

    pub fn is_deleting(&self, name: &str) -> bool {
        self.cached(name).is_some_and(|meta| meta.deleting)
    }

    fn cached(&self, name: &str) -> Option<Meta> {
        self.0.get(&Key::new("", name)).pop().map(|view| view.meta.clone())
    }
}
