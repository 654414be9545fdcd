//! Holding a grant: keeping within it, keeping it no larger than needed, and using it in time.

use jiff::SignedDuration;
use slipway_reconcile::QueueView;
use slipway_resources::claim::{Cause, Claim, Grant, Shape};
use slipway_resources::lifecycle::EventName;
use slipway_resources::queue::Placement;
use slipway_resources::time::Saturating;

use crate::plan::failures::POD_REJECTED;
use crate::plan::{Action, Pass, Slot};

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_hours(1);
/// A rejection may be a race for a node's last room, so a few go by first.
const MAX_REJECTIONS: u32 = 3;
/// An ended job's pods mostly end soon after it, and each new size is a new entry in the ledger.
const LEFTOVER_PAUSE: SignedDuration = SignedDuration::from_secs(5);

impl Pass<'_> {
    /// Holds `pods` without asking, because they already run or need nobody's leave.
    pub(super) fn adopt(&self, claim: &mut Claim, queue: Option<&QueueView>, pods: Shape) {
        let likely = || {
            let flavors = queue?.spec.flavors_for(&pods.total(), &self.node_selector());
            // Only the name: the job's pods were placed without the flavor's labels.
            Some(Placement { name: (*flavors.first()?)?.name.clone(), ..Placement::default() })
        };
        let flavor = claim.grant.as_ref().and_then(|grant| grant.flavor.clone()).or_else(likely);
        let queue = queue.map(|queue| queue.meta.name.clone());
        let grant = Grant { queue, flavor, pods, ..Grant::default() };
        claim.replace(grant, self.draft.instant(), self.seen.view.meta.version);
    }

    /// Moves a running job when its queue ceases to cover it, or one comes to.
    pub(super) fn follow_coverage(&mut self, claim: &mut Claim) {
        let coverage = &self.seen.children.queueing.coverage;
        let Some(grant) = claim.open_grant() else { return };
        let is_at_home = match &grant.queue {
            Some(queue) => coverage.get(queue).is_some(),
            None => !self.seen.is_covered(),
        };
        if is_at_home {
            return;
        }
        if self.seen.busy_pods().next().is_none() {
            return self.draft.give_back(self.seen, claim);
        }
        let (queue, pods) = (self.chosen_queue().ok().flatten(), grant.pods.clone());
        self.adopt(claim, queue.or(coverage.default_queue()), pods);
    }

    /// Gives up a grant whose pods the kubelets keep rejecting, unless other replicas work on.
    pub(super) fn mind_rejections(&mut self, claim: &mut Claim) {
        let Some(rejection) = self.draft.record.rejection.as_ref().filter(|_| self.was_rejected)
        else {
            return;
        };
        let is_idle = self.draft.record.draining || !self.slots().any(|slot| self.is_working(slot));
        if let Some(extra) = rejection.count.checked_sub(MAX_REJECTIONS).filter(|_| is_idle) {
            let message = format!("The job gave its grant back. {}", rejection.message);
            self.stand_back(claim, extra, &Cause::new(POD_REJECTED, message));
        }
    }

    /// Goes back to the queue, for a pause that doubles with each earlier time.
    fn stand_back(&mut self, claim: &mut Claim, times: u32, cause: &Cause) {
        let now = self.draft.instant();
        claim.not_before = Some(now + (FIRST_PAUSE * (1 << times.min(10))).min(LONGEST_PAUSE));
        claim.close(now);
        self.draft.requeue(EventName::Queued, cause);
    }

    /// Gives up a grant whose pods find no nodes, so that it does not sit on quota.
    pub(super) fn mind_start(&mut self, claim: &mut Claim, queue: &QueueView) {
        let Some(grant) = claim.grant.as_mut().filter(|it| it.closed_at.is_none()) else { return };
        let Some(deadline) = grant.schedule_by else { return };
        let is_placed = |slot: &Slot| {
            self.is_finished(*slot) || self.pods.get(slot).is_some_and(|pod| pod.node.is_some())
        };
        let mut unplaced = Vec::from_iter(self.slots().filter(|slot| !is_placed(slot)));
        unplaced.dedup_by_key(|(role, _)| *role);
        let (now, timeout) = (self.draft.instant(), queue.spec.start_timeout());
        if unplaced.is_empty() {
            (grant.schedule_by, claim.false_starts) = (None, 0);
        } else if !unplaced.iter().any(|(role, _)| self.is_in_turn(*role)) {
            // The rest start after pods that have nodes, and may be slow to pull an image.
            if self.draft.has_come(deadline.minus(timeout / 2)) {
                grant.schedule_by = Some(now.plus(timeout));
                self.draft.has_come(now.plus(timeout / 2));
            }
        } else if self.draft.has_come(deadline) {
            let message = format!(
                "The job gave its grant back, since its pods were not all scheduled in {} seconds. {}",
                timeout.as_secs(),
                self.draft.record.message
            );
            self.stand_back(claim, claim.false_starts, &Cause::new("StartTimeout", message));
            claim.false_starts = claim.false_starts.saturating_add(1);
        }
    }

    /// Those of the missing replicas that the grant has room for.
    pub(in crate::plan) fn within_grant(&self, mut missing: Vec<Slot>) -> Vec<Slot> {
        let grant = self.draft.record.claim.as_ref().and_then(Claim::open_grant);
        let Some(grant) = grant.filter(|it| it.queue.is_some() && !missing.is_empty()) else {
            return missing;
        };
        let room = self.job.roles.iter().map(|role| {
            let name = &role.lower_name;
            let busy = self.seen.busy_pods().filter(|pod| pod.role == *name).count();
            let granted =
                grant.pods.0.get(name).filter(|_| grant.pods.suits(name, &self.demand_of(role)));
            granted.map_or(0, |pods| pods.count as usize).saturating_sub(busy)
        });
        let mut room = Vec::from_iter(room);
        missing.retain(|slot| {
            // The pod that is leaving keeps the place for its successor.
            self.pods.get(slot).is_some_and(|pod| !pod.is_terminal())
                || room[slot.0].checked_sub(1).map(|left| room[slot.0] = left).is_some()
        });
        missing
    }

    /// After the pods have been seen to: meters a job under no queue, and trims any grant.
    pub(in crate::plan) fn fit_grant(&mut self) {
        let mut claim = self.draft.record.claim.take().unwrap_or_default();
        let creates =
            self.draft.plan.actions.iter().any(|it| matches!(it, Action::CreatePod { .. }));
        let is_metered = !self.seen.is_covered() && self.may_launch();
        if is_metered && claim.grant.is_none() {
            if creates || self.seen.busy_pods().next().is_some() {
                self.adopt(&mut claim, None, self.wanted_pods());
            }
        } else if let Some(grant) = claim.open_grant().cloned() {
            let larger = (is_metered && creates).then(|| self.larger_than(&grant.pods)).flatten();
            if let Some(pods) = larger.or_else(|| self.smaller_than(&grant)) {
                self.draft.plan.most_pods =
                    grant.queue.is_some().then(|| self.seen.busy_pods().count());
                let (now, version) = (self.draft.instant(), self.seen.view.meta.version);
                claim.replace(Grant { pods, ..grant }, now, version);
            }
        }
        self.draft.record.claim = Some(claim).filter(|claim| *claim != Claim::default());
    }

    /// What is left once a role has shrunk, or the job has ended and left some pods running.
    fn smaller_than(&mut self, grant: &Grant) -> Option<Shape> {
        let mut pods = grant.pods.clone();
        for (name, granted) in &mut pods.0 {
            let busy = || self.seen.busy_pods().filter(|pod| pod.role == *name);
            let role = self.job.roles.iter().find(|role| role.lower_name == *name);
            let replicas = role.map_or(0, |role| role.replicas);
            if self.draft.is_finished() {
                granted.count = granted.count.min(busy().count() as u32);
            } else if replicas < granted.count && busy().all(|pod| pod.index < replicas) {
                granted.count = replicas;
            }
        }
        let ended = self.draft.status.completion_time.as_ref().map(|time| time.0.max(grant.since));
        let is_due = pods != grant.pods
            && ended.is_none_or(|at| self.draft.has_come(at.plus(LEFTOVER_PAUSE)));
        is_due.then_some(pods)
    }
}
