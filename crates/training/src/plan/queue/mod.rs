//! The job's place in its queue: no pod without a grant, and no grant let go while a pod remains.
//!
//! A job under no queue holds a grant too, which it gives itself, so that it is metered.

mod demand;
mod grant;
mod request;

use jiff::Timestamp;
use slipway_messages::internal::Verdict;
use slipway_resources::claim::{Cause, Claim};
use slipway_resources::lifecycle::{EventName, Phase};

use super::draft::Draft;
use super::{Observed, Pass, Target};
use crate::observe::PodView;

impl Pass<'_> {
    /// Settles whether the job may have pods, before any is made.
    pub(super) fn follow_queue(&mut self) {
        let is_new = self.draft.record.claim.is_none();
        let mut claim = self.draft.record.claim.take().unwrap_or_default();
        heed_revocation(self.seen, self.draft, &mut claim);
        if self.draft.record.phase == Phase::Suspended {
            claim.close(self.draft.instant());
        }
        self.follow_coverage(&mut claim);
        release(self.seen, self.draft, &mut claim);
        if self.wants_to_run() {
            self.seek_grant(&mut claim, is_new);
        } else {
            claim.request = None;
        }
        self.draft.record.claim = Some(claim).filter(|claim| *claim != Claim::default());
        // A late pod from a deposed leader.
        if self.draft.record.phase == Phase::Queued && !self.live_pods().is_empty() {
            self.drain();
        }
    }

    fn wants_to_run(&self) -> bool {
        self.may_launch() || self.draft.record.phase == Phase::Queued
    }

    /// Whether the job has no right to any pod that is still running.
    pub(super) fn must_vacate(&self) -> bool {
        let is_shut_out = |claim: &Claim| claim.queue().is_some() && claim.open_grant().is_none();
        self.draft.record.claim.as_ref().is_some_and(is_shut_out)
    }
}

/// A job that fails validation cannot start, and still gives way and lets go.
pub(super) fn follow_while_invalid(seen: &Observed, draft: &mut Draft) {
    let Some(mut claim) = draft.record.claim.take() else { return };
    heed_revocation(seen, draft, &mut claim);
    claim.request = None;
    if claim.open_grant().is_some() && seen.busy_pods().next().is_none() {
        claim.close(draft.instant());
    }
    release(seen, draft, &mut claim);
    if claim.grant.as_ref().is_some_and(|grant| grant.closed_at.is_some()) {
        seen.busy_pods().for_each(|pod| draft.delete(Target::Pod, &pod.meta));
    }
    draft.record.claim = Some(claim);
}

fn heed_revocation(seen: &Observed, draft: &mut Draft, claim: &mut Claim) {
    let Some(decision) = &seen.children.queueing.decision else { return };
    let Verdict::Revoke(cause) = &decision.verdict else { return };
    claim.request.take_if(|request| request.number == decision.number);
    if claim.open_grant().is_some_and(|grant| grant.number == decision.number) {
        claim.close(draft.instant());
        if !draft.is_finished() && draft.record.phase != Phase::Suspended {
            draft.requeue(EventName::Preempted, cause);
        }
    }
}

/// Gives the grant back once it is of no more use and its pods are gone or finished.
fn release(seen: &Observed, draft: &mut Draft, claim: &mut Claim) {
    let is_over =
        claim.grant.as_ref().is_some_and(|it| it.closed_at.is_some() || draft.is_finished());
    if is_over && seen.busy_pods().next().is_none() {
        draft.give_back(seen, claim);
    }
}

impl Observed<'_> {
    /// The replicas' pods that take room on a node, or are about to.
    fn busy_pods(&self) -> impl Iterator<Item = &PodView> {
        self.own_pods().filter(|pod| pod.is_replica() && !pod.is_terminal())
    }

    pub(super) fn is_covered(&self) -> bool {
        self.children.queueing.coverage.default_queue().is_some()
    }
}

impl Draft {
    /// In milliseconds, which the ledger keeps exactly.
    fn instant(&self) -> Timestamp {
        Timestamp::from_millisecond(self.now.as_millisecond()).unwrap_or(self.now)
    }

    /// As after a suspension, the pods stop and the deadline will count from the next start.
    fn requeue(&mut self, event: EventName, cause: &Cause) {
        let has_started = self.status.start_time.take().is_some();
        self.transition(event, Phase::Queued, &cause.reason, cause.message.clone());
        self.record.draining |= has_started;
        (self.record.launched, self.record.backoff) = (false, None);
    }

    fn give_back(&mut self, seen: &Observed, claim: &mut Claim) {
        if seen.is_covered() {
            self.plan.most_pods = Some(0);
        }
        claim.give_back(self.instant());
    }
}
