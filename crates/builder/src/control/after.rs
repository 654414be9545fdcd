//! Holds a build until its predecessor has succeeded.

use slipway_reconcile::KubeEvent;
use slipway_reconcile::after::{GateState, Question};
use slipway_resources::after::AFTER;
use slipway_resources::bento::{BuildReason, BuildRecord};
use slipway_resources::reason::Reason;

use super::observe::RequestView;
use super::plan::{Observed, Plan, set_reason};

/// Each edit of a request looks for its predecessor anew, as the model may have been trained again.
pub(super) fn question(request: &RequestView) -> Option<Question<'_>> {
    let after = request.annotations[AFTER].as_str()?;
    match request.record().filter(|record| record.revision == request.revision()) {
        None => Some(Question { after, bound: None }),
        Some(record) => {
            record.waits_for_predecessor.then_some(Question { after, bound: record.after.as_ref() })
        }
    }
}

impl Observed<'_> {
    /// Starts the build, fails it, or says what it waits for.
    pub(super) fn follow_gate(&self, record: &mut BuildRecord, plan: &mut Plan) {
        let gate = self.gate.cloned().unwrap_or_default();
        record.after = gate.predecessor;
        record.waits_for_predecessor = matches!(gate.state, GateState::Waiting(_));
        match gate.state {
            GateState::Open => {
                record.started_at = Some(self.now);
                self.transition(record, BuildReason::Checking, "Checking image exists");
            }
            GateState::Waiting(message) => {
                if record.message != message {
                    plan.events.push(KubeEvent::normal(Reason::WaitingForPredecessor, &message));
                }
                record.started_at = None;
                set_reason(record, BuildReason::WaitingForPredecessor, &message);
            }
            GateState::Failed(reason, message) => {
                let reason = match reason {
                    Reason::DependencyCycle => BuildReason::DependencyCycle,
                    _ => BuildReason::PredecessorFailed,
                };
                record.started_at = None;
                self.transition(record, reason, &message);
            }
        }
    }
}
