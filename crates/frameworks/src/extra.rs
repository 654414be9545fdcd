//! Extras: the objects that a job gets beside its replicas' pods and Services, such as PodGroups.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use slipway_resources::status::JobStatus;

use crate::job::Job;
use crate::options::Options;

/// The label and the annotation on an owned extra object.
pub mod label {
    /// A label holding the name of the job that owns the object.
    pub const JOB: &str = "slipway.dev/job";
    /// An annotation holding a digest of the desired object, to detect changes.
    pub const DIGEST: &str = "slipway.dev/digest";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExtraKind {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

impl ExtraKind {
    pub const POD: Self = Self::new("v1", "Pod", "pods");
    /// Whoever creates it adds a new key pair.
    pub const SSH_KEYS: Self = Self::new("v1", "Secret", "secrets");
    pub(crate) const CONFIG_MAP: Self = Self::new("v1", "ConfigMap", "configmaps");
    pub(crate) const SERVICE: Self = Self::new("v1", "Service", "services");
    pub(crate) const INGRESS: Self = Self::new("networking.k8s.io/v1", "Ingress", "ingresses");

    pub const fn new(api_version: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { api_version, kind, plural }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Owned by the job: kept up to date, and deleted when no longer desired.
    Owned,
    /// Created if missing, and otherwise left alone. It may be shared, and may outlive the job.
    Shared,
    /// Owned by the job, and created but never read, so that Slipway needs no right to read Secrets.
    WriteOnly,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Extra {
    pub kind: ExtraKind,
    pub ownership: Ownership,
    /// No pod starts until it exists.
    pub required: bool,
    /// No pod starts until its `status.phase` is past `Pending`.
    pub admits_pods: bool,
    /// It is not created until the job's object of this kind exists.
    pub follows: Option<ExtraKind>,
    pub object: Value,
}

impl Extra {
    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn digest(&self) -> Option<&str> {
        self.object["metadata"]["annotations"][label::DIGEST].as_str()
    }

    pub(crate) fn required(self) -> Self {
        Self { required: true, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Active,
    /// Suspended or queued.
    Idle,
    Finished {
        succeeded: bool,
        at: Timestamp,
    },
}

/// What the extra objects depend on, beyond the manifest.
#[derive(Clone, Debug)]
pub struct JobState<'a> {
    pub stage: Stage,
    pub now: Timestamp,
    /// How many pods each role has or will get. A finished replica whose pod is gone is not one.
    pub pods: BTreeMap<&'a str, u32>,
    /// The names of the pods that are running.
    pub running: Vec<&'a str>,
    /// The nodes on which replica 0 of each role succeeded.
    pub first_nodes: BTreeMap<&'a str, &'a str>,
    /// The CAs, in PEM, by which a TrainJob's pods know the server that takes their progress.
    pub progress_ca: Option<&'a str>,
}

impl<'a> JobState<'a> {
    pub(crate) fn first_start(job: &'a Job) -> Self {
        Self {
            stage: Stage::Active,
            now: Timestamp::UNIX_EPOCH,
            pods: job.roles.iter().map(|role| (role.name.as_str(), role.replicas)).collect(),
            running: Vec::new(),
            first_nodes: BTreeMap::new(),
            progress_ca: None,
        }
    }
}

impl Job {
    /// The extra objects that should exist now.
    pub fn extras(&self, state: &JobState, options: &Options) -> Vec<Extra> {
        let mut extras = self.adapter.extras(self, state, options);
        extras.extend(self.pod_groups(state, options));
        extras.extend(self.kubedl.extras(self, state));
        extras
    }

    /// The kinds of object that this job may own, or may have owned before an edit.
    pub fn owned_kinds(&self, options: &Options) -> Vec<ExtraKind> {
        let mut kinds = [self.profile.owned_kinds, self.adapter.owned_kinds()].concat();
        kinds.extend(self.pod_group_kind(options));
        kinds
    }

    /// When [`Job::extras`] will next change with time alone.
    pub fn extras_change_at(&self, stage: Stage) -> Option<Timestamp> {
        self.kubedl.tensorboard.as_ref()?.ends_at(stage)
    }

    /// Records the existing extra objects in upstream's status fields.
    pub fn describe_extras(&self, existing: &[&Extra], status: &mut JobStatus) {
        self.adapter.describe(self, status);
        crate::kubedl::storage::describe(self, existing, status);
    }

    /// `body` is the object without its type, name or owner.
    pub(crate) fn owned(&self, kind: ExtraKind, name: &str, body: Value) -> Extra {
        let mut extra = self.shared(kind, name, body);
        let digest = Sha256::digest(extra.object.to_string());
        let digest: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let metadata = &mut extra.object["metadata"];
        self.set_owned_metadata(metadata, name);
        metadata["labels"][label::JOB] = json!(self.name);
        metadata["annotations"][label::DIGEST] = json!(digest);
        Extra { ownership: Ownership::Owned, ..extra }
    }

    pub(crate) fn shared(&self, kind: ExtraKind, name: &str, mut object: Value) -> Extra {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind.kind.into();
        object["metadata"]["name"] = name.into();
        object["metadata"]["namespace"] = json!(self.namespace);
        let ownership = Ownership::Shared;
        Extra { kind, ownership, required: false, admits_pods: false, follows: None, object }
    }
}

/// Drops the fields of an object that are null.
pub(crate) fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

/// An Ingress that sends each path, of that `pathType`, to one Service.
pub(crate) fn ingress(
    host: Option<&str>,
    (paths, path_type): (&[String], &str),
    (service, port): (&str, u16),
    annotations: Value,
) -> Value {
    let backend = json!({"service": {"name": service, "port": {"number": port}}});
    let route = |path| json!({"path": path, "pathType": path_type, "backend": backend});
    let paths: Vec<Value> = paths.iter().map(route).collect();
    let rule = without_nulls(json!({"host": host, "http": {"paths": paths}}));
    json!({"metadata": {"annotations": annotations}, "spec": {"rules": [rule]}})
}
