//! Nodes' labels, which say to what flavor a pod is charged.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::core::ApiResource;
use serde::de::IgnoredAny;
use slipway_reconcile::{Cache, Key, Kube, Meta, RawObject, View};

pub struct Nodes(Cache<NodeView>);

#[derive(Clone)]
struct NodeView {
    meta: Meta,
    labels: Arc<BTreeMap<String, String>>,
}

impl View for NodeView {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;
    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let view =
            Self { meta: raw.meta(), labels: raw.metadata.labels.unwrap_or_default().into() };
        Some((Key::new("", &view.meta.name), view))
    }

    slipway_reconcile::meta_field!();
}

impl Default for Nodes {
    fn default() -> Self {
        Self(Cache::new(ApiResource::erase::<Node>(&())))
    }
}

impl Nodes {
    pub async fn watch(&self, kube: &Kube) {
        self.0.watch(kube, "", |_| ()).await;
    }

    /// Waits for the first list to succeed or fail.
    pub async fn first_attempt(&self) {
        self.0.first_attempt().await;
    }

    pub fn labels(&self, node: &str) -> Option<Arc<BTreeMap<String, String>>> {
        Some(self.0.get(&Key::new("", node)).pop()?.labels.clone())
    }
}
