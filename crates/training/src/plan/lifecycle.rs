//! The job's phase: success, the deadline, suspension, and the way back to running.

use std::collections::HashSet;

use jiff::SignedDuration;
use slipway_frameworks::{Progress, RoleProgress};
use slipway_resources::lifecycle::{EventName, Outcome, Phase};
use slipway_resources::time::Saturating;

use super::outcomes::Ended;
use super::status::NextStatus;
use super::verdict::restarts_after;
use super::{Action, Edit, Observed, Pass, Slot};
use crate::observe::PodView;

pub(super) const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";

/// A job that fails validation. One that has started is not killed for a bad edit: its pods keep
/// their finalizers, so nothing is lost while it waits to be mended.
pub(super) fn refuse(seen: &Observed, draft: &mut NextStatus) {
    let refusal = seen.checked.problems.refusal();
    if draft.is_finished() {
        for pod in seen.own_pods().filter(|pod| pod.has_finalizer) {
            draft.act(Action::Edit(pod.meta.clone(), Edit::RemoveFinalizer));
        }
    } else if draft.status.start_time.is_none() && seen.own_pods().next().is_none() {
        draft.fail("InvalidSpec", refusal);
    } else {
        draft.trouble(
            "InvalidSpec",
            format!("The job is left as it is until this is mended: {refusal}"),
        );
    }
}

impl<'a> Pass<'a> {
    pub(super) fn advance(&mut self) {
        if self.draft.is_finished() {
            return;
        }
        if self.has_succeeded() {
            return self.succeed();
        }
        // What came before a suspension or the deadline is judged before it.
        if self.is_judging {
            return;
        }
        self.follow_suspension();
        self.finish_drain();
        if self.draft.record.phase == Phase::Suspended {
            return;
        }
        if let Some(limit) = self.passed_deadline() {
            let limit = limit.as_secs();
            let message =
                format!("The job was active for longer than its deadline of {limit} seconds.");
            return self.draft.fail(DEADLINE_EXCEEDED, message);
        }
        self.notice_running(&[]);
    }

    /// The job's time limit, once it is used up.
    fn passed_deadline(&mut self) -> Option<SignedDuration> {
        let (started, limit) =
            (self.draft.status.start_time.as_ref()?.0, self.job.policy.deadline?);
        self.draft.has_come(started.plus(limit)).then_some(limit)
    }

    fn succeed(&mut self) {
        let pods: Vec<_> = self.pods.iter().map(|(slot, pod)| (*slot, *pod)).collect();
        match pods.into_iter().find(|(slot, pod)| self.is_lingering(*slot, pod)) {
            Some((_, pod)) if self.has_sidecars(pod) => {
                let message =
                    format!("Waiting for the sidecars of pod {} to finish.", pod.meta.name);
                self.draft.wait("SidecarsFinishing", message);
            }
            Some(_) => {}
            None => {
                let message = "The job has succeeded.".to_owned();
                self.draft.transition(EventName::Succeeded, Phase::Succeeded, "Succeeded", message);
            }
        }
    }

    fn has_sidecars(&self, pod: &PodView) -> bool {
        pod.containers.iter().any(|container| container.exit().is_none())
    }

    /// Whether the pod's main container is done for good, and its sidecars still have time.
    pub(super) fn is_lingering(&mut self, slot: Slot, pod: &PodView) -> bool {
        let main = pod.main(&self.job.roles[slot.0].main_container);
        let last_exit = main.and_then(|main| main.exit()).filter(|exit| !restarts_after(pod, exit));
        let ended = last_exit.and_then(|exit| exit.finished_at);
        let is_open = !self.is_spent(slot, pod) && !pod.is_terminal() && !pod.meta.deleting;
        is_open
            && ended.is_some_and(|at| !self.draft.has_come(at.plus(self.job.policy.sidecar_grace)))
    }

