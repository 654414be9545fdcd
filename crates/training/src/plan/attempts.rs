//! Puts what has become of each pod on record, exactly once.
//!
//! A replica's record says how many attempts its earlier pods made, and each pod carries the
//! number of its first. A pod at or below the record is spent, so judging it again changes nothing.

use slipway_reconcile::KubeEvent;
use slipway_resources::lifecycle::{Attempt, Outcome};

use super::cleanup::JOB_ENDED;
use super::lifecycle::DEADLINE_EXCEEDED;
use super::outcomes::Ended;
use super::verdict::Ending;
use super::{Pass, Slot};
use crate::observe::{ContainerState, PodView};

/// Kubernetes Events for ended attempts, in one pass.
const MAX_EVENTS: usize = 5;

impl Pass<'_> {
    /// Mends a record that disagrees with the pods: it was rebuilt, or someone took a pod away
    /// from under our finalizer.
    pub(super) fn catch_up(&mut self) {
        for slot @ (role, index) in self.slots() {
            let pod = self.pods.get(&slot).filter(|pod| !self.is_spent(slot, pod));
            let first_attempt = pod.map(|pod| pod.attempt.unwrap_or(1));
            let record = self.role_record(role);
            let (past, restarts) =
                (record.past_attempts.get(index), record.counted_restarts.get(index));
            if record.is_finished(index) {
                continue;
            }
            match first_attempt {
                Some(attempt) if attempt > past + 1 => self.move_on(slot, attempt - 1),
                None if restarts > 0 || record.stopping.contains(index) => {
                    self.move_on(slot, past + restarts + 1);
                }
                _ => {}
            }
        }
    }

    /// Once the job's outcome is settled, a pod's end is only written down.
    pub(super) fn record_after_end(&mut self, mut ended: Ended) {
        if ended.pod.halted && ended.ending.reason == DEADLINE_EXCEEDED {
            let ending = &mut ended.ending;
            (ending.outcome, ending.reason) = (Outcome::Stopped, JOB_ENDED.into());
            ending.message.clear();
        }
        if ended.in_place || ended.pod.meta.deleting {
            self.spend(ended)
        } else {
            self.finish_replica(ended)
        }
    }

    pub(super) fn retire_excess(&mut self) {
        for (slot, pod) in self.live_pods() {
            if self.is_excess(slot) {
                self.retire(slot, pod, "ScaledDown");
            }
        }
    }

    /// Ends the pod's attempt now, without waiting for the pod. Its replica will not be missed.
    pub(super) fn retire(&mut self, slot: Slot, pod: &PodView, reason: &str) {
        let main = pod.main(&self.job.roles[slot.0].main_container);
        let ending = Ending::of(main, None, self.seen.now);
        // That its image never came says more than why it is stopped.
        let unpulled = pod.containers.iter().find_map(|container| match &container.state {
            ContainerState::Waiting { reason, message } if reason.contains("Image") => {
                Some((reason.clone(), message.clone()))
            }
            _ => None,
        });
        let (reason, message) = unpulled.unwrap_or((reason.to_owned(), ending.message.clone()));
        let ending = Ending { outcome: Outcome::Stopped, reason, message, ..ending };
        self.spend(Ended { slot, pod, ending, in_place: false });
    }

    /// Records an attempt after which the replica is done for good.
    pub(super) fn finish_replica(&mut self, ended: Ended) {
        self.write_down(&ended);
        let record = self.role_record_mut(ended.slot.0);
        record.stopping.remove(ended.slot.1);
        let succeeded = ended.ending.outcome == Outcome::Succeeded && !ended.in_place;
        if succeeded { &mut record.succeeded } else { &mut record.failed }.insert(ended.slot.1);
    }

    /// Records an attempt after which the replica may run again.
    pub(super) fn spend(&mut self, ended: Ended) {
        let (number, (role, index)) = (self.write_down(&ended), ended.slot);
        if ended.in_place {
            let restarts = &mut self.role_record_mut(role).counted_restarts;
            restarts.set(index, restarts.get(index) + 1);
        } else {
            self.move_on(ended.slot, number);
        }
    }

    pub(super) fn move_on(&mut self, (role, index): Slot, attempts: u32) {
        let record = self.role_record_mut(role);
        record.past_attempts.set(index, attempts);
        record.counted_restarts.set(index, 0);
        record.stopping.remove(index);
    }

    /// Returns the attempt's number.
    fn write_down(&mut self, ended: &Ended) -> u32 {
        let Ended { slot: (role, index), pod, ending, .. } = ended;
        let record = self.role_record(*role);
        let number = record.past_attempts.get(*index) + record.counted_restarts.get(*index) + 1;
        if self.draft.plan.ended.len() < MAX_EVENTS && ending.exit_code.is_some() {
            let message = format!("Pod {} {}.", pod.meta.name, ending.describe());
            let warning = ending.outcome != Outcome::Succeeded;
            self.draft.emit(KubeEvent { warning, reason: "ExitedWithCode".to_owned(), message });
        }
        self.draft.plan.ended.push(self.attempt(ended, number));
        number
    }

    pub(super) fn attempt(&self, ended: &Ended, number: u32) -> Attempt {
        let Ended { slot: (role, index), pod, ending, .. } = ended;
        Attempt {
            role: self.job.roles[*role].name.clone(),
            index: *index,
            number,
            pod: pod.meta.name.clone(),
            container: ending.container.clone(),
            node: pod.node.clone(),
            outcome: ending.outcome,
            exit_code: ending.exit_code,
            reason: ending.reason.clone(),
            message: ending.message.clone(),
            started_at: ending.started_at,
            finished_at: ending.finished_at,
        }
    }
}
