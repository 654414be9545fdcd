//! The actions and helpers that the plans of services, clusters and jobs share.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde_json::{Value, json};
use slipway_reconcile::{ApiError, KubeEvent, Meta, journal};
use slipway_resources::ray::CLUSTER_SUFFIX_LENGTH;

use crate::observe::{Child, ChildKind, ChildView, RayObject};

pub type Plan<Status> = slipway_reconcile::Plan<Status, Action>;

/// Why the API server refused an action of the last plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub message: String,
    pub is_namespace_terminating: bool,
}

impl Refusal {
    /// `None` if the API server did not answer.
    pub fn new(message: &str, error: &ApiError) -> Option<Self> {
        let ApiError::Refused(status) = error else { return None };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let is_namespace_terminating = causes.any(|cause| cause.reason == "NamespaceTerminating");
        Some(Self { message: message.to_owned(), is_namespace_terminating })
    }
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Creates the child, or brings it up to date.
    ApplyChild(Child),
    DeleteChild(ChildKind, Meta),
    /// Creates the Secret with a new token, unless it exists. If this fails, no pod is created.
    EnsureToken(Value),
    /// Creates pods of one group. The rest are tried only if the first is admitted.
    CreatePods(Vec<Value>),
    DeletePods {
        pods: Vec<Meta>,
        why: String,
    },
    /// Deletes a pod without waiting for its kubelet.
    ForceDeletePod(Meta),
    PatchPod(Patch),
    /// Queues a read of the kubelet's Warning Events about a pod.
    LookUpWarning(Meta),
    CreateCluster(Value),
    PatchCluster(Patch),
    DeleteCluster {
        cluster: Meta,
        /// The cluster's pods that are deleted with no time to drain.
        skip_drain: Vec<Meta>,
    },
    PatchService(Patch),
    Job(JobAction),
}

#[derive(Clone, Debug)]
pub enum JobAction {
    Patch(Patch),
    DeleteSelf,
    CreateSubmitter(Value),
    DeleteSubmitter(Meta),
    /// Deletes a pod that has outlived the job's cluster.
    DeleteLeftover {
        cluster: String,
        pod: Meta,
    },
    /// Deletes a submitter, or a pod of the job's cluster, without waiting for its kubelet.
    Abandon {
        cluster: String,
        pod: Meta,
    },
}

impl From<JobAction> for Action {
    fn from(action: JobAction) -> Self {
        Self::Job(action)
    }
}

/// A JSON merge patch, and the Event to record if it is applied.
#[derive(Clone, Debug)]
pub struct Patch {
    pub target: Meta,
    pub body: Value,
    pub event: Option<KubeEvent>,
}

impl Patch {
    pub fn metadata(target: &Meta, metadata: Value) -> Self {
        Self { target: target.clone(), body: json!({"metadata": metadata}), event: None }
    }

    pub fn annotations(target: &Meta, annotations: Value) -> Self {
        Self::metadata(target, json!({"annotations": annotations}))
    }

    pub fn with_event(self, reason: &str, message: String) -> Self {
        Self { event: Some(KubeEvent::normal(reason, message)), ..self }
    }

    /// `None` if the object does not have the finalizer.
    pub fn remove_finalizer(object: &RayObject, finalizer: &str) -> Option<Self> {
        let RayObject { meta, finalizers, .. } = object;
        let left = Vec::from_iter(finalizers.iter().filter(|it| *it != finalizer));
        let metadata = json!({"finalizers": left, "resourceVersion": meta.version.to_string()});
        object.has_finalizer(finalizer).then(|| Self::metadata(meta, metadata))
    }
}

/// The existing children of one service or cluster.
pub type Children = Vec<(ChildKind, Arc<ChildView>)>;

/// The actions that turn `existing` into `desired`. Children that are no longer desired are deleted
/// only once all desired ones are up to date.
pub fn child_actions(desired: &[Child], existing: &Children) -> Vec<Action> {
    let is_same = |child: &Child, (kind, view): &(ChildKind, Arc<ChildView>)| {
        *kind == child.kind && view.meta.name == child.name()
    };
    let update = |child: &Child| {
        let spec = &child.object["spec"];
        let Some((_, view)) = existing.iter().find(|it| is_same(child, it)) else {
            return Some(Action::ApplyChild(child.clone()));
        };
        if view.meta.deleting {
            return None;
        }
        // A headless Service cannot be given an address, so it is deleted and created again.
        let needs_address = spec["type"].as_str().is_some_and(|it| it != "ClusterIP");
        if needs_address && view.spec["clusterIP"] == "None" {
            return Some(Action::DeleteChild(child.kind, view.meta.clone()));
        }
        let is_current =
            view.applied_hash == Some(child.hash()) && view.spec["selector"] == spec["selector"];
        (!is_current).then(|| Action::ApplyChild(child.clone()))
    };
    let updates = Vec::from_iter(desired.iter().filter_map(update));
    if !updates.is_empty() {
        return updates;
    }
    let extra = existing.iter().filter(|it| !desired.iter().any(|child| is_same(child, it)));
    let extra = extra.filter(|(_, view)| !view.meta.deleting);
    extra.map(|(kind, view)| Action::DeleteChild(*kind, view.meta.clone())).collect()
}

/// Sets a condition. Its `lastTransitionTime` changes only when its status does.
pub fn set_condition(
    conditions: &mut Vec<Condition>,
    type_: &str,
    is_true: bool,
    reason: &str,
    message: &str,
    now: Timestamp,
) {
    let mut next = Condition {
        type_: type_.to_owned(),
        status: if is_true { "True" } else { "False" }.to_owned(),
        reason: reason.to_owned(),
        message: journal::head(message, journal::MAX_MESSAGE_BYTES),
        last_transition_time: Time(now),
        observed_generation: None,
    };
    let Some(current) = conditions.iter_mut().find(|current| current.type_ == type_) else {
        return conditions.push(next);
    };
    if current.status == next.status {
        next.last_transition_time = current.last_transition_time.clone();
    }
    *current = next;
}

/// A name suffix derived from `seed`. Like Kubernetes' own it has no vowels, so it spells no word.
pub fn suffix(seed: &Value) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let mut number = u128::from_str_radix(&crate::spec_hash::digest(seed), 16).unwrap_or_default();
    let mut next = || {
        let base = LETTERS.len() as u128;
        let letter = LETTERS[(number % base) as usize];
        number /= base;
        char::from(letter)
    };
    (0..CLUSTER_SUFFIX_LENGTH).map(|_| next()).collect()
}
