//! Running again: the pause before it, and stopping every pod first.

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::{EventName, Phase};
use slipway_resources::status::Backoff;
use slipway_resources::time::Saturating;

use super::{Pass, Slot};

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(2);
pub(super) const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);
/// A pod that ran until it was taken away is likely to run again.
pub(super) const LONGEST_PAUSE_AFTER_DISRUPTION: SignedDuration = SignedDuration::from_secs(10);
/// After this long without a restart, the pause starts again from the first.
const STEADY: SignedDuration = SignedDuration::from_mins(10);

/// The pause after so many restarts in quick succession.
pub(super) fn pause_after(streak: u32) -> SignedDuration {
    (FIRST_PAUSE * (1 << streak.min(10))).min(LONGEST_PAUSE)
}

impl Pass<'_> {
    pub(super) fn restart(&mut self, reason: &str, message: String) {
        if matches!(self.draft.record.phase, Phase::Starting | Phase::Running) {
            self.draft.transition(EventName::Restarting, Phase::Restarting, reason, message);
        }
    }

    /// Starts a pause, unless one is under way. Whatever ends during a pause or a drain shares it.
    pub(super) fn back_off(&mut self, longest: SignedDuration) -> bool {
        let (now, last) = (self.draft.time().0, self.draft.record.backoff);
        if self.draft.record.draining || last.is_some_and(|last| now < last.until) {
            return false;
        }
        let streak =
            last.filter(|last| now < last.until.plus(STEADY)).map_or(0, |last| last.streak);
        let pause = pause_after(streak).min(longest);
        self.draft.record.backoff =
            Some(Backoff { streak: streak.saturating_add(1), until: now + pause });
        true
    }

    /// Stops every pod whose outcome is open, and starts none until they have all gone.
    pub(super) fn drain(&mut self) {
        (self.draft.record.draining, self.draft.record.launched) = (true, false);
    }

    /// Notes that the present run has been unable to finish since `time`.
    pub(super) fn interrupt(&mut self, time: Timestamp) {
        if self.job.restarts_whole() {
            let at = &mut self.draft.record.interrupted_at;
            *at = Some(at.map_or(time, |earlier| earlier.min(time)));
        }
    }

    pub(super) fn finish_drain(&mut self) {
        let record = &self.draft.record;
        let is_held = matches!(record.phase, Phase::Suspended | Phase::Queued);
        // Not before the last pod has ended, since that one may yet have finished the job.
        if (record.draining || is_held) && self.job.restarts_whole() && self.live_pods().is_empty()
        {
            self.start_over();
        }
        if self.draft.record.draining && self.pods.keys().all(|slot| self.is_finished(*slot)) {
            let record = &mut self.draft.record;
            (record.draining, record.disrupted_at, record.interrupted_at) = (false, None, None);
        }
    }

    /// Makes every replica due to run again, finished or not, and all under one attempt number.
    fn start_over(&mut self) {
        let attempts = |slot @ (role, index): Slot| {
            let record = self.role_record(role);
            let present = record.counted_restarts.get(index) + u32::from(self.is_finished(slot));
            record.past_attempts.get(index) + present
        };
        let most = self.slots().map(attempts).max().unwrap_or(0);
        for slot @ (role, index) in self.slots() {
            let record = self.role_record_mut(role);
            record.succeeded.remove(index);
            record.failed.remove(index);
            self.move_on(slot, most);
        }
    }
}
