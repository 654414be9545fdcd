//! What a reconciler decides in one pass.

use jiff::Timestamp;
use slipway_resources::lifecycle::Attempt;

use crate::claim::ClaimUpdate;
use crate::events::KubeEvent;

/// The driver writes the status first, and takes the actions only if that succeeds, so each action
/// may rely on the status. Planning again after a plan has been applied gives an empty plan.
#[derive(Debug)]
pub struct Plan<Status, Action> {
    /// The whole next status. It is written only if it differs from the object's.
    pub status: Status,
    pub actions: Vec<Action>,
    /// Recorded once the status is written, and dropped if the status is unchanged.
    pub events: Vec<KubeEvent>,
    /// The attempts that this status adds, in full. The status may have room for only some.
    pub ended: Vec<Attempt>,
    /// When to plan again, if nothing changes before.
    pub requeue: Option<Timestamp>,
    /// Set when the status releases quota. It is then written only if
    /// [`crate::Reconciler::unfinished_pods`] counts at most this many.
    pub max_unfinished_pods: Option<usize>,
}

impl<Status, Action> Plan<Status, Action> {
    pub fn new(status: Status) -> Self {
        Self {
            status,
            actions: Vec::new(),
            events: Vec::new(),
            ended: Vec::new(),
            requeue: None,
            max_unfinished_pods: None,
        }
    }

    /// Takes on the timer of a claim's update, and its condition for releasing quota.
    pub fn follow_claim(&mut self, update: &ClaimUpdate) {
        update.requeue.into_iter().for_each(|time| self.requeue_at(time));
        let limits = self.max_unfinished_pods.into_iter().chain(update.max_unfinished_pods);
        self.max_unfinished_pods = limits.min();
    }

    /// Asks for another pass at `time`, unless an earlier one has been asked for.
    pub fn requeue_at(&mut self, time: Timestamp) {
        self.requeue = Some(self.requeue.map_or(time, |earlier| earlier.min(time)));
    }
}
