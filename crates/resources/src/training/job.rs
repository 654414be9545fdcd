//! The Kubernetes object around a job's spec.

use std::borrow::Cow;

use k8s_openapi::NamespaceResourceScope;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::status::JobStatus;

/// The spec of one kind of job, and where the Kubernetes API serves it.
pub trait JobSpec {
    const GROUP: &str;
    const VERSION: &str;
    const KIND: &str;
    const PLURAL: &str;
}

/// A job of the kind that `S` is the spec of, for use with [`kube::Api`].
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct TrainingJob<S> {
    #[serde(default)]
    pub metadata: ObjectMeta,
    pub spec: S,
    pub status: Option<JobStatus>,
}

impl<S> TrainingJob<S> {
    /// A job that is ready to be created.
    pub fn new(name: &str, spec: S) -> Self {
        let metadata = ObjectMeta { name: Some(name.to_owned()), ..Default::default() };
        Self { metadata, spec, status: None }
    }
}

impl<S: JobSpec + Serialize> Serialize for TrainingJob<S> {
    fn serialize<W: Serializer>(&self, serializer: W) -> Result<W::Ok, W::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("apiVersion", &Self::api_version(&()))?;
        object.serialize_entry("kind", S::KIND)?;
        object.serialize_entry("metadata", &self.metadata)?;
        object.serialize_entry("spec", &self.spec)?;
        if let Some(status) = &self.status {
            object.serialize_entry("status", status)?;
        }
        object.end()
    }
}

impl<S: JobSpec> Resource for TrainingJob<S> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        S::KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        S::GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        S::VERSION.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        S::PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Implements [`JobSpec`] for an API group's specs, and lists their schemas.
macro_rules! job_specs {
    ($group:literal, $version:literal: $($spec:ident => $kind:literal $plural:literal),+ $(,)?) => {
        $(impl super::JobSpec for $spec {
            const GROUP: &str = $group;
            const VERSION: &str = $version;
            const KIND: &str = $kind;
            const PLURAL: &str = $plural;
        })+

        pub(super) fn spec_schemas(kind: &str) -> Option<super::SpecSchemas> {
            match kind {
                $($kind => Some(super::SpecSchemas::of::<$spec>()),)+
                _ => None,
            }
        }
    };
}

pub(super) use job_specs;
