//! A view of the webhook's configuration, whose `caBundle` is the one public copy of its CAs.

use std::sync::Arc;

use k8s_openapi::ByteString;
use serde::Deserialize;
use serde::de::IgnoredAny;
use slipway_reconcile::{Key, Meta, RawObject, View};

/// Cached under the empty key, since only one is watched.
#[derive(Clone, Debug, Default)]
pub struct WebhookView {
    pub meta: Meta,
    /// In PEM. `None` until the first certificate has been issued.
    pub ca_bundle: Option<Arc<str>>,
}

impl View for WebhookView {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let encoded = raw.rest.get("webhooks").map(|all| &all[0]["clientConfig"]["caBundle"]);
        let pem =
            encoded.and_then(|it| String::from_utf8(ByteString::deserialize(it).ok()?.0).ok());
        Some((Key::default(), Self { meta: raw.meta(), ca_bundle: pem.map(Arc::from) }))
    }

    slipway_reconcile::meta_field!();
}
