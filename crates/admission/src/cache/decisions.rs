//! The decisions for reconcilers. Each is resent, with back-off, until the job's report shows it.

use jiff::{SignedDuration, Timestamp};
use slipway_messages::internal::{Decision, Verdict};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::queue::QueueState;
use slipway_resources::time::backoff;
use slipway_store::LedgerEntry;

use super::QuotaCache;
use super::budgets::budget_spent_cause;
use super::job::Job;
use crate::schedule::{QueueSnapshot, SortKey};

const FIRST_DELAY: SignedDuration = SignedDuration::from_secs(2);
const MAX_DELAY: SignedDuration = SignedDuration::from_secs(16);

pub struct SentDecision {
    number: u64,
    verdict: Verdict,
    at: Timestamp,
    /// How often it has been sent.
    count: u32,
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
            let pending = self.jobs.get(&uid).and_then(|job| self.pending_verdict(job));
            let (Some((number, verdict)), Some(job)) = (pending, self.jobs.get_mut(&uid)) else {
                continue;
            };
            let earlier =
                job.sent.as_ref().filter(|it| it.number == number && it.verdict == verdict);
            if earlier.is_some_and(|it| now < it.at + backoff(FIRST_DELAY, MAX_DELAY, it.count)) {
                continue;
            }
            let count = earlier.map_or(1, |it| it.count.saturating_add(1));
            job.sent = Some(SentDecision { number, verdict: verdict.clone(), at: now, count });
            decisions.push(Decision { object: job.identity.clone(), number, verdict });
        }
        decisions
    }

    /// The verdict that the job's claim does not show yet, with the number that it answers.
    fn pending_verdict(&self, job: &Job) -> Option<(u64, Verdict)> {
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
        let (queue_ref, key) = job.waiting_in.as_ref()?;
        let queue = self.queue(*queue_ref);
        let cause = self.wait_cause(queue, key, || {
            let name = queue.name();
            format!(
                "Waiting for quota in queue {name}; `slipway queues {name}` shows what the job \
                 lacks, its position and its estimated start."
            )
        });
        (request.answer.as_ref() != Some(&cause)).then_some((request.number, Verdict::Wait(cause)))
    }

    fn verdict_of(&self, entry: &LedgerEntry) -> Verdict {
        let since = entry.started_at;
        let Some(name) = &entry.flavor else { return Verdict::Grant { flavor: None, since } };
        let queue_ref = entry.queue.as_ref().and_then(|queue| self.queue_refs.get(queue));
        let flavors =
            queue_ref.into_iter().flat_map(|queue_ref| &self.queue(*queue_ref).object.spec.flavors);
        match flavors.map(|flavor| &flavor.placement).find(|flavor| flavor.name == *name) {
            Some(flavor) => Verdict::Grant { flavor: Some(flavor.clone()), since },
            None => Verdict::Revoke(Cause::new(
                QueueReason::FlavorRemoved,
                format!("The queue no longer has the flavor {name}."),
            )),
        }
    }

    /// Why a job waits. This goes into the job's status, so it must not change as the queue moves.
    /// `quota_message` gives the message for an ordinary wait for quota.
    pub(super) fn wait_cause(
        &self,
        queue: &QueueSnapshot,
        key: &SortKey,
        quota_message: impl FnOnce() -> String,
    ) -> Cause {
        use QueueReason::*;
        let name = queue.name();
        let job = &self.jobs[&key.uid];
        let waiter = &queue.waiting[key];
        let blocked = queue.cycle_state.blocked.as_ref().filter(|it| it.waiter == key.uid);
        if let Some(why) = job.rejection() {
            Cause::new(InvalidRequest, format!("The job's request cannot be granted: {why}."))
        } else if let Some(why) = queue.refusal() {
            Cause::new(QueueInvalid, format!("Queue {name} is not valid: {why}"))
        } else if let Some(why) = &waiter.never_fits {
            Cause::new(NeverFits, format!("The job can never fit queue {name}: {why}."))
        } else if queue.state() == QueueState::Paused {
            Cause::new(QueuePaused, format!("Queue {name} is paused."))
        } else if queue.allowed_assignments(waiter).next().is_none()
            && let Some(budget) =
                waiter.assignments.iter().find_map(|it| queue.blocking_budget(waiter, it))
        {
            budget_spent_cause(queue, budget)
        } else if queue.cycle_state.nominated.contains(key) {
            let message = format!("The job is next in queue {name}, once other jobs have stopped.");
            Cause::new(WaitingForPreemption, message)
        } else if let Some(stuck) = blocked.and_then(|it| self.jobs.get(&it.stuck_job)) {
            let stuck = stuck.name_shown_to(job);
            let message =
                format!("Quota is still held, because {stuck} was told to stop and has not.");
            Cause::new(BlockedByStuckJob, message)
        } else {
            Cause::new(WaitingForQuota, quota_message())
        }
    }
}
