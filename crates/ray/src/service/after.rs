//! Holds a new service until its predecessor has succeeded.

use slipway_reconcile::after::{GateState, Question};
use slipway_resources::after::{AFTER, After};
use slipway_resources::lifecycle::Phase;

use super::ServicePlanner;
use crate::observe::ServiceView;
use crate::record::{Reason, State};

/// A service has no final phase, so one that has failed for its predecessor asks anew, and starts
/// if that work is run again and succeeds.
pub fn question(view: &ServiceView) -> Option<Question<'_>> {
    let after = view.object.annotation(AFTER)?;
    let slots = [&view.status.active_service_status, &view.status.pending_service_status];
    let is_new = || slots.iter().all(|slot| slot.ray_cluster_name.is_empty());
    let bound =
        view.record().filter(|it| it.phase != Phase::Failed).and_then(|it| it.after.as_ref());
    let waits = view.record().map_or_else(is_new, |record| record.waits_for_predecessor);
    waits.then_some(Question { after, bound })
}

impl ServicePlanner<'_> {
    /// Returns the service's state, unless it may start.
    pub(super) fn follow_gate(&mut self) -> Option<State> {
        let record = &mut self.record;
        if self.observed.gate.is_none() && !record.waits_for_predecessor {
            return None;
        }
        let gate = self.observed.gate.cloned().unwrap_or_default();
        record.waits_for_predecessor = gate.state != GateState::Open;
        let after = self.service.annotation(AFTER).and_then(|text| text.parse::<After>().ok());
        let has_failed_for_it = record.reason == Reason::PredecessorFailed.as_str()
            && after.zip(record.after.as_ref()).is_some_and(|(after, it)| after.names(it));
        let state = match gate.state {
            GateState::Open => None,
            // Deleting the work that failed does not undo its failure.
            GateState::Waiting(_) if has_failed_for_it && gate.predecessor.is_none() => {
                return Some(State::new(Phase::Failed, Reason::PredecessorFailed, &record.message));
            }
            GateState::Waiting(why) => {
                Some(State::new(Phase::Pending, Reason::WaitingForPredecessor, why))
            }
            GateState::Failed(_, why) => {
                Some(State::new(Phase::Failed, Reason::PredecessorFailed, why))
            }
        };
        record.after = gate.predecessor;
        state
    }
}
