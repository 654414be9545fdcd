//! What Slipway needs to know about a kind of work, apart from how to reconcile it.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;
use slipway_frameworks::Options;
use slipway_messages::rest::KindCategory;
use slipway_resources::problem::Problems;
use slipway_resources::schema::OpenApiSchema;

use crate::details::JobDetails;

/// The fixed facts about a kind. There is no default, so a new kind must state each one.
#[derive(Clone, Copy, Debug)]
pub struct Properties {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// Precedes `kind` in the names of OpenAPI schemas, where two API groups have the same kind.
    pub schema_prefix: &'static str,
    pub service: Service,
    /// The dashboard page that lists it.
    pub category: KindCategory,
    /// `Succeeded` and `Failed` are final, and an edit never runs it again. History keeps its first
    /// outcome, and `slipway submit` creates it instead of applying it.
    pub ends_once: bool,
    /// It never succeeds, so `slipway wait` waits for `Running`.
    pub runs_until_deleted: bool,
    /// Its reconciler asks admission for quota, in `status.slipway.claim`.
    pub can_queue: bool,
    /// A finalizer that its reconciler puts on the object, and `slipway release-pods` removes.
    pub finalizer: Option<&'static str>,
    /// The annotations in which its reconciler keeps state. A rerun does not copy them.
    pub state_annotations: &'static [&'static str],
}

/// The service that reconciles a kind. As a string, it is the name in `slipway serve NAME`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::AsRefStr)]
#[strum(serialize_all = "lowercase")]
pub enum Service {
    Training,
    Builder,
    Ray,
    Admission,
}

/// Which replica of its job a pod is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaId {
    /// In lower case.
    pub role: String,
    pub index: u32,
}

impl ReplicaId {
    /// Reads the index from a label of the pod. A pod without one has the index 0.
    pub(crate) fn new(role: String, pod: &Pod, index_label: &str) -> Self {
        let index = pod.labels().get(index_label).and_then(|index| index.parse().ok());
        Self { role, index: index.unwrap_or(0) }
    }
}

/// Describes one kind of work.
pub trait Descriptor: Sync {
    fn properties(&self) -> Properties;

    fn crd(&self) -> CustomResourceDefinition;

    /// The schema of `spec`, for the OpenAPI document.
    fn spec_schema(&self) -> OpenApiSchema;

    /// The problems of an object that is created, or updated from `old`.
    fn validate(&self, object: &Value, old: Option<&Value>, options: &Options) -> Problems;

    /// Adds what the object's status says to `details`. Another operator may have written the
    /// status.
    fn read_status(&self, object: &DynamicObject, details: &mut JobDetails);

    /// A merge patch that suspends or resumes an object. `None` if the kind cannot be suspended.
    fn suspend_patch(&self, suspend: bool) -> Option<Value>;

    /// The first field of a manifest from history in which a credential was redacted.
    fn redacted_field(&self, manifest: &Value) -> Option<String>;

    /// A label selector for the pods of the object with this name. It may match other pods too,
    /// such as those of an earlier object of that name, so filter them with [`Self::owns_pod`].
    fn pod_selector(&self, name: &str) -> String;

    /// `None` for a pod that is not a replica.
    fn replica(&self, pod: &Pod) -> Option<ReplicaId>;

    /// A label selector for the pods that count against a queue's quota.
    fn quota_pod_selector(&self, name: &str) -> String {
        self.pod_selector(name)
    }

    /// The label that has the object's UID on each of its pods, if it does not own them all itself.
    fn uid_label(&self) -> Option<&'static str> {
        None
    }

    /// Whether the pod belongs to the object with this name and UID.
    fn owns_pod(&self, _name: &str, uid: &str, pod: &Pod) -> bool {
        let labelled = self.uid_label().and_then(|key| pod.labels().get(key));
        labelled.is_some_and(|labelled| labelled == uid)
            || pod.owner_references().iter().any(|owner| owner.uid == uid)
    }

    /// The fields of `spec` that a rerun does not copy.
    fn fields_of_one_run(&self) -> &'static [&'static str] {
        &[]
    }

    /// How the manifest spells a role that [`Self::replica`] gave, if it names the role.
    fn role_in_manifest(&self, _manifest: &Value, _role: &str) -> Option<String> {
        None
    }

    /// False for an object that is a part of other work, or of another version of its CRD, and so is
    /// not listed or changed as one of this kind.
    fn is_standalone(&self, _object: &DynamicObject) -> bool {
        true
    }
}
