//! When to send a job's code snapshot to history, and when to give up on one that cannot be read.

use jiff::SignedDuration;
use slipway_reconcile::KubeEvent;
use slipway_resources::reason::Reason;
use slipway_resources::status::CodeState;
use slipway_resources::time::Saturating;

use super::effects::Effects;
use super::status::NextStatus;
use super::{Action, Observed};

/// How long after their job the ConfigMaps may be created without any complaint.
const CREATION_LAG: SignedDuration = SignedDuration::from_secs(30);
const MIN_RETRY: SignedDuration = SignedDuration::from_secs(1);
const MAX_RETRY: SignedDuration = SignedDuration::from_mins(5);

/// Whether the job has a snapshot that history may still get.
pub(super) fn is_pending(observed: &Observed, status: &NextStatus) -> bool {
    status.record.code.is_none()
        && observed.checked.job.as_ref().is_some_and(|it| it.code.is_some())
}

pub(super) fn keep(observed: &Observed, status: &mut NextStatus) -> Effects {
    let mut effects = Effects::default();
    let failure = match &observed.memory.code {
        _ if !is_pending(observed, status) => return effects,
        None => {
            effects.actions.push(Action::SendCode);
            return effects;
        }
        Some(Ok(state)) => {
            status.record.code = Some(*state);
            return effects;
        }
        Some(Err(failure)) => failure,
    };
    let late_at = observed.view.created.plus(CREATION_LAG);
    let message = format!("History does not have the job's code, as {}.", failure.why);
    let last_try = status.finished_at().filter(|_| !failure.is_transient).map(|at| at.max(late_at));
    if last_try.is_some_and(|at| at <= failure.at) {
        status.record.code = Some(CodeState::NotKept);
        status.events.push(KubeEvent::warning(Reason::CodeNotKept, message));
        return effects;
    }
    effects.warnings.extend((late_at <= failure.at).then_some(message));
    // Waiting for as long as the job has existed doubles the delay each time.
    let age = failure.at.duration_since(observed.view.created);
    let due = failure.at.plus(age.clamp(MIN_RETRY, MAX_RETRY));
    let due = last_try.map_or(due, |at| at.min(due));
    effects.requeue_at(due);
    effects.actions.extend((due <= observed.now).then_some(Action::SendCode));
    effects
}
