//! Holds a job until its predecessor has succeeded.

use slipway_reconcile::KubeEvent;
use slipway_reconcile::after::{GateState, Question};
use slipway_resources::after::AFTER;
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason as Shared;

use super::JobPlanner;
use super::status::Reason;
use crate::observe::JobView;

pub fn question(view: &JobView) -> Option<Question<'_>> {
    let after = view.object.annotation(AFTER)?;
    let is_new = || {
        view.status.job_id.is_empty()
            && view.status.start_time.is_none()
            && view.status.end_time.is_none()
    };
    let waits = view.record().map_or_else(is_new, |record| record.waits_for_predecessor);
    waits.then(|| Question { after, bound: view.record().and_then(|it| it.after.as_ref()) })
}

impl JobPlanner<'_> {
    pub(super) fn follow_gate(&mut self) {
        if self.children.gate.is_none() && !self.record.waits_for_predecessor {
            return;
        }
        let gate = self.children.gate.clone().unwrap_or_default();
        self.record.after = gate.predecessor;
        self.record.waits_for_predecessor = false;
        match gate.state {
            _ if self.record.phase.is_finished() => {}
            GateState::Open => {}
            GateState::Waiting(message) => {
                self.record.waits_for_predecessor = true;
                if self.record.message != message {
                    self.plan
                        .events
                        .push(KubeEvent::normal(Shared::WaitingForPredecessor, &message));
                }
                self.wait_for(Reason::WaitingForPredecessor, message);
            }
            GateState::Failed(Shared::DependencyCycle, message) => {
                self.finish(Phase::Failed, Reason::DependencyCycle, message);
            }
            GateState::Failed(_, message) => {
                self.finish(Phase::Failed, Reason::PredecessorFailed, message)
            }
        }
    }
}
