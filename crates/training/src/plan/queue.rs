//! A training job as a queue sees it: its demand, and which of its pods fit its grant.

use slipway_frameworks::{Launch, Role};
use slipway_reconcile::claim::{
    self, ClaimUpdate, Demand, PodSummary, QueueTransition, Scheduling, Usage, Workload,
    WorkloadState,
};
use slipway_resources::claim::{Claim, Pods, Shape};
use slipway_resources::demand::{self, Resources};
use slipway_resources::lifecycle::Phase;
use slipway_resources::status::JobRecord;

use super::status::NextStatus;
use super::{Action, Observed, Pass, Slot, Target};
use crate::observe::PodView;

impl Pass<'_> {
    /// Settles whether the job may have pods, before any is made.
    pub(super) fn follow_queue(&mut self) {
        let (claim, queues) = (self.draft.record.claim.as_ref(), &self.seen.children.queueing);
        let update = claim::step(claim, queues, &self.workload(), self.seen.now);
        self.draft.apply_claim(update);
        // A late pod from a deposed leader.
        if self.draft.record.phase == Phase::Queued && !self.live_pods().is_empty() {
            self.drain();
        }
    }

    /// After the pods have been seen to: meters a job under no queue, and trims any grant.
    pub(super) fn fit_grant(&mut self) {
        let max_pods = |name: &str| {
            let mut pods = self.seen.busy_pods().filter(|pod| pod.role == name);
            let role = self.job.roles.iter().find(|role| role.lower_name == name);
            match role.map_or(0, |role| role.replicas) {
                _ if self.draft.is_finished() => pods.count() as u32,
                replicas if pods.all(|pod| pod.index < replicas) => replicas,
                _ => u32::MAX,
            }
        };
        let actions = &self.draft.plan.actions;
        let usage = Usage {
            creates_pods: actions.iter().any(|it| matches!(it, Action::CreatePod { .. })),
            max_pods: &max_pods,
            finished_at: self.draft.status.completion_time.as_ref().map(|time| time.0),
        };
        let (claim, queues) = (self.draft.record.claim.as_ref(), &self.seen.children.queueing);
        let update = claim::resize(claim, queues, &self.workload(), &usage, self.seen.now);
        self.draft.apply_claim(update);
    }

    fn workload(&self) -> Workload<'_> {
        let (record, scheduling) = (&self.draft.record, &self.job.policy.scheduling);
        let mut workload = without_demand(self.seen, record);
        if workload.state == WorkloadState::Active && self.has_succeeded() {
            workload.state = WorkloadState::Completing;
        }
        workload.demand = Some(Demand {
            pods: Box::new(|| self.wanted_pods()),
            pod_specs: self.job.roles.iter().map(Role::pod_spec).collect(),
            queue: scheduling.queue.as_deref(),
            priority_class: scheduling.priority_class.as_deref(),
            priority: scheduling.priority,
            deadline: self.job.policy.deadline,
        });
        let has_pod = |slot| self.pods.get(&slot).is_some_and(|pod| !self.is_spent(slot, pod));
        workload.pods = PodSummary {
            any_missing: !self.slots().all(|slot| self.is_finished(slot) || has_pod(slot)),
            scheduling: self.scheduling(),
            rejection: record.rejection.as_ref(),
            stopped_by_rejection: self.was_rejected
                && (record.draining || !self.slots().any(|slot| self.is_working(slot))),
            ..workload.pods
        };
        workload
    }

    fn scheduling(&self) -> Scheduling {
        let has_node = |slot| self.pods.get(&slot).is_some_and(|pod| pod.node.is_some());
        let unscheduled = self.slots().filter(|slot| !self.is_finished(*slot) && !has_node(*slot));
        let mut roles = Vec::from_iter(unscheduled.map(|(role, _)| role));
        roles.dedup();
        if roles.is_empty() {
            Scheduling::Complete
        } else if roles.into_iter().any(|role| self.is_in_turn(role)) {
            Scheduling::Pending
        } else {
            Scheduling::Deferred
        }
    }

    /// Every replica that has yet to finish, and every other pod that is still there.
    fn wanted_pods(&self) -> Shape {
        let is_open = |slot| !self.is_finished(slot) && !self.is_excess(slot);
        let roles = self.job.roles.iter().enumerate().map(|(position, role)| {
            let open = (0..role.replicas).filter(|index| is_open((position, *index)));
            let others = self.seen.busy_pods().filter(|pod| pod.role == role.lower_name);
            let others = others.filter(|pod| !is_open((position, pod.index)));
            let count = (open.count() + others.count()) as u32;
            (role.lower_name.clone(), Pods { count, each: self.demand_of(role) })
        });
        Shape(roles.filter(|(_, pods)| pods.count > 0).collect())
    }

    /// Of the largest pod of the role, with all that the framework and the cluster add to it.
    fn demand_of(&self, role: &Role) -> Resources {
        let mut most = Resources::new();
        for index in (0..role.replicas).take(1).chain((1..role.replicas).last()) {
            let mut pod =
                self.job.pod(role.replica(index), &Launch::default(), &self.seen.rules.options);
            let requests = claim::pod_requests(pod["spec"].take(), &self.seen.children.queueing);
            demand::raise(&mut most, &requests);
        }
        most
    }

    /// Those of the missing replicas that the grant has room for.
    pub(super) fn within_grant(&self, mut missing: Vec<Slot>) -> Vec<Slot> {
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

    /// Whether the job has no right to any pod that is still running.
    pub(super) fn must_vacate(&self) -> bool {
        let is_shut_out = |claim: &Claim| claim.queue().is_some() && claim.open_grant().is_none();
        self.draft.record.claim.as_ref().is_some_and(is_shut_out)
    }
}

