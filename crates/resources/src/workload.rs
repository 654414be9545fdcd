//! The Workload resource, which holds the claim and the life cycle of work that Slipway does not
//! run. There is one for each top owner, such as a Job, a Deployment or a pod with no owner.
//!
//! Only Slipway writes Workloads. Everywhere that users look, one stands for its [`Subject`].

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::claim::Claim;
use crate::crd::{AGE, define};
use crate::demand::Resources;
use crate::lifecycle::{Phase, Transition};
use crate::record::Version;
use crate::schema;

pub const API_VERSION: &str = crate::queue::API_VERSION;
pub const KIND: &str = "Workload";
/// The scheduling gate of a pod that waits for quota.
pub const GATE: &str = "slipway.dev/admission";
/// A label on each pod that has had the gate, and on each Job and JobSet that a queue holds.
pub const HELD_LABEL: &str = "slipway.dev/held";
/// On a Job or JobSet for as long as it is Slipway, and not a user, that has suspended it.
pub const SUSPENDED_ANNOTATION: &str = "slipway.dev/suspended-for-quota";
/// On a Workload: its subject's UID. A pod group's has none, as it goes by the Workload's own.
pub const OWNER_UID_LABEL: &str = "slipway.dev/owner-uid";
/// Kueue's label on the members of a pod group.
pub const POD_GROUP_LABEL: &str = "kueue.x-k8s.io/pod-group-name";
/// The kind of a pod group, which is no object. It has [`API_VERSION`].
pub const POD_GROUP_KIND: &str = "PodGroup";

pub fn api_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("slipway.dev", "v1alpha1", KIND))
}

/// Which work this is. Slipway makes and deletes Workloads by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkloadSpec {
    pub owner: Subject,
}

/// The top owner of some pods, in their namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Subject {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    /// Empty for a pod group.
    pub uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkloadStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slipway: Option<WorkloadRecord>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadRecord {
    pub version: Version,
    pub phase: Phase,
    /// Why the work is in this phase, or what some of it waits for.
    pub reason: String,
    pub message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub claim: Option<Claim>,
    pub pods: PodTally,
    /// What its pods request together, whether they run or wait.
    pub resources: Resources,
    /// The names of its oldest pods, up to [`Self::MAX_POD_NAMES`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pod_names: Vec<String>,
    /// By role: what a Job's pods turned out to request, where that is more than its template says.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub real_requests: BTreeMap<String, Resources>,
    /// The roles that its queue has said can never fit, which the others pass.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub oversized: Vec<String>,
    /// Since when it has needed less than its grant.
    pub surplus_since: Option<Timestamp>,
    /// Since when it has needed no pod.
    pub idle_since: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub transitions: Vec<Transition>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodTally {
    pub desired: u32,
    pub active: u32,
    pub succeeded: u32,
    pub failed: u32,
}

impl WorkloadRecord {
    pub const MAX_POD_NAMES: usize = 32;
}

impl WorkloadSpec {
    /// What the Workload with this UID stands for in reports, history and lists.
    pub fn subject(&self, workload_uid: &str) -> Subject {
        let uid = if self.owner.uid.is_empty() { workload_uid } else { &self.owner.uid };
        Subject { uid: uid.to_owned(), ..self.owner.clone() }
    }
}

impl Subject {
    pub fn pod_group(name: &str) -> Self {
        let (api_version, kind) = (API_VERSION.to_owned(), POD_GROUP_KIND.to_owned());
        Self { api_version, kind, name: name.to_owned(), uid: String::new() }
    }

    pub fn is_pod_group(&self) -> bool {
        self.api_version == API_VERSION && self.kind == POD_GROUP_KIND
    }

    pub fn is_pod(&self) -> bool {
        self.api_version == "v1" && self.kind == "Pod"
    }

    /// The name of its Workload, which is valid whatever an owner reference holds.
    pub fn workload_name(&self) -> String {
        let valid = |text: &str, length: usize| -> String {
            let or_dash = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
            text.chars().take(length).map(or_dash).collect::<String>().to_ascii_lowercase()
        };
        let unique = if self.is_pod_group() { &self.name } else { &self.uid };
        let name = format!("{}-{}", valid(&self.kind, 40), valid(&self.name, 100));
        format!("{name}-{:.10}", crate::bento::hash(unique)).trim_start_matches('-').to_owned()
    }
}

/// It has no status subresource, so that one write can make a Workload and ask for its quota.
pub fn crd() -> CustomResourceDefinition {
    let mut object = schema::object_of::<WorkloadSpec>();
    object["properties"]["status"] =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let columns = [
        ("Kind", "string", ".spec.owner.kind"),
        ("Owner", "string", ".spec.owner.name"),
        ("Phase", "string", ".status.slipway.phase"),
        ("Reason", "string", ".status.slipway.reason"),
        AGE,
    ];
    let mut crd = define(&api_resource(), &object, &columns);
    crd.spec.versions[0].subresources = None;
    crd
}
