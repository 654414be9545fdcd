//! When to read the Events in which a kubelet says that it killed a container.

use jiff::{SignedDuration, Timestamp};
use slipway_resources::time::Saturating;

use super::{Action, Pass, Slot};
use crate::memory::{Kill, KillCause, KillCheck};
use crate::observe::{ContainerState, PodView};

/// A kubelet sends an Event before it kills, but apart from the pod's status.
const EVENT_LAG: SignedDuration = SignedDuration::from_secs(2);
/// A wait for Events that is longer than this is worth a word in status.
const SLOW: SignedDuration = SignedDuration::from_secs(10);

impl<'a> Pass<'a> {
    pub(super) fn kill_check(&self, pod: &PodView) -> Option<&'a KillCheck> {
        self.seen.memory.kills.get(&pod.meta.name).filter(|check| check.pod_uid == pod.meta.uid)
    }

    /// The kubelet's stop of the whole pod, which its status shows only once it is over.
    pub(super) fn stop_under_way(&self, slot: Slot, pod: &'a PodView) -> Option<&'a Kill> {
        let started = match &self.main_container(slot, pod)?.state {
            ContainerState::Running { since } => *since,
            ContainerState::Ended(exit) => exit.started_at,
            _ => return None,
        };
        let kill = self.kill_check(pod)?.kill.as_ref()?;
        (kill.cause != KillCause::Probe && started <= Some(kill.at)).then_some(kill)
    }

    /// Reads the Events of pods that ended at these times. Later exits do not hold up earlier ones.
    pub(super) fn ask_about_exits(&mut self, exits: Vec<(Timestamp, (Slot, &PodView))>) {
        let times = exits.iter().map(|(ended, _)| *ended);
        let latest_due = times.clone().filter(|ended| *ended <= self.seen.now - EVENT_LAG).max();
        if let Some(time) = latest_due.or(times.min()) {
            let due = exits.into_iter().filter(|(ended, _)| *ended <= time);
            self.knows_kills(&Vec::from_iter(due.map(|(_, pod)| pod)), time);
        }
    }

    /// Whether any kill of these pods up to `time` is known. If not, the Events are read.
    pub(super) fn knows_kills(&mut self, pods: &[(Slot, &PodView)], time: Timestamp) -> bool {
        let unread =
            pods.iter().filter(|(_, pod)| self.kill_check(pod).is_none_or(|it| it.up_to < time));
        let main = |(slot, pod): &(Slot, &PodView)| {
            (pod.meta.clone(), self.job.roles[slot.0].main_container.clone())
        };
        let unread = Vec::from_iter(unread.map(main));
        let Some((first, _)) = unread.first() else { return true };
        // A node whose clock is ahead is not waited for.
        let now = self.seen.now;
        let due = if time.duration_since(now) > EVENT_LAG { now } else { time.plus(EVENT_LAG) };
        if self.draft.has_come(due.plus(SLOW)) {
            let message =
                format!("Reading the Events of pod {}, to see whether it was stopped.", first.name);
            self.draft.wait("ConfirmingOutcome", message);
        }
        if self.draft.has_come(due) {
            self.draft.act(Action::ReadKills { up_to: time, containers: unread });
        }
        false
    }
}