    fn follow_suspension(&mut self) {
        match (self.job.policy.suspend, self.draft.record.phase == Phase::Suspended) {
            (true, false) => {
                let message = "The job is suspended.".to_owned();
                self.draft.transition(EventName::Suspended, Phase::Suspended, "Suspended", message);
                self.draft.record.backoff = None;
                self.drain();
            }
            (false, true) => {
                let message = "The job was resumed.".to_owned();
                self.draft.transition(EventName::Resumed, Phase::Starting, "Resumed", message);
                self.draft.status.start_time = None;
            }
            // A late pod from a deposed leader.
            (true, true) if !self.live_pods().is_empty() => self.drain(),
            _ => {}
        }
    }

    /// `ended` holds attempts that may have started and ended between two passes.
    pub(super) fn notice_running(&mut self, ended: &[Ended]) {
        let record = &self.draft.record;
        if record.draining || !matches!(record.phase, Phase::Starting | Phase::Restarting) {
            return;
        }
        let ran = ended.iter().filter(|ended| ended.ending.outcome != Outcome::Disrupted);
        let in_main = |ended: &&Ended| {
            let main = ended.pod.main(&self.job.roles[ended.slot.0].main_container);
            main.map(|main| &main.name) == ended.ending.container.as_ref()
        };
        let ran: HashSet<Slot> = ran.filter(in_main).map(|ended| ended.slot).collect();
        let is_up = |slot: Slot| self.is_working(slot) || ran.contains(&slot);
        let has_restarted = |(role, index): Slot| {
            let record = self.role_record(role);
            record.past_attempts.get(index) + record.counted_restarts.get(index) > 0
                || record.stopping.contains(index)
        };
        let is_back = |slot| self.is_finished(slot) || !has_restarted(slot) || is_up(slot);
        let has_recovered = record.phase == Phase::Starting || self.slots().all(is_back);
        // A leader that has finished leaves its peers to run on.
        let progress = self
            .progress(|slot| is_up(slot) || self.role_record(slot.0).succeeded.contains(slot.1));
        if has_recovered && self.slots().any(is_up) && self.job.is_running(&progress) {
            let message = "The job is running.".to_owned();
            self.draft.transition(EventName::Running, Phase::Running, "Running", message);
        }
    }

    pub(super) fn may_launch(&self) -> bool {
        let record = &self.draft.record;
        let is_held = matches!(record.phase, Phase::Suspended | Phase::Queued);
        !record.phase.is_finished() && !is_held && !self.has_succeeded()
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.job.has_succeeded(&self.outcomes())
    }

    /// Whether the job would succeed if every replica that has not failed did.
    pub(super) fn can_succeed(&self) -> bool {
        let mut progress = self.outcomes();
        for (position, role) in self.job.roles.iter().enumerate() {
            let best = progress.0.entry(&role.name).or_default();
            best.succeeded = best.replicas - best.failed;
            best.first_succeeded = !self.role_record(position).failed.contains(0);
        }
        self.job.has_succeeded(&progress)
    }

    pub(super) fn progress(&self, is_active: impl Fn(Slot) -> bool) -> Progress<'a> {
        let mut progress = self.outcomes();
        for (position, role) in self.job.roles.iter().enumerate() {
            let active = (0..role.replicas).filter(|index| is_active((position, *index))).count();
            progress.0.entry(&role.name).or_default().active = active as u32;
        }
        progress
    }

    /// Progress without the count of active replicas, which takes a look at each.
    pub(super) fn outcomes(&self) -> Progress<'a> {
        let roles = self.job.roles.iter().enumerate().map(|(position, role)| {
            let record = self.role_record(position);
            let progress = RoleProgress {
                replicas: role.replicas,
                active: 0,
                succeeded: record.succeeded.count_below(role.replicas),
                failed: record.failed.count_below(role.replicas),
                first_succeeded: record.succeeded.contains(0),
            };
            (role.name.as_str(), progress)
        });
        Progress(roles.collect())
    }
}
