//! What the plans of services and clusters have in common.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde_json::Value;
use slipway_reconcile::{KubeEvent, Meta, journal};
use slipway_resources::ray::CLUSTER_SUFFIX_LENGTH;
use slipway_resources::time::Saturating;

use crate::observe::{Child, ChildKind, ChildView, RayObject};

/// The status is written first, and the actions are taken only if that succeeds.
#[derive(Debug)]
pub struct Plan<Status> {
    pub status: Status,
    pub actions: Vec<Action>,
    /// Events to record once the status is written.
    pub events: Vec<KubeEvent>,
    pub wake_at: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Creates the child, or brings it up to date.
    ApplyChild(Child),
    DeleteChild(ChildKind, Meta),
    /// Creates the Secret with a fresh token, unless it exists. No pod is made if this fails.
    EnsureToken(Value),
    /// Pods of one group. They are all tried only if the first is admitted.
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
    /// Has the kubelet's warnings about a pod looked up, outside the pass.
    LookUpWarning(Meta),
    CreateCluster(Value),
    /// Fails if the cluster has changed since, and the patch replaces its spec.
    PatchCluster {
        cluster: Meta,
        patch: Value,
        event: Option<KubeEvent>,
    },
    DeleteCluster {
        cluster: Meta,
        /// Those of its pods that get no time to drain.
        skip_drain: Vec<Meta>,
    },
    /// Merges a patch into the planned object's own metadata.
    PatchMetadata(Value),
    /// Takes a finalizer off the planned object itself.
    RemoveFinalizer {
        finalizer: &'static str,
        event: Option<KubeEvent>,
    },
}

pub type Children = Vec<(ChildKind, Arc<ChildView>)>;

impl<Status> Plan<Status> {
    pub fn keeping(status: Status) -> Self {
        Self { status, actions: Vec::new(), events: Vec::new(), wake_at: None }
    }

    /// If `time` is yet to come, the object is looked at again then.
    pub fn has_come(&mut self, time: Timestamp, now: Timestamp) -> bool {
        if time > now {
            self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
        }
        time <= now
    }

    pub fn has_passed(&mut self, since: Timestamp, wait: SignedDuration, now: Timestamp) -> bool {
        self.has_come(since.plus(wait), now)
    }

    pub fn remove_finalizer(
        &mut self,
        object: &RayObject,
        finalizer: &'static str,
        event: Option<KubeEvent>,
    ) {
        if object.has_finalizer(finalizer) {
            self.actions.push(Action::RemoveFinalizer { finalizer, event });
        }
    }

    /// Makes `held` into `wanted`. Nothing unwanted goes until all that is wanted is in place.
    pub fn sync_children(&mut self, wanted: Vec<Child>, held: &Children) {
        let is_same = |child: &Child, (kind, view): &(ChildKind, Arc<ChildView>)| {
            *kind == child.kind && view.meta.name == child.name()
        };
        let before = self.actions.len();
        for child in &wanted {
            let spec = &child.object["spec"];
            match held.iter().find(|held| is_same(child, held)).map(|(_, view)| view) {
                Some(view) if view.meta.deleting => {}
                // A headless Service cannot be given an address.
                Some(view)
                    if view.spec["clusterIP"] == "None"
                        && spec["type"].as_str().is_some_and(|it| it != "ClusterIP") =>
                {
                    self.actions.push(Action::DeleteChild(child.kind, view.meta.clone()));
                }
                Some(view)
                    if view.applied == child.object
                        && view.spec["selector"] == spec["selector"] => {}
                _ => self.actions.push(Action::ApplyChild(child.clone())),
            }
        }
        if self.actions.len() == before {
            let unwanted =
                held.iter().filter(|held| !wanted.iter().any(|child| is_same(child, held)));
            let unwanted = unwanted.filter(|(_, view)| !view.meta.deleting);
            self.actions
                .extend(unwanted.map(|(kind, view)| Action::DeleteChild(*kind, view.meta.clone())));
        }
    }
}

/// Sets a condition. Its time moves only when its status does. Says whether its reason changed.
pub fn set_condition(
    conditions: &mut Vec<Condition>,
    (type_, holds): (&str, bool),
    (reason, message): (&str, &str),
    now: Timestamp,
) -> bool {
    let mut next = Condition {
        type_: type_.to_owned(),
        status: if holds { "True" } else { "False" }.to_owned(),
        reason: reason.to_owned(),
        message: journal::head(message, journal::MAX_MESSAGE_BYTES),
        last_transition_time: Time(now),
        observed_generation: None,
    };
    let Some(present) = conditions.iter_mut().find(|present| present.type_ == type_) else {
        conditions.push(next);
        return true;
    };
    if present.status == next.status {
        next.last_transition_time = present.last_transition_time.clone();
    }
    std::mem::replace(present, next).reason != reason
}

/// Ends a fresh name. Like Kubernetes' own suffixes it has no vowels, and so spells no word.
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
