//! What is cached of claims, their templates and device classes, in any version of the API.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_resources::json::items;

use crate::{Key, Meta, RawObject, View};

/// The most devices that a claim can be allocated. ResourceQuota counts `All` as this many too.
const MAX_DEVICES: i64 = 32;

/// A ResourceClaim or a ResourceClaimTemplate. Cached under its namespace, with an empty name.
#[derive(Clone, Debug)]
pub(super) struct ClaimView {
    pub meta: Meta,
    /// Each request's alternatives, as a class and a count. Once the claim is allocated, only what
    /// it got.
    pub requests: Vec<Vec<(String, i64)>>,
    /// The UID of the first pod that it is reserved for.
    pub first_user: Option<String>,
    /// The version before this one was reserved first for another pod.
    pub has_changed_hands: bool,
}

impl View for ClaimView {
    type Spec = Value;
    type Status = Value;

    fn read(raw: RawObject<Value, Value>) -> Option<(Key, Self)> {
        let spec = raw.spec.get("spec").unwrap_or(&raw.spec);
        let allocated = raw.status.get("allocation").map(|allocation| {
            let mut counts = BTreeMap::<&str, i64>::new();
            for result in items(&allocation["devices"]["results"]) {
                *counts.entry(result["request"].as_str().unwrap_or_default()).or_default() += 1;
            }
            counts
        });
        let alternatives = |request| {
            let counted = alternatives(request).into_iter().filter_map(|(name, it)| {
                let count = match &allocated {
                    Some(counts) => *counts.get(&*name)?,
                    None if it["allocationMode"] == "All" => MAX_DEVICES,
                    None => it["count"].as_i64().unwrap_or(1).clamp(1, MAX_DEVICES),
                };
                // Access for monitoring takes the device from nobody, and only an administrator
                // can allow it.
                let class = it["deviceClassName"].as_str().filter(|_| it["adminAccess"] != true)?;
                Some((class.to_owned(), count))
            });
            counted.collect()
        };
        let view = Self {
            meta: raw.meta(),
            requests: items(&spec["devices"]["requests"]).iter().map(alternatives).collect(),
            first_user: raw.status["reservedFor"][0]["uid"].as_str().map(str::to_owned),
            has_changed_hands: false,
        };
        Some((raw.key(""), view))
    }

    fn inherit(&mut self, previous: &Self) {
        let users = self.first_user.as_ref().zip(previous.first_user.as_ref());
        self.has_changed_hands = users.is_some_and(|(now, before)| now != before);
    }

    crate::meta_field!();
}

/// The ways to meet a request, each with its name in an allocation.
fn alternatives(request: &Value) -> Vec<(String, &Value)> {
    let name_of = |it: &Value| it["name"].as_str().unwrap_or_default().to_owned();
    let name = name_of(request);
    match items(&request["firstAvailable"]) {
        // Before v1beta2, the fields of `exactly` are the request's own.
        [] => vec![(name, request.get("exactly").unwrap_or(request))],
        all => all.iter().map(|it| (format!("{name}/{}", name_of(it)), it)).collect(),
    }
}

/// All are cached under the default key.
#[derive(Clone, Debug)]
pub(super) struct DeviceClassView {
    pub meta: Meta,
    pub extended_resource: Option<String>,
}

impl View for DeviceClassView {
    type Spec = Value;
    type Status = IgnoredAny;
    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<Value, IgnoredAny>) -> Option<(Key, Self)> {
        let extended_resource = raw.spec["extendedResourceName"].as_str().map(str::to_owned);
        Some((Key::default(), Self { meta: raw.meta(), extended_resource }))
    }

    crate::meta_field!();
}
