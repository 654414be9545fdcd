//! Puts what has become of each pod on record, exactly once.
//!
//! A replica's record says how many attempts its earlier pods made, and each pod carries the
//! number of its first. A pod at or below the record is spent, so judging it again changes nothing.

use jiff::{SignedDuration, Timestamp};
use slipway_reconcile::Notice;
use slipway_resources::lifecycle::{Attempt, Outcome};

use super::failures::Shock;
use super::judge::{self, Ending, Stop, Verdict};
use super::{Pass, Slot};
use crate::observe::{ContainerState, PodPhase, PodView};

/// A crash can be reported before the eviction or the memory kill that caused it, so a failure
/// waits this long to be judged while a peer may yet report.
const PEER_SETTLING: SignedDuration = SignedDuration::from_secs(3);
/// Kubernetes Events for ended attempts, in one pass.
const MAX_NOTICES: usize = 5;
/// Restarts that went by unseen are counted up to this many in one pass.
const MAX_RESTARTS_PER_PASS: u32 = 100;

/// An attempt that has ended and is not yet on record.
pub(super) struct Ended<'a> {
    pub slot: Slot,
    pub pod: &'a PodView,
    pub ending: Ending,
    /// The kubelet restarts the container, and the pod lives on.
    pub in_place: bool,
}

impl<'a> Pass<'a> {
    pub(super) fn record_outcomes(&mut self) {
        self.catch_up();
        let (mut ended, mut stopping, mut has_peers) = (Vec::new(), Vec::new(), false);
        for (slot, pod) in self.live_pods() {
            let verdict = self.verdict(slot, pod);
            // A pod can start and end between two of its kubelet's reports.
            has_peers |= !matches!(verdict, Verdict::Ended(_)) && !never_started(pod);
            ended.extend(self.new_restarts(slot, pod, matches!(verdict, Verdict::Alive)));
            match verdict {
                Verdict::Ended(ending) => ended.push(Ended { slot, pod, ending, in_place: false }),
                Verdict::Stopping(stop) => stopping.push((slot, pod, stop)),
                Verdict::Alive => {}
            }
        }
        self.notice_running(&ended);
        let shock = Shock::of(self, &ended, &stopping);
        for (slot, pod, stop) in stopping {
            self.note_stopping(slot, pod, &stop);
        }
        // In the order in which they happened, so that a pass after an outage decides the same.
        ended.sort_by_key(|e| {
            (e.ending.finished_at, e.ending.outcome != Outcome::Succeeded, !e.in_place)
        });
        let settling_since = self.draft.record.settling_since.take().unwrap_or(self.seen.now);
        let mut has_succeeded = None;
        for ended in ended {
            if self.is_finished(ended.slot) {
                continue;
            }
            if ended.ending.outcome == Outcome::Succeeded && !ended.in_place {
                self.finish_replica(ended);
                has_succeeded = None;
                continue;
            }
            let succeeded = *has_succeeded.get_or_insert_with(|| self.has_succeeded());
            if succeeded || self.draft.is_finished() {
                self.record_after_end(ended);
            } else if has_peers && self.is_settling(&ended, &shock, settling_since) {
                self.draft.record.settling_since = Some(settling_since);
                break;
            } else {
                self.record_setback(ended, &shock);
            }
        }
        self.retire_excess();
        if self.draft.record.roles.values().all(|role| role.stopping.is_empty()) {
            self.draft.record.stopping_since = None;
        }
    }

    pub(super) fn verdict(&self, (role, index): Slot, pod: &PodView) -> Verdict {
        let was_stopping = self.role_record(role).stopping.contains(index);
        let since = self.draft.record.stopping_since.filter(|_| was_stopping);
        judge::judge(pod, &self.job.roles[role].main_container, since, self.seen.now)
    }

