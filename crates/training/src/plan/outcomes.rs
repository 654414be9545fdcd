//! Puts what has become of each pod on record, exactly once.
//!
//! A replica's record says how many attempts its earlier pods made, and each pod carries the
//! number of its first. A pod at or below the record is spent, so judging it again changes nothing.

use jiff::Timestamp;
use slipway_reconcile::Notice;
use slipway_resources::lifecycle::{Attempt, Outcome};

use super::blame::{LONGEST_WAIT, Shock};
use super::cleanup::JOB_ENDED;
use super::failures::DISRUPTED;
use super::judge::{self, Ending, Evidence, Stop, Verdict};
use super::lifecycle::DEADLINE_EXCEEDED;
use super::restart::LONGEST_PAUSE_AFTER_DISRUPTION;
use super::{Pass, Slot};
use crate::observe::{ContainerState, PodPhase, PodView};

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

/// The pods whose outcome is open, by their verdicts.
#[derive(Default)]
struct Survey<'a> {
    ended: Vec<Ended<'a>>,
    stopping: Vec<(Slot, &'a PodView, Stop)>,
    /// Those that have a node and no ending yet: one can start and end between two reports.
    open: Vec<(Slot, &'a PodView)>,
    /// The time of the earliest exit that is about to be explained.
    unconfirmed_at: Option<Timestamp>,
}

impl<'a> Pass<'a> {
    pub(super) fn record_outcomes(&mut self) {
        self.catch_up();
        let mut survey = self.survey();
        self.notice_running(&survey.ended);
        let stopping = std::mem::take(&mut survey.stopping);
        let shock = Shock::of(self, &survey.ended, &stopping);
        self.record_endings(survey, &shock);
        for (slot, pod, stop) in stopping {
            self.note_stopping(slot, pod, &stop);
        }
        self.retire_excess();
        if self.draft.record.roles.values().all(|role| role.stopping.is_empty()) {
            self.draft.record.stopping_since = None;
        }
    }

    fn survey(&mut self) -> Survey<'a> {
        let (mut survey, mut unread, mut latest) = (Survey::default(), Vec::new(), Timestamp::MIN);
        let late = self.pods.iter().filter(|(slot, pod)| self.may_finish_late(**slot, pod));
        let late = Vec::from_iter(late.map(|(slot, pod)| (*slot, *pod)));
        for (slot, pod) in self.live_pods().into_iter().chain(late) {
            let verdict = self.verdict(slot, pod);
            if let Verdict::AwaitsEvents(ended) = verdict {
                unread.push((slot, pod));
                latest = latest.max(ended);
            }
            if self.is_spent(slot, pod) {
                if let Verdict::Ended(ending @ Ending { outcome: Outcome::Succeeded, .. }) = verdict
                {
                    survey.ended.push(Ended { slot, pod, ending, in_place: false });
                }
                continue;
            }
            if !matches!(verdict, Verdict::Ended(_)) && !never_started(pod) {
                survey.open.push((slot, pod));
            }
            survey.ended.extend(self.new_restarts(slot, pod, matches!(verdict, Verdict::Alive)));
            match verdict {
                Verdict::Ended(ending) => {
                    survey.ended.push(Ended { slot, pod, ending, in_place: false })
                }
                Verdict::Stopping(stop) => survey.stopping.push((slot, pod, stop)),
                Verdict::AwaitsKubelet(ended) if self.draft.has_come(ended + LONGEST_WAIT) => {
                    let message = format!(
                        "Pod {} has exited, and its kubelet has yet to say how it ended.",
                        pod.meta.name
                    );
                    self.draft.trouble("PodStuck", message);
                }
                Verdict::AwaitsKubelet(ended) | Verdict::AwaitsEvents(ended) => {
                    survey.unconfirmed_at =
                        Some(survey.unconfirmed_at.map_or(ended, |it| it.min(ended)));
                }
                Verdict::Alive => {}
            }
        }
        if !unread.is_empty() {
            self.knows_kills(&unread, latest);
        }
        // In the order in which they happened, so that a pass after an outage decides the same.
        survey.ended.sort_by_key(|e| {
            (e.ending.finished_at, e.ending.outcome != Outcome::Succeeded, !e.in_place)
        });
        survey
    }

    /// Records them up to the first that must wait for evidence.
    fn record_endings(
        &mut self,
        Survey { ended, open, unconfirmed_at, .. }: Survey<'a>,
        shock: &Shock,
    ) {
        let taken = ended.iter().filter(|it| it.ending.stopped_at.is_some());
        let unfinished = Vec::from_iter(taken.map(|it| (it.slot, it.pod)).chain(open.clone()));
        // A crash that was seen before a drain began is judged as if there were none.
        let mut seen_at = self.draft.record.settling_since.take();
        let (mut waited_since, mut has_succeeded) = (None::<Timestamp>, None);
        self.is_judging = unconfirmed_at.is_some();
        for mut ended in ended {
            if self.is_finished(ended.slot) || never_started(ended.pod) {
                continue;
            }
            if ended.ending.outcome == Outcome::Succeeded && !ended.in_place {
                let is_open = !self.draft.is_finished();
                match if is_open { self.was_cut_short(&ended, &unfinished) } else { Some(false) } {
                    Some(true) => ended.blame_peer(),
                    Some(false) => {
                        self.finish_replica(ended);
                        has_succeeded = None;
                        continue;
                    }
                    None => return self.hold_judgement(seen_at),
                }
            }
            if *has_succeeded.get_or_insert_with(|| self.has_succeeded())
                || self.draft.is_finished()
            {
                self.record_after_end(ended);
                continue;
            }
            let is_crash = ended.ending.outcome == Outcome::Failed;
            if unconfirmed_at.is_some_and(|at| at <= ended.ending.finished_at) {
                return self.hold_judgement(seen_at);
            }
            let was_pending = seen_at.take_if(|_| is_crash);
            let since = was_pending.or(waited_since.filter(|at| ended.ending.finished_at <= *at));
            if shock.explains(self, &ended) {
                ended.blame_peer();
            }
            let Ending { outcome, passed_limit, started_at, .. } = ended.ending;
            let may_share = outcome == Outcome::Failed && !passed_limit && started_at.is_some();
            if (self.draft.record.draining && was_pending.is_none()) || self.is_excess(ended.slot) {
                self.record_stop(ended);
            } else if outcome == Outcome::Disrupted {
                self.record_disruption(ended);
            } else if may_share && self.awaits_peers(&ended, &open, since.unwrap_or(self.seen.now))
            {
                self.draft.record.settling_since = since.or(Some(self.seen.now));
                self.is_judging |= !self.will_retry(&ended);
                return self.restart_ahead(&ended);
            } else {
                self.record_failure(ended);
                // The crashes that had happened by then have waited with it.
                waited_since = since.or(waited_since);
            }
        }
        // After a restart, a crash that was waiting may need its evidence read again.
        self.draft.record.settling_since = seen_at.filter(|_| unconfirmed_at.is_some());
    }

    fn hold_judgement(&mut self, crash_seen_at: Option<Timestamp>) {
        (self.is_judging, self.draft.record.settling_since) = (true, crash_seen_at);
    }

    pub(super) fn verdict(&self, slot @ (role, index): Slot, pod: &PodView) -> Verdict {
        let was_stopping = self.role_record(role).stopping.contains(index);
        let evidence = Evidence {
            seen_stopping: self.draft.record.stopping_since.filter(|_| was_stopping),
            kills: self.kill_check(pod),
            now: self.seen.now,
        };
        match judge::judge(pod, &self.job.roles[role].main_container, evidence) {
            verdict @ (Verdict::Ended(_) | Verdict::AwaitsEvents(_)) => verdict,
            _ if self.is_abandoned(pod) => Verdict::Ended(self.ending_on_dead_node(slot, pod)),
            verdict => verdict,
        }
    }

    /// Whether the pod's attempt is on record, and yet it could do its replica's work: a deposed
    /// leader made it late. A rank could not, without its peers.
    pub(super) fn may_finish_late(&self, slot: Slot, pod: &PodView) -> bool {
        self.is_spent(slot, pod)
            && pod.held
            && !self.is_finished(slot)
            && !self.is_excess(slot)
            && !self.draft.is_finished()
            && (!self.job.restarts_whole() || self.job.total_replicas() == 1)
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

    fn note_stopping(&mut self, slot @ (role, index): Slot, pod: &PodView, stop: &Stop) {
        if self.role_record(role).stopping.contains(index) || never_started(pod) {
            return;
        }
        self.role_record_mut(role).stopping.insert(index);
        let since = &mut self.draft.record.stopping_since;
        *since = Some(since.map_or(stop.since, |earlier: Timestamp| earlier.min(stop.since)));
        if self.draft.record.draining
            || self.draft.is_finished()
            || self.is_excess(slot)
            || self.has_succeeded()
        {
            return;
        }
        self.restart(
            DISRUPTED,
            format!("Pod {} was told to stop ({}).", pod.meta.name, stop.reason),
        );
        if self.is_rank(slot) {
            self.back_off(LONGEST_PAUSE_AFTER_DISRUPTION);
            self.interrupt(stop.since);
            self.drain();
        }
    }

    /// Once the job's outcome is settled, a pod's end is only written down.
    fn record_after_end(&mut self, mut ended: Ended) {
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

    pub(super) fn move_on(&mut self, (role, index): Slot, attempts: u32) {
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
