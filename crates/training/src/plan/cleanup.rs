//! After the job has ended: the pods that still run, its clean policy and its time to live.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use slipway_frameworks::{CleanPodPolicy, Purpose};
use slipway_resources::lifecycle::Phase;
use slipway_resources::time::Saturating;

use super::failures::BACKOFF_LIMIT_EXCEEDED;
use super::lifecycle::DEADLINE_EXCEEDED;
use super::nodes::NODE_UNREACHABLE;
use super::outcomes::never_started;
use super::stall::STALLED;
use super::status::NextStatus;
use super::verdict::restarts_after;
use super::{Action, Edit, Observed, Pass, Slot, Target};
use crate::observe::{ContainerView, PodView};

pub(super) const JOB_ENDED: &str = "JobEnded";
/// How long pods may go on after their job has ended, unless it says otherwise.
const WORKER_GRACE: SignedDuration = SignedDuration::from_mins(2);
const EVALUATOR_GRACE: SignedDuration = SignedDuration::from_mins(10);
const USUAL_HISTORY_LAG: SignedDuration = SignedDuration::from_secs(15);

/// Deletes the job once its time to live has passed. A job with a schedule stays, as its holder.
pub(super) fn expire(seen: &Observed, draft: &mut NextStatus) {
    let has_schedule = seen.checked.job.as_ref().and_then(|job| job.cron()).is_some_and(|cron| {
        cron.next_after(seen.now).is_some()
            || seen.children.runs.iter().any(|(run, _)| !run.is_finished())
    });
    let (Some(time_to_live), Some(ended)) = (seen.checked.policy.time_to_live, ended_at(draft))
    else {
        return;
    };
    let is_busy = draft.plan.actions.iter().any(|action| matches!(action, Action::CreateExtra(_)));
    let due = ended.plus(time_to_live);
    if has_schedule || is_busy || !draft.has_come(due) {
        return;
    }
    // The object is the only record of the outcome until history has it, however long that takes.
    if is_stored(seen, draft) || !seen.rules.keeps_history() {
        draft.delete(Target::Job, &seen.view.meta);
    } else if draft.has_come(due.plus(USUAL_HISTORY_LAG)) {
        let message = "Its time to live has passed, and it is deleted once history has it.";
        draft.wait("WaitingForHistory", message);
    }
}

fn ended_at(draft: &NextStatus) -> Option<Timestamp> {
    draft.status.completion_time.as_ref().filter(|_| draft.is_finished()).map(|time| time.0)
}

fn is_stored(seen: &Observed, draft: &NextStatus) -> bool {
    seen.stored && draft.is_unchanged(seen)
}

/// Whether history has all that there is to know of the job's pods, or has had its chance.
fn is_in_history(seen: &Observed, draft: &mut NextStatus) -> bool {
    let give_up_at = ended_at(draft).map(|ended| ended.plus(seen.rules.history_wait));
    is_stored(seen, draft) || give_up_at.is_some_and(|at| draft.has_come(at))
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
        self.clean_running(running);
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

    fn clean_running(&mut self, pods: Vec<(Slot, &PodView)>) {
        let mut is_in_use = false;
        // Servers go last, and stay for as long as anyone may call them.
        let (servers, others): (Vec<_>, Vec<_>) = pods
            .into_iter()
            .partition(|(slot, _)| self.job.roles[slot.0].purpose() == Purpose::Serves);
        for (slot, pod) in others {
            if self.has_time(slot, pod) {
                is_in_use = true;
            } else if !self.is_lingering(slot, pod) {
                self.stop_leftover(slot, pod);
            }
        }
        for (slot, pod) in servers {
            if !is_in_use && !self.has_time(slot, pod) && !self.is_lingering(slot, pod) {
                self.stop_leftover(slot, pod);
            }
        }
    }

    /// Leaving the pods must not leave the work running past a limit that the user set.
    fn hit_limit(&self) -> bool {
        [DEADLINE_EXCEEDED, BACKOFF_LIMIT_EXCEEDED, STALLED].contains(&&*self.draft.record.reason)
    }

    /// Whether the pod may still go on with its work, though the job has ended.
    fn has_time(&mut self, slot: Slot, pod: &PodView) -> bool {
        let (purpose, policy) = (self.job.roles[slot.0].purpose(), &self.job.policy);
        let is_open = !self.is_finished(slot) && !self.is_spent(slot, pod) && !pod.meta.deleting;
        let has_work =
            self.is_working(slot) || (purpose == Purpose::Evaluates && is_open && !pod.gated);
        if !has_work || self.hit_limit() || self.must_vacate() || policy.leaves_pods_running {
            return false;
        }
        let grace = policy.finish_grace.unwrap_or(match purpose {
            Purpose::Serves => SignedDuration::ZERO,
            // A rank cannot finish without the peer that failed.
            _ if self.is_rank(slot) && self.draft.record.phase == Phase::Failed => {
                SignedDuration::ZERO
            }
            Purpose::Trains => WORKER_GRACE,
            Purpose::Evaluates => EVALUATOR_GRACE,
        });
        let until = ended_at(self.draft).unwrap_or(self.seen.now).plus(grace);
        let has_time = !self.draft.has_come(until);
        if has_time {
            let message =
                format!("Pod {} still runs, and has until {until} to finish.", pod.meta.name);
            self.draft.wait("PodsFinishing", message);
        }
        has_time
    }

    fn stop_leftover(&mut self, slot: Slot, pod: &PodView) {
        let (policy, name) = (&self.job.policy, &pod.meta.name);
        let is_open = !self.is_finished(slot) && !self.is_spent(slot, pod);
        let must_stop = self.hit_limit() || !policy.leaves_pods_running;
        // No kubelet would halt a pod that it does not have, and a gated one would wait for ever.
        let cannot_stay = pod.gated || self.must_vacate() || (must_stop && never_started(pod));
        if policy.clean_pods != CleanPodPolicy::None || cannot_stay {
            if is_open && !never_started(pod) {
                self.retire(slot, pod, JOB_ENDED);
            }
            return self.draft.delete(Target::Pod, &pod.meta);
        }
        let is_done = |it: &ContainerView| it.exit().is_some_and(|exit| !restarts_after(pod, exit));
        if pod.meta.deleting || self.is_spent(slot, pod) || pod.containers.iter().all(is_done) {
            return;
        }
        if let Some(message) = self.seen.node_trouble(pod) {
            self.draft.trouble(NODE_UNREACHABLE, message);
        }
        if !must_stop {
            let message = format!("Pod {name} is left running, as cleanPodPolicy None asks.");
            self.draft.wait("PodsLeftRunning", message);
        } else if !pod.halted {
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
