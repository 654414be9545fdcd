//! The decisions for reconcilers. Each is resent, with back-off, until the job's report shows it.

use jiff::{SignedDuration, Timestamp};
use slipway_messages::internal::{Decision, Verdict};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::queue::QueueState;
use slipway_store::LedgerEntry;

use super::QuotaCache;
use super::budgets::budget_spent_cause;
use super::job::Job;
use crate::schedule::{QueueSnapshot, SortKey};

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(2);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(16);

pub struct SentDecision {
    answer: (u64, Verdict),
    at: Timestamp,
    pause: SignedDuration,
}

impl QuotaCache {
    /// The decisions to send now.
    pub fn take_decisions(&mut self, now: Timestamp) -> Vec<Decision> {
        assert!(self.unsaved.is_empty(), "a grant is in the ledger before it is published");
        let mut decisions = Vec::new();
        if !self.is_synced() {
            return decisions;
        }
        for uid in std::mem::take(&mut self.dirty_jobs) {
            let answer = self.jobs.get(&uid).and_then(|job| self.answer(job));
            let (Some(answer), Some(job)) = (answer, self.jobs.get_mut(&uid)) else { continue };
            let pause = match job.sent.as_ref().filter(|sent| sent.answer == answer) {
                Some(sent) if now < sent.at + sent.pause => continue,
                Some(sent) => (sent.pause * 2).min(LONGEST_PAUSE),
                None => FIRST_PAUSE,
            };
            let (number, verdict) = answer.clone();
            job.sent = Some(SentDecision { answer, at: now, pause });
            decisions.push(Decision { object: job.identity.clone(), number, verdict });
        }
        decisions
    }

    fn answer(&self, job: &Job) -> Option<(u64, Verdict)> {
        let held = job.claim.open_grant().filter(|_| job.gone.is_none());
        let open = held.map(|it| it.number).into_iter().chain(job.request().map(|it| it.number));
        for entry in open.filter_map(|number| job.entries.get(&number)) {
            if let Some(revocation) = &entry.revocation {
                return Some((entry.number, Verdict::Revoke(revocation.cause.clone())));
            }
        }
        let request = job.request()?;
        if let Some(entry) = job.entries.get(&request.number) {
            return Some((request.number, self.verdict_of(entry)));
        }
        let (place, key) = job.waiting_in.as_ref()?;
        let cause = self.why(self.queue(*place), key);
        (request.answer.as_ref() != Some(&cause)).then_some((request.number, Verdict::Wait(cause)))
    }

    fn verdict_of(&self, entry: &LedgerEntry) -> Verdict {
        let since = entry.started_at;
        let Some(name) = &entry.flavor else { return Verdict::Grant { flavor: None, since } };
        let place = entry.queue.as_ref().and_then(|queue| self.queue_refs.get(queue));
        let flavors = place.into_iter().flat_map(|place| &self.queue(*place).object.spec.flavors);
        match flavors.map(|flavor| &flavor.placement).find(|flavor| flavor.name == *name) {
            Some(flavor) => Verdict::Grant { flavor: Some(flavor.clone()), since },
            None => Verdict::Revoke(Cause::new(
                QueueReason::FlavorRemoved,
                format!("The queue no longer has the flavor {name}."),
            )),
        }
    }

    /// Why a job waits, in words that stay true while the queue moves: they go into its status.
    pub(super) fn why(&self, queue: &QueueSnapshot, key: &SortKey) -> Cause {
        let (name, waiter) = (queue.name(), &queue.waiting[key]);
        if let Some(rejection) = self.jobs[&key.uid].rejection() {
            let message = format!("The job's request cannot be granted: {rejection}.");
            return Cause::new(QueueReason::InvalidRequest, message);
        }
        if let Some(refusal) = queue.refusal() {
            return Cause::new(
                QueueReason::QueueInvalid,
                format!("Queue {name} is not valid: {refusal}"),
            );
        }
        if let Some(never_fits) = &waiter.never_fits {
            return Cause::new(
                QueueReason::NeverFits,
                format!("The job can never fit queue {name}: {never_fits}."),
            );
        }
        if queue.state() == QueueState::Paused {
            return Cause::new(QueueReason::QueuePaused, format!("Queue {name} is paused."));
        }
        if queue.allowed_assignments(waiter).next().is_none()
            && let Some(budget) =
                waiter.assignments.iter().find_map(|it| queue.blocking_budget(waiter, it))
        {
            return budget_spent_cause(queue, budget);
        }
        if queue.cycle_state.nominated.contains(key) {
            let message = format!("The job is next in queue {name}, once other jobs have stopped.");
            return Cause::new(QueueReason::WaitingForPreemption, message);
        }
        let blocked = queue.cycle_state.blocked.as_ref().filter(|(waiter, _)| *waiter == key.uid);
        if let Some(blocker) = blocked.and_then(|(_, blocker)| self.jobs.get(blocker)) {
            let message = format!(
                "Quota is still held, because {} was told to stop and has not.",
                blocker.name_shown_to(&self.jobs[&key.uid])
            );
            return Cause::new(QueueReason::BlockedByStuckJob, message);
        }
        let message = format!(
            "Waiting for quota in queue {name}; `slipway queues {name}` shows what the job lacks, \
             its position and its estimated start."
        );
        Cause::new(QueueReason::WaitingForQuota, message)
    }
}
