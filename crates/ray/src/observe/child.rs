//! The objects that a service or a cluster owns, other than clusters, pods and the token's Secret.

use k8s_openapi::api::core::v1::{Service, ServiceAccount};
use k8s_openapi::api::networking::v1::Ingress;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::core::ApiResource;
use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_reconcile::{Key, Meta, RawObject, View};
use slipway_resources::ray::label;

use crate::spec_hash::digest;

/// The label that the watches select. No label of KubeRay's is on every child.
pub const CHILD_LABEL: &str = "slipway.dev/ray";
/// The hash of the child as it was last applied. A child with the desired hash needs no write.
pub const APPLIED_HASH: &str = "slipway.dev/applied-hash";
/// The whole child as it was last written. An Ingress has it in place of the hash, and so does any
/// child that an earlier release wrote.
pub const APPLIED: &str = "slipway.dev/applied";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChildKind {
    Service,
    ServiceAccount,
    Role,
    RoleBinding,
    Ingress,
}

/// The desired state of a child.
#[derive(Clone, Debug, PartialEq)]
pub struct Child {
    pub kind: ChildKind,
    pub object: Value,
}

#[derive(Clone, Debug)]
pub struct ChildView {
    pub meta: Meta,
    pub applied_hash: Option<String>,
    pub spec: Value,
    pub is_serve_service: bool,
}

impl ChildKind {
    pub const ALL: [Self; 5] =
        [Self::Service, Self::ServiceAccount, Self::Role, Self::RoleBinding, Self::Ingress];

    pub fn resource(self) -> ApiResource {
        match self {
            Self::Service => ApiResource::erase::<Service>(&()),
            Self::ServiceAccount => ApiResource::erase::<ServiceAccount>(&()),
            Self::Role => ApiResource::erase::<Role>(&()),
            Self::RoleBinding => ApiResource::erase::<RoleBinding>(&()),
            Self::Ingress => ApiResource::erase::<Ingress>(&()),
        }
    }

    pub fn with(self, mut object: Value) -> Child {
        let ApiResource { api_version, kind, .. } = self.resource();
        object["apiVersion"] = api_version.into();
        object["kind"] = kind.into();
        object["metadata"]["labels"][CHILD_LABEL] = "true".into();
        Child { kind: self, object: crate::json::without_nulls(object) }
    }
}

impl Child {
    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn hash(&self) -> String {
        digest(&self.object)
    }

    /// The object to write, with the annotation from which [`ChildView::applied_hash`] is read.
    pub fn annotated(&self) -> Value {
        let mut object = self.object.clone();
        let annotations = &mut object["metadata"]["annotations"];
        match self.kind {
            ChildKind::Ingress => annotations[APPLIED] = self.object.to_string().into(),
            _ => annotations[APPLIED_HASH] = self.hash().into(),
        }
        object
    }
}

impl ChildView {
    pub fn selected_cluster(&self) -> Option<&str> {
        self.spec["selector"][label::CLUSTER].as_str()
    }
}

impl View for ChildView {
    type Spec = Value;
    type Status = IgnoredAny;

    fn read(raw: RawObject<Value, IgnoredAny>) -> Option<(Key, Self)> {
        let (_, key) = super::owner_of(&raw)?;
        let mut meta = raw.meta();
        let applied_hash = match raw.annotation(APPLIED).map(serde_json::from_str) {
            None => raw.annotation(APPLIED_HASH).map(str::to_owned),
            Some(Ok(applied @ Value::Object(_))) => Some(digest(&applied)),
            Some(_) => {
                meta.unreadable.get_or_insert_with(|| super::own_annotation::unknown(APPLIED));
                None
            }
        };
        let is_serve_service = raw.label(label::SERVE).is_some();
        Some((key, Self { meta, applied_hash, is_serve_service, spec: raw.spec }))
    }

    slipway_reconcile::meta_field!();
}
