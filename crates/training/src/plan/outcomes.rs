//! Judges each pod whose outcome is open, and takes the endings in the order that they happened.

use std::collections::VecDeque;

use jiff::Timestamp;
use slipway_resources::lifecycle::Outcome;
use slipway_resources::time::Saturating;

use super::blame::{DisruptionWindow, LONGEST_WAIT};
use super::failures::DISRUPTED;
use super::restart::LONGEST_PAUSE_AFTER_DISRUPTION;
use super::verdict::{self, Ending, Evidence, Stop, Verdict};
use super::{Pass, Slot};
use crate::memory::NO_KILLS;
use crate::observe::{PodPhase, PodView};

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
        let shock = DisruptionWindow::of(self, &survey.ended, &stopping);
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
        let (mut survey, mut unread) = (Survey::default(), Vec::new());
        let late = self.pods.iter().filter(|(slot, pod)| self.may_finish_late(**slot, pod));
        let late = Vec::from_iter(late.map(|(slot, pod)| (*slot, *pod)));
        for (slot, pod) in self.live_pods().into_iter().chain(late) {
            let verdict = self.verdict(slot, pod);
            if let Verdict::AwaitsEvents(ended) = verdict {
                unread.push((ended, (slot, pod)));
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
                Verdict::AwaitsKubelet(ended) if self.draft.has_come(ended.plus(LONGEST_WAIT)) => {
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
        self.ask_about_exits(unread);
        // In the order in which they happened, so that a pass after an outage decides the same.
        survey.ended.sort_by_key(|e| {
            (e.ending.finished_at, e.ending.outcome != Outcome::Succeeded, !e.in_place)
        });
        self.put_first_crash_first(&mut survey.ended);
        survey
    }

    /// Records them up to the first that must wait for evidence.
    fn record_endings(
        &mut self,
        Survey { ended, open, unconfirmed_at, .. }: Survey<'a>,
        shock: &DisruptionWindow,
    ) {
        let killed = ended.iter().filter(|it| it.ending.was_killed() && !it.in_place);
        let killed = Vec::from_iter(killed.map(|it| (it.slot, it.pod)));
        // A crash that was seen before a drain began is judged as if there were none.
        let mut seen_at = self.draft.record.settling_since.take();
        let mut waited_since = None::<Timestamp>;
        self.is_judging = unconfirmed_at.is_some();
        let mut queue = VecDeque::from(ended);
        let mut failures = queue.iter().filter(|it| it.ending.outcome == Outcome::Failed).count();
        while let Some(mut ended) = queue.pop_front() {
            let is_crash = ended.ending.outcome == Outcome::Failed;
            failures -= usize::from(is_crash);
            if self.is_finished(ended.slot) || never_started(ended.pod) {
                continue;
            }
            let is_out_of_turn = unconfirmed_at.is_some_and(|at| at <= ended.ending.finished_at);
            if ended.ending.outcome == Outcome::Succeeded && !ended.in_place {
                if is_out_of_turn && self.is_rank(ended.slot) && !self.draft.is_finished() {
                    return self.hold_judgement(seen_at);
                }
                match self.was_cut_short(&ended, &open, &killed) {
                    None => return self.hold_judgement(seen_at),
                    Some(false) => {
                        self.finish_replica(ended);
                        continue;
                    }
                    Some(true) => ended.blame_peer(),
                }
                // A peer's own failure goes first, or the restart for this would excuse it.
                if failures > 0 {
                    queue.push_back(ended);
                    continue;
                }
            }
            if self.has_succeeded() || self.draft.is_finished() {
                self.record_after_end(ended);
                continue;
            }
            if is_out_of_turn {
                return self.hold_judgement(seen_at);
            }
            let was_pending = seen_at.take_if(|_| is_crash);
            // The crashes that had happened by then have waited with the first.
            let has_waited = waited_since.is_some_and(|at| ended.ending.finished_at <= at);
            if shock.explains(self, &ended) {
                ended.blame_peer();
            }
            let Ending { outcome, passed_limit, started_at, .. } = ended.ending;
            let has_run = started_at.is_some() || ended.in_place;
            let must_wait = outcome == Outcome::Failed && !passed_limit && has_run && !has_waited;
            let since = was_pending.unwrap_or(self.seen.now);
            if (self.draft.record.draining && was_pending.is_none()) || self.is_excess(ended.slot) {
                self.record_stop(ended);
            } else if outcome == Outcome::Disrupted {
                self.record_disruption(ended, shock);
            } else if must_wait && self.awaits_peers(&ended, &open, since) {
                self.draft.record.settling_since = Some(since);
                self.is_judging |= !self.will_retry(&ended);
                return self.restart_ahead(&ended);
            } else {
                self.record_failure(ended);
                waited_since = was_pending.or(waited_since);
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
            // The pod of a job that another operator saw to its end is not worth a search.
            kills: if pod.has_finalizer || !self.draft.is_finished() {
                self.kill_check(pod)
            } else {
                Some(&NO_KILLS)
            },
            now: self.seen.now,
        };
        match verdict::judge(pod, &self.job.roles[role].main_container, evidence) {
            verdict @ (Verdict::Ended(_) | Verdict::AwaitsEvents(_)) => verdict,
            _ if self.is_abandoned(slot, pod) => {
                Verdict::Ended(self.ending_on_dead_node(slot, pod))
            }
            verdict => verdict,
        }
    }

    /// Whether the pod's attempt is on record, and yet it could do its replica's work: a deposed
    /// leader made it late. A rank could not, without its peers.
    pub(super) fn may_finish_late(&self, slot: Slot, pod: &PodView) -> bool {
        self.is_spent(slot, pod)
            && pod.has_finalizer
            && !self.is_finished(slot)
            && !self.is_excess(slot)
            && !self.draft.is_finished()
            && (!self.job.restarts_whole() || self.job.total_replicas() == 1)
    }

    fn new_restarts(&self, slot: Slot, pod: &'a PodView, is_alive: bool) -> Vec<Ended<'a>> {
        if self.draft.is_finished() {
            return Vec::new();
        }
        let main = &self.job.roles[slot.0].main_container;
        let (count, latest) = verdict::restarts(pod, main, is_alive, self.seen.now);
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
}

/// No kubelet has had the pod, so losing it is no attempt.
pub(super) fn never_started(pod: &PodView) -> bool {
    pod.node.is_none() && pod.phase == PodPhase::Pending
}
