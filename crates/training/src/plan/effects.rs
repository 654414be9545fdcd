//! What a step of the plan asks for, other than a change to the status.

use std::collections::BTreeSet;

use jiff::Timestamp;
use slipway_reconcile::{KubeEvent, Meta, pod_wait};

use super::{Action, Edit, Target};

#[derive(Default)]
#[must_use]
pub(super) struct Effects {
    pub actions: Vec<Action>,
    pub events: Vec<KubeEvent>,
    pub warnings: Vec<String>,
    pub wait: Option<Wait>,
    /// Why the API server will never accept an object that the job needs.
    pub invalid: Option<String>,
    requeue_times: Vec<Timestamp>,
    deleted_uids: BTreeSet<String>,
}

/// Why the job is not further along.
pub(super) struct Wait {
    pub reason: String,
    pub message: String,
    /// It may last until someone acts.
    pub needs_attention: bool,
}

impl Wait {
    /// A wait that ends by itself.
    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), needs_attention: false }
    }

    /// A wait that may last until someone acts.
    pub fn blocked(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { needs_attention: true, ..Self::new(reason, message) }
    }

    pub fn with_advice(mut self) -> Self {
        if self.needs_attention {
            self.message = pod_wait::with_advice(&self.reason, &self.message);
        }
        self
    }

    pub fn event(&self) -> KubeEvent {
        KubeEvent {
            warning: self.needs_attention,
            ..KubeEvent::normal(&self.reason, &self.message)
        }
    }
}

impl From<Wait> for Effects {
    fn from(wait: Wait) -> Self {
        Self { wait: Some(wait), ..Self::default() }
    }
}

impl Effects {
    pub fn wait(&mut self, reason: impl Into<String>, message: impl Into<String>) {
        self.report(Wait::new(reason, message));
    }

    pub fn block(&mut self, reason: impl Into<String>, message: impl Into<String>) {
        self.report(Wait::blocked(reason, message));
    }

    /// The status shows the first wait that needs attention, or else the first wait.
    pub fn report(&mut self, wait: Wait) {
        if self.wait.as_ref().is_none_or(|first| wait.needs_attention && !first.needs_attention) {
            self.wait = Some(wait);
        }
    }

    /// Asks for another pass at `time`. A time that has passed is ignored.
    pub fn requeue_at(&mut self, time: impl Into<Option<Timestamp>>) {
        self.requeue_times.extend(time.into());
    }

    pub fn next_requeue(&self, now: Timestamp) -> Option<Timestamp> {
        self.requeue_times.iter().copied().filter(|time| now < *time).min()
    }

    pub fn edit(&mut self, pod: &Meta, edit: Edit) {
        self.actions.push(Action::Edit(pod.clone(), edit));
    }

    /// Deletes the object, unless that is already under way.
    pub fn delete(&mut self, target: Target, object: &Meta) {
        if !object.deleting && self.deleted_uids.insert(object.uid.clone()) {
            self.actions.push(Action::Delete(target, object.clone()));
        }
    }

    /// Whether the object is being deleted, or will be by these actions.
    pub fn is_deleting(&self, object: &Meta) -> bool {
        object.deleting || self.deleted_uids.contains(&object.uid)
    }

    pub fn creates_pods(&self) -> bool {
        self.actions.iter().any(|action| matches!(action, Action::CreatePod { .. }))
    }

    /// Adds the effects of a later step.
    pub fn merge(&mut self, later: Self) {
        for action in later.actions {
            match action {
                Action::Delete(target, object) if target != Target::PodByForce => {
                    self.delete(target, &object);
                }
                action => self.actions.push(action),
            }
        }
        self.events.extend(later.events);
        self.warnings.extend(later.warnings);
        later.wait.into_iter().for_each(|wait| self.report(wait));
        self.invalid = self.invalid.take().or(later.invalid);
        self.requeue_times.extend(later.requeue_times);
    }

    /// Adds the effects of a later step, and returns the step's result.
    pub fn take_from<T>(&mut self, (result, later): (T, Self)) -> T {
        self.merge(later);
        result
    }
}
