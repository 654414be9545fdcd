//! After the job has ended: its clean policy and its time to live.

use std::collections::HashSet;

use jiff::Timestamp;
use slipway_frameworks::CleanPodPolicy;

use super::draft::Draft;
use super::failures::BACKOFF_LIMIT_EXCEEDED;
use super::lifecycle::DEADLINE_EXCEEDED;
use super::outcomes::never_started;
use super::stall::STALLED;
use super::{Action, Edit, Observed, Pass, Slot, Target};
use crate::observe::PodView;

/// Deletes the job once its time to live has passed. A job with a schedule stays, as its holder.
pub(super) fn expire(seen: &Observed, draft: &mut Draft) {
    let has_schedule = seen.checked.job.as_ref().and_then(|job| job.cron()).is_some_and(|cron| {
        cron.next_after(seen.now).is_some()
            || seen.children.runs.iter().any(|(run, _)| !run.is_finished())
    });
    let (Some(time_to_live), Some(ended)) = (seen.checked.policy.time_to_live, ended_at(draft))
    else {
        return;
    };
    let is_busy = draft.plan.actions.iter().any(|action| matches!(action, Action::CreateExtra(_)));
    if !has_schedule
        && !is_busy
        && draft.has_come(ended.checked_add(time_to_live).unwrap_or(Timestamp::MAX))
        && is_in_history(seen, draft)
    {
        draft.delete(Target::Job, &seen.view.meta);
    }
}

fn ended_at(draft: &Draft) -> Option<Timestamp> {
    draft.status.completion_time.as_ref().filter(|_| draft.is_finished()).map(|time| time.0)
}

/// Whether history has all that there is to know of the job, or has had its chance.
fn is_in_history(seen: &Observed, draft: &mut Draft) -> bool {
    let give_up_at =
        ended_at(draft).and_then(|ended| ended.checked_add(seen.rules.history_wait).ok());
    (seen.stored && draft.is_unchanged(seen)) || give_up_at.is_some_and(|at| draft.has_come(at))
}

impl Pass<'_> {
    pub(super) fn clean_up(&mut self) {
        if !self.draft.is_finished() {
            return;
        }
        let policy = self.job.policy.clean_pods;
        let pods: Vec<_> = self.pods.iter().map(|(slot, pod)| (*slot, *pod)).collect();
        let (ended, running): (Vec<_>, Vec<_>) =
            pods.into_iter().partition(|(_, pod)| pod.is_terminal());
        for (slot, pod) in running {
            if !self.is_lingering(slot, pod) {
                self.clean_running(slot, pod);
            }
        }
        if policy == CleanPodPolicy::All
            && !ended.is_empty()
            && is_in_history(self.seen, self.draft)
        {
            ended.iter().for_each(|(_, pod)| self.draft.delete(Target::Pod, &pod.meta));
        }
        if policy != CleanPodPolicy::None {
            self.clean_services();
        }
    }

    fn clean_running(&mut self, slot: Slot, pod: &PodView) {
        let is_open = !self.is_finished(slot) && !self.is_spent(slot, pod);
        // Leaving the pods must not leave the work running past a limit that the user set.
        let hit_limit = [DEADLINE_EXCEEDED, BACKOFF_LIMIT_EXCEEDED, STALLED]
            .contains(&&*self.draft.record.reason);
        // No kubelet would halt a pod that it does not have, and a gated one would wait for ever.
        let cannot_stay = pod.gated || self.must_vacate() || (hit_limit && never_started(pod));
        if self.job.policy.clean_pods != CleanPodPolicy::None || cannot_stay {
            if is_open && !never_started(pod) {
                self.retire(slot, pod, "JobEnded");
            }
            self.draft.delete(Target::Pod, &pod.meta);
        } else if hit_limit && !pod.halted && !pod.meta.deleting && !self.is_spent(slot, pod) {
            self.draft.act(Action::Edit(pod.meta.clone(), Edit::Halt));
        }
    }

    /// Each Service goes with its last pod.
    fn clean_services(&mut self) {
        let staying = self.pods.iter().filter(|(_, pod)| !self.draft.is_going(&pod.meta));
        let staying: HashSet<String> =
            staying.map(|(slot, _)| self.job.service_name(self.replica(*slot))).collect();
        for service in &self.seen.children.services {
            let is_replica = self.seen.owns(&service.meta) && service.role != "tensorboard";
            if is_replica && !staying.contains(&*service.meta.name) {
                self.draft.delete(Target::Service, &service.meta);
            }
        }
    }
}