    /// Mends a record that disagrees with the pods: it was rebuilt, or someone took a pod away
    /// from under our finalizer.
    fn catch_up(&mut self) {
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

    fn new_restarts(&self, slot: Slot, pod: &'a PodView, is_alive: bool) -> Vec<Ended<'a>> {
        if self.draft.is_finished() {
            return Vec::new();
        }
        let main = &self.job.roles[slot.0].main_container;
        let (count, latest) = judge::restarts(pod, main, is_alive, self.seen.now);
        let new = count.saturating_sub(self.role_record(slot.0).counted_restarts.get(slot.1));
        // The kubelet keeps the details of the latest only.
        let unseen = Ending {
            container: latest.container.clone(),
            ..Ending::of(None, None, latest.finished_at)
        };
        let ending = |nth| if nth == new { latest.clone() } else { unseen.clone() };
        let new = 1..=new.min(MAX_RESTARTS_PER_PASS);
        new.map(|nth| Ended { slot, pod, ending: ending(nth), in_place: true }).collect()
    }

    /// The wait counts from `since`, when a failure was first seen: a busy kubelet reports late.
    fn is_settling(&mut self, ended: &Ended, shock: &Shock, since: Timestamp) -> bool {
        let Ending { outcome, finished_at, passed_limit, started_at, .. } = ended.ending;
        let may_share = outcome == Outcome::Failed && !passed_limit && !ended.in_place;
        let is_open = !self.draft.record.draining && !shock.explains(self, ended);
        // A later failure waits in its turn, but a clock that is ahead cannot hold it for long.
        let judged_at = finished_at.clamp(since, since + PEER_SETTLING) + PEER_SETTLING;
        may_share
            && is_open
            && started_at.is_some()
            // What came before a suspension or the deadline is judged before it.
            && !self.job.policy.suspend
            && !self.draft.has_come(judged_at)
            && self.passed_deadline().is_none()
    }

    fn note_stopping(&mut self, (role, index): Slot, pod: &PodView, stop: &Stop) {
        if self.role_record(role).stopping.contains(index) || never_started(pod) {
            return;
        }
        self.role_record_mut(role).stopping.insert(index);
        let since = &mut self.draft.record.stopping_since;
        *since = Some(since.map_or(stop.since, |earlier: Timestamp| earlier.min(stop.since)));
        if !self.draft.record.draining && !self.is_excess((role, index)) && !self.has_succeeded() {
            let message = format!("Pod {} was told to stop ({}).", pod.meta.name, stop.reason);
            self.restart("Disrupted", message);
        }
    }

    /// Once the job's outcome is settled, a pod's end is only written down.
    fn record_after_end(&mut self, mut ended: Ended) {
        if ended.ending.outcome == Outcome::Disrupted || ended.pod.halted {
            ended.ending.outcome =
                if ended.pod.halted { Outcome::Stopped } else { Outcome::Disrupted };
        }
        if ended.in_place || ended.pod.meta.deleting {
            self.spend(ended)
        } else {
            self.finish_replica(ended)
        }
    }

    fn retire_excess(&mut self) {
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

    fn move_on(&mut self, (role, index): Slot, attempts: u32) {
        let record = self.role_record_mut(role);
        record.past_attempts.set(index, attempts);
        record.counted_restarts.set(index, 0);
        record.stopping.remove(index);
    }

    /// Returns the attempt's number.
    fn write_down(&mut self, Ended { slot: (role, index), pod, ending, .. }: &Ended) -> u32 {
        let record = self.role_record(*role);
        let number = record.past_attempts.get(*index) + record.counted_restarts.get(*index) + 1;
        if self.draft.plan.ended.len() < MAX_NOTICES && ending.exit_code.is_some() {
            let message = format!("Pod {} {}.", pod.meta.name, ending.describe());
            let warning = ending.outcome != Outcome::Succeeded;
            self.draft.notice(Notice { warning, reason: "ExitedWithCode".to_owned(), message });
        }
        self.draft.plan.ended.push(Attempt {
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
        });
        number
    }
}

/// No kubelet has had the pod, so losing it is no attempt.
pub(super) fn never_started(pod: &PodView) -> bool {
    pod.node.is_none() && pod.phase == PodPhase::Pending
}