/// A job that fails validation cannot start, and still gives way and lets go.
pub(super) fn follow_while_invalid(seen: &Observed, draft: &mut NextStatus) {
    let (claim, queues) = (draft.record.claim.as_ref(), &seen.children.queueing);
    let update = claim::step(claim, queues, &without_demand(seen, &draft.record), seen.now);
    if update.claim.iter().flat_map(|it| &it.grant).any(|grant| grant.closed_at.is_some()) {
        seen.busy_pods().for_each(|pod| draft.delete(Target::Pod, &pod.meta));
    }
    draft.apply_claim(update);
}

fn without_demand<'a>(seen: &Observed<'a>, record: &'a JobRecord) -> Workload<'a> {
    Workload {
        meta: &seen.view.meta,
        labels: &seen.view.labels,
        state: match record.phase {
            Phase::Queued => WorkloadState::Queued,
            Phase::Suspended => WorkloadState::Suspended,
            phase if phase.is_finished() => WorkloadState::Finished,
            _ => WorkloadState::Active,
        },
        message: &record.message,
        demand: None,
        pods: PodSummary {
            unfinished: seen.busy_pods().count(),
            terminating: seen.busy_pods().filter(|pod| pod.meta.deleting).count(),
            ..PodSummary::default()
        },
    }
}

impl Observed<'_> {
    /// The replicas' pods that take room on a node, or are about to.
    fn busy_pods(&self) -> impl Iterator<Item = &PodView> {
        self.own_pods().filter(|pod| pod.is_replica() && !pod.is_terminal())
    }
}

impl NextStatus {
    fn apply_claim(&mut self, update: ClaimUpdate) {
        self.record.claim = update.claim;
        for QueueTransition { event, phase, cause } in update.transitions {
            self.transition(event, phase, &cause.reason, cause.message);
            // As after a suspension, the pods stop and the deadline counts from the next start.
            if phase == Phase::Queued {
                self.record.draining |= self.status.start_time.take().is_some();
                self.record.launched = false;
                self.record.backoff = None;
            }
        }
        match update.wait {
            Some(cause) if cause.needs_attention() => self.trouble(&cause.reason, cause.message),
            Some(cause) => self.wait(&cause.reason, cause.message),
            None => {}
        }
        self.warnings.extend(update.warnings);
        if let Some(time) = update.requeue {
            self.has_come(time);
        }
        self.plan.most_pods = update.max_unfinished_pods.or(self.plan.most_pods);
    }
}
