//! Objects as they come from the API server, and the trimmed views of them that caches keep.

use std::fmt::{self, Debug};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use slipway_resources::json::Lenient;

/// The name of an object that a reconciler serves. Its children are cached under the same key.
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
    /// Its `resourceVersion`.
    pub version: u64,
    /// The controlling owner.
    pub owner: Option<Owner>,
    /// It has a deletion timestamp, or we have asked for one.
    pub deleting: bool,
    /// Why a part of it is missing from its view. Such an object exists, but nothing may be
    /// decided from its spec or status.
    pub unreadable: Option<Box<str>>,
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

    /// Why this object or one of its children cannot be read. Terminating children do not count.
    pub fn first_unreadable<'a>(
        &self,
        children: impl IntoIterator<Item = &'a Self>,
    ) -> Option<Box<str>> {
        let describe = |it: &Self| Some(format!("{}: {}", it.name, it.unreadable.as_ref()?).into());
        let mut children = children.into_iter().filter(|child| !child.deleting);
        self.unreadable.clone().or_else(|| children.find_map(describe))
    }
}

/// The part of an object that a reconciler reads.
pub trait View: Clone + Send + Sync + 'static {
    /// A part that fails to parse gets its default, and the object is marked unreadable.
    type Spec: DeserializeOwned + Default + Clone + Debug + Send + 'static;
    type Status: DeserializeOwned + Default + Clone + Debug + Send + 'static;

    /// Watched in the whole cluster even under `--namespaces`, as a kind with no namespace must be.
    const CLUSTER_WIDE: bool = false;

    /// The view and the key to cache it under, or `None` for an object that is not ours.
    fn read(raw: RawObject<Self::Spec, Self::Status>) -> Option<(Key, Self)>;

    fn meta(&self) -> &Meta;

    fn meta_mut(&mut self) -> &mut Meta;

    /// Keeps what the previous version of the same object knew and this one lacks.
    fn inherit(&mut self, _previous: &Self) {}
}

/// Implements [`View::meta`] and [`View::meta_mut`] for a view that has a `meta` field.
#[macro_export]
macro_rules! meta_field {
    () => {
        fn meta(&self) -> &$crate::Meta {
            &self.meta
        }

        fn meta_mut(&mut self) -> &mut $crate::Meta {
            &mut self.meta
        }
    };
}

/// An object of any kind, of which only the fields in `Spec` and `Status` are parsed.
#[derive(Clone, Debug, Default)]
pub struct RawObject<Spec, Status> {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
    /// The other top-level fields, where kinds such as ConfigMap and Event keep their content.
    pub rest: Map<String, Value>,
    /// See [`Lenient::modified_at`].
    pub modified_at: Option<Timestamp>,
    unreadable: Option<String>,
}

impl<'de, Spec, Status> Deserialize<'de> for RawObject<Spec, Status>
where
    Spec: DeserializeOwned + Default,
    Status: DeserializeOwned + Default,
{
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Parts<Spec, Status> {
            #[serde(default)]
            metadata: ObjectMeta,
            spec: Option<Spec>,
            status: Option<Status>,
            #[serde(flatten)]
            rest: Map<String, Value>,
        }
        let Lenient { object: Parts { metadata, spec, status, rest }, unreadable, modified_at } =
            Lenient::<Parts<Spec, Status>>::deserialize(from)?;
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        Ok(Self { metadata, spec, status, rest, modified_at, unreadable })
    }
}

impl<Spec, Status> RawObject<Spec, Status> {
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
            unreadable: self.unreadable.as_deref().map(Box::from),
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
