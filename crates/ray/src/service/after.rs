//! Holds a new service until its predecessor has succeeded.

use slipway_reconcile::after::{GateState, Question};
use slipway_resources::after::AFTER;
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason as Shared;

use super::ServicePlanner;
use crate::observe::ServiceView;
use crate::record::{Reason, State};

/// A service has no final phase, so one that has failed for its predecessor asks anew, and starts
/// if that work is run again and succeeds.
pub fn question(view: &ServiceView) -> Option<Question<'_>> {
    let after = view.object.annotation(AFTER)?;
    let is_new = || view.status.conditions.is_empty() && view.status.service_status.is_empty();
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
        let failed_for = [Reason::PredecessorFailed, Reason::DependencyCycle];
        let failed_for = failed_for.into_iter().find(|reason| record.reason == reason.as_str());
        let state = match (gate.state, failed_for) {
            (GateState::Open, _) => None,
            (GateState::Waiting(_), Some(reason)) if gate.predecessor.is_none() => {
                return Some(State::new(Phase::Failed, reason, &record.message));
            }
            (GateState::Waiting(why), _) => {
                Some((Phase::Pending, Reason::WaitingForPredecessor, why))
            }
            (GateState::Failed(Shared::DependencyCycle, why), _) => {
                Some((Phase::Failed, Reason::DependencyCycle, why))
            }
            (GateState::Failed(_, why), _) => Some((Phase::Failed, Reason::PredecessorFailed, why)),
        };
        record.after = gate.predecessor;
        state.map(|(phase, reason, message)| State::new(phase, reason, message))
    }
}
