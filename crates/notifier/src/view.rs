//! A Notification, as the cache keeps it.

use jiff::Timestamp;
use serde_json::Value;
use slipway_reconcile::{Key, Meta, RawObject, View};

#[derive(Clone)]
pub struct NotificationView {
    pub key: Key,
    pub meta: Meta,
    pub generation: i64,
    pub created: Timestamp,
    pub spec: Value,
    pub status: Value,
}

impl View for NotificationView {
    type Spec = Value;
    type Status = Value;

    fn read(raw: RawObject<Value, Value>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        let created = raw.created();
        let key = raw.key(&meta.name);
        let generation = raw.metadata.generation.unwrap_or_default();
        let RawObject { spec, status, .. } = raw;
        Some((key.clone(), Self { key, meta, generation, created, spec, status }))
    }

    slipway_reconcile::meta_field!();
}
