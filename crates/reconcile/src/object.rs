//! Objects as they come off the wire, and the trimmed views of them that caches keep.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::{self, Debug};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use kube::core::{ApiResource, DynamicResourceScope, Resource};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// The name of an object that a reconciler serves. Its children are filed under the same key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// What a cache knows of every object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    pub name: String,
    pub uid: String,
    pub version: u64,
    /// The controlling owner.
    pub owner: Option<Owner>,
    /// It has a deletion timestamp, or we have asked for one.
    pub deleting: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub uid: String,
}

impl Meta {
    pub fn is_owned_by(&self, uid: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.uid == uid)
    }
}

/// The part of an object that a reconciler reads.
pub trait View: Clone + Send + Sync + 'static {
    /// Both must accept whatever the API server may hold: one failure would fail a whole list.
    type Spec: DeserializeOwned + Default + Clone + Debug + Send + 'static;
    type Status: DeserializeOwned + Default + Clone + Debug + Send + 'static;

    /// Watched in the whole cluster even under `--namespaces`, as a kind with no namespace must be.
    const CLUSTER_WIDE: bool = false;

    /// The view and the key to file it under, or `None` for an object that is not ours.
    fn read(wire: Wire<Self::Spec, Self::Status>) -> Option<(Key, Self)>;

    fn meta(&self) -> &Meta;

    fn meta_mut(&mut self) -> &mut Meta;

    /// Keeps what the previous version of the same object knew and this one lacks.
    fn inherit(&mut self, _previous: &Self) {}
}

/// An object of any kind, of which only the fields in `Spec` and `Status` are parsed.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Wire<Spec, Status> {
    #[serde(default, deserialize_with = "without_managed_fields")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
    /// The other top-level fields, where kinds such as ConfigMap and Event keep their content.
    #[serde(flatten)]
    pub rest: serde_json::Map<String, serde_json::Value>,
}

impl<Spec, Status> Wire<Spec, Status> {
    pub fn meta(&self) -> Meta {
        let metadata = &self.metadata;
        let mut owners = metadata.owner_references.iter().flatten();
        Meta {
            name: metadata.name.clone().unwrap_or_default(),
            uid: metadata.uid.clone().unwrap_or_default(),
            version: metadata.resource_version.as_ref().and_then(|v| v.parse().ok()).unwrap_or(0),
            owner: owners.find(|owner| owner.controller == Some(true)).map(|owner| Owner {
                api_version: owner.api_version.clone(),
                kind: owner.kind.clone(),
                uid: owner.uid.clone(),
            }),
            deleting: metadata.deletion_timestamp.is_some(),
        }
    }

    /// The key of the object of that name in this one's namespace.
    pub fn key(&self, name: &str) -> Key {
        Key::new(self.metadata.namespace.as_deref().unwrap_or_default(), name)
    }

    pub fn created(&self) -> Timestamp {
        self.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

impl<Spec, Status> Resource for Wire<Spec, Status> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.kind)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.group)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.version)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// `managedFields` is often half of an object, so it is skipped and never built.
fn without_managed_fields<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Trimmed {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        finalizers: Option<Vec<String>>,
        owner_references: Option<Vec<OwnerReference>>,
    }
    let kept = Trimmed::deserialize(from)?;
    Ok(ObjectMeta {
        name: kept.name,
        namespace: kept.namespace,
        uid: kept.uid,
        resource_version: kept.resource_version,
        generation: kept.generation,
        creation_timestamp: kept.creation_timestamp,
        deletion_timestamp: kept.deletion_timestamp,
        deletion_grace_period_seconds: kept.deletion_grace_period_seconds,
        labels: kept.labels,
        annotations: kept.annotations,
        finalizers: kept.finalizers,
        owner_references: kept.owner_references,
        ..ObjectMeta::default()
    })
}
