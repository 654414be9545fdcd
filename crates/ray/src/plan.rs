//! The actions and helpers that the plans of services and clusters share.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde_json::Value;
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
    /// Merges a patch into a pod's metadata.
    PatchPod {
        pod: Meta,
        metadata: Value,
        event: Option<KubeEvent>,
    },
    /// Queues a read of the kubelet's Warning Events about a pod.
    LookUpWarning(Meta),
    CreateCluster(Value),
    /// Merges a patch into a cluster. A patch of the spec applies only if the cluster is unchanged.
    PatchCluster {
        cluster: Meta,
        patch: Value,
        event: Option<KubeEvent>,
    },
    DeleteCluster {
        cluster: Meta,
        /// The cluster's pods that are deleted with no time to drain.
        skip_drain: Vec<Meta>,
    },
    /// Merges a patch into the planned object's own metadata.
    PatchMetadata(Value),
    /// Removes a finalizer from the planned object.
    RemoveFinalizer {
        finalizer: &'static str,
        event: Option<KubeEvent>,
    },
}

/// The existing children of one service or cluster.
pub type Children = Vec<(ChildKind, Arc<ChildView>)>;

/// The action that removes the finalizer, if the object has it.
pub fn remove_finalizer(
    object: &RayObject,
    finalizer: &'static str,
    event: Option<KubeEvent>,
) -> Option<Action> {
    object.has_finalizer(finalizer).then_some(Action::RemoveFinalizer { finalizer, event })
}

/// The actions that turn `existing` into `desired`. Children that are no longer desired are deleted
/// only once all desired ones are up to date.
pub fn child_actions(desired: &[Child], existing: &Children) -> Vec<Action> {
    let is_same = |child: &Child, (kind, view): &(ChildKind, Arc<ChildView>)| {
        *kind == child.kind && view.meta.name == child.name()
    };
    let update = |child: &Child| {
        let spec = &child.object["spec"];
        match existing.iter().find(|it| is_same(child, it)).map(|(_, view)| view) {
            Some(view) if view.meta.deleting => None,
            // A headless Service cannot be given an address, so it is deleted and created again.
            Some(view)
                if view.spec["clusterIP"] == "None"
                    && spec["type"].as_str().is_some_and(|it| it != "ClusterIP") =>
            {
                Some(Action::DeleteChild(child.kind, view.meta.clone()))
            }
            Some(view)
                if view.applied_hash == Some(child.hash())
                    && view.spec["selector"] == spec["selector"] =>
            {
                None
            }
            _ => Some(Action::ApplyChild(child.clone())),
        }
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
