//! A running job whose replicas have all printed nothing for its stall timeout.

use jiff::SignedDuration;
use slipway_reconcile::KubeEvent;
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::time::Saturating;

use super::{Action, Pass};
use crate::observe::ContainerState;

pub(super) const STALLED: &str = "Stalled";
/// Between looks at a job that has stalled, or whose logs could not be read.
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(1);

impl Pass<'_> {
    pub(super) fn watch_for_stall(&mut self) {
        let record = &self.draft.record;
        let (Some(timeout), Some(last)) =
            (self.job.policy.stall_timeout, record.transitions.last())
        else {
            return;
        };
        let (since, is_stalled) = (last.time, last.event == EventName::Stalled);
        if record.phase != Phase::Running || record.draining {
            return;
        }
        let working = self.live_pods().into_iter().filter(|(slot, _)| self.is_working(*slot));
        let mains = working.filter_map(|((role, _), pod)| {
            Some((pod, pod.main(&self.job.roles[role].main_container)?))
        });
        let mains = Vec::from_iter(mains);
        if mains.is_empty() {
            return;
        }
        let listen = || {
            Action::ReadLastOutput(
                mains.iter().map(|(pod, main)| (pod.meta.clone(), main.name.clone())).collect(),
            )
        };
        let Some(output) = &self.seen.memory.output else { return self.draft.act(listen()) };
        let starts = mains.iter().filter_map(|(_, main)| match main.state {
            ContainerState::Running { since } => since,
            _ => None,
        });
        let last_sign = starts.chain([output.last_output]).max().unwrap_or(since);
        let again_at = output.asked_at + timeout.min(LONGEST_PAUSE);
        let quiet_since = last_sign.max(since);
        let look_at = if is_stalled && last_sign > since {
            let message = "The job is printing again.".to_owned();
            self.draft.transition(EventName::Running, Phase::Running, "Running", message);
            last_sign.plus(timeout)
        } else if is_stalled {
            again_at
        } else if output.asked_at < quiet_since.plus(timeout) {
            quiet_since.plus(timeout)
        } else if let Some(why) = &output.unreadable {
            // Silence that nobody could hear proves nothing.
            self.draft.trouble("LogsUnreadable", format!("A stall cannot be ruled out: {why}"));
            again_at
        } else {
            self.stall(format!("No replica has printed anything for {timeout:#}."));
            again_at
        };
        if self.draft.record.phase == Phase::Running && self.draft.has_come(look_at) {
            self.draft.act(listen());
        }
    }

    fn stall(&mut self, message: String) {
        self.draft.emit(KubeEvent::warning(STALLED, &message));
        self.draft.transition(EventName::Stalled, Phase::Running, STALLED, message.clone());
        let (policy, used) = (&self.job.policy, self.draft.record.retries);
        if !policy.restart_on_stall {
            return;
        }
        if policy.backoff_limit.is_some_and(|limit| used >= limit) {
            let limit = format!("The job has reached its backoff limit of {used} retries.");
            return self.draft.fail(STALLED, format!("{message} {limit}"));
        }
        self.draft.record.retries = used.saturating_add(1);
        self.restart(STALLED, message);
        self.drain();
    }
}
