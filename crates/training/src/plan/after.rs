//! Holds a job until its predecessor has succeeded.

use serde_json::Value;
use slipway_reconcile::after::{GateState, Question};
use slipway_resources::after;
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::reason::Reason;

use super::Observed;
use super::effects::{Effects, Wait};
use super::status::NextStatus;
use crate::observe::JobView;

pub fn question<'a>(view: &'a JobView, manifest: &'a Value) -> Option<Question<'a>> {
    let is_new = || view.status.start_time.is_none() && view.status.completion_time.is_none();
    let waits =
        view.record().map_or_else(is_new, |it| it.waits_for_predecessor && !view.is_finished());
    let bound = view.record().and_then(|record| record.after.as_ref());
    after::of(manifest).filter(|_| waits).map(|after| Question { after, bound })
}

/// Fails the job if its predecessor has failed. Returns the wait, if the job may not start yet.
pub(super) fn follow(observed: &Observed, status: &mut NextStatus) -> Option<Wait> {
    let waited = std::mem::take(&mut status.record.waits_for_predecessor);
    let gate = observed.children.gate.as_ref();
    // Another operator may have started it.
    if (gate.is_none() && !waited) || status.is_finished() || observed.own_pods().next().is_some() {
        return None;
    }
    let gate = gate.cloned().unwrap_or_default();
    status.record.after = gate.predecessor;
    match gate.state {
        GateState::Open => None,
        GateState::Failed(reason, message) => {
            status.fail(reason, message);
            None
        }
        GateState::Waiting(message) => {
            status.record.waits_for_predecessor = true;
            let needs_attention = status.record.after.is_none();
            Some(Wait { needs_attention, ..Wait::new(Reason::WaitingForPredecessor, message) })
        }
    }
}

/// The whole plan of a job that waits. It has nothing to stop, but can be suspended all the same.
pub(super) fn hold(
    observed: &Observed,
    mut status: NextStatus,
    wait: Wait,
) -> (NextStatus, Effects) {
    match (observed.checked.policy.suspend, status.record.phase == Phase::Suspended) {
        (true, false) => status.enter(Phase::Suspended, Reason::Suspended, "The job is suspended."),
        (false, true) => {
            status.transition(
                EventName::Resumed,
                Phase::Pending,
                Reason::Resumed,
                "The job was resumed.",
            );
        }
        _ => {}
    }
    if !wait.needs_attention && status.record.message != wait.message {
        status.events.push(wait.event());
    }
    (status, wait.into())
}
