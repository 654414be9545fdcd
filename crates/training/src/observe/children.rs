//! Views of Services, extra objects and ResourceQuotas.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ResourceQuotaSpec;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_frameworks::label;
use slipway_reconcile::{Key, Meta, RawObject, View};
use slipway_resources::quantity::Quantity;

#[derive(Clone, Debug, Default)]
pub struct ServiceView {
    pub meta: Meta,
    /// The role in lower case.
    pub role: String,
    pub target_port: Option<u16>,
}

impl ServiceView {
    pub fn is_for_replicas(&self) -> bool {
        self.role != super::TENSORBOARD_ROLE
    }
}

impl View for ServiceView {
    type Spec = Value;
    type Status = IgnoredAny;

    fn read(raw: RawObject<Value, IgnoredAny>) -> Option<(Key, Self)> {
        let keys = super::label_keys(&raw);
        let view = Self {
            meta: raw.meta(),
            role: raw.label(keys.replica_type).unwrap_or_default().to_owned(),
            target_port: u16::deserialize(&raw.spec["ports"][0]["targetPort"]).ok(),
        };
        Some((raw.key(raw.label(keys.job_name)?), view))
    }

    slipway_reconcile::meta_field!();
}

#[derive(Clone, Debug, Default)]
pub struct ExtraView {
    pub meta: Meta,
    pub created: Timestamp,
    pub digest: Option<String>,
    pub phase: Option<String>,
}

impl View for ExtraView {
    type Spec = IgnoredAny;
    type Status = Value;

    fn read(raw: RawObject<IgnoredAny, Value>) -> Option<(Key, Self)> {
        let view = Self {
            meta: raw.meta(),
            created: raw.created(),
            digest: raw.annotation(label::DIGEST).map(str::to_owned),
            phase: raw.status["phase"].as_str().map(str::to_owned),
        };
        Some((raw.key(raw.label(label::JOB)?), view))
    }

    slipway_reconcile::meta_field!();
}

/// Cached under its namespace, with an empty name.
#[derive(Clone, Debug, Default)]
pub struct QuotaView {
    pub meta: Meta,
    /// It covers only some pods.
    pub scoped: bool,
    pub hard: BTreeMap<String, Quantity>,
    pub used: BTreeMap<String, Quantity>,
}

impl View for QuotaView {
    type Spec = ResourceQuotaSpec;
    type Status = Value;

    fn read(raw: RawObject<ResourceQuotaSpec, Value>) -> Option<(Key, Self)> {
        let amounts = |field: &str| {
            let amounts = raw.status[field].as_object().into_iter().flatten();
            amounts.filter_map(|(k, v)| Some((k.clone(), Quantity::from_json(v).ok()?))).collect()
        };
        let view = Self {
            meta: raw.meta(),
            scoped: raw.spec.scopes.is_some() || raw.spec.scope_selector.is_some(),
            hard: amounts("hard"),
            used: amounts("used"),
        };
        Some((raw.key(""), view))
    }

    slipway_reconcile::meta_field!();
}
