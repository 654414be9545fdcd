//! The phase of a bare RayCluster, which it keeps in `status.slipway`.

use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{RayClusterStatus, RayStatus};

use super::{ClusterPlanner, Observed, status};
use crate::plan::Plan;
use crate::record::{self, Reason, State};

const READY_MESSAGE: &str = "The head and its workers are ready.";

/// Moves a bare cluster's record to `state`.
pub fn enter(plan: &mut Plan<RayClusterStatus>, observed: &Observed, state: State) {
    let Some(record) = &mut plan.status.slipway else { return };
    if state.phase == Phase::Running {
        record.started_at.get_or_insert(observed.now);
    }
    let is_invalid = state.reason == Reason::ValidationFailed;
    // An invalid spec has an Event of its own.
    plan.events.extend(record::enter(record, state, observed.now).filter(|_| !is_invalid));
    let due = record::trace_wait(record, observed.pods.iter().map(|pod| &**pod), observed.now);
    due.into_iter().for_each(|time| plan.requeue_at(time));
}

/// The state of a cluster whose spec is not valid. The pods that it has go on running.
pub fn invalid(observed: &Observed, is_queued: bool, problems: &str) -> State {
    let phase = match observed.view.status.phase_by_conditions().0 {
        Phase::Suspended => Phase::Suspended,
        _ if observed.pods.is_empty() => Phase::Failed,
        _ if is_queued => Phase::Queued,
        _ => Phase::Degraded,
    };
    State::new(phase, Reason::ValidationFailed, problems)
}

impl ClusterPlanner<'_> {
    /// The state that follows from the rest of the planned status.
    pub(super) fn state(&self, suspends: bool) -> State {
        let status = &self.plan.status;
        let is_head_reachable = status.holds("HeadPodReady") && self.service_wait().is_none();
        let reason = match suspends {
            true if self.observed.pods.is_empty() => Reason::SuspendComplete,
            true => Reason::SuspendInProgress,
            _ if self.memory.refusal.is_some() => Reason::RequestRefused,
            _ if !is_head_reachable => Reason::HeadNotReady,
            _ if status.ready_worker_replicas < status.desired_worker_replicas => {
                Reason::WorkersNotReady
            }
            _ => return State::new(Phase::Running, Reason::Ready, READY_MESSAGE),
        };
        let phase = if suspends {
            Phase::Suspended
        } else if !status.holds(status::PROVISIONED) {
            Phase::Starting
        } else if !is_head_reachable || self.workers_are_stuck() {
            Phase::Degraded
        } else {
            Phase::Running
        };
        match self.queue_wait.clone().filter(|_| self.withheld.as_ref() == Some(&status.reason)) {
            Some(cause) => State::waiting(phase, cause),
            None => State::new(phase, reason, &status.reason),
        }
    }

    /// Whether a worker has failed, or cannot be created or started. Workers that are starting
    /// normally do not count, or every scale-up would degrade the cluster.
    fn workers_are_stuck(&self) -> bool {
        let status = &self.plan.status;
        let mut unready = self.pods().filter(|pod| !pod.meta.deleting && !pod.is_ready());
        status.ready_worker_replicas < status.desired_worker_replicas
            && (self.memory.refusal.is_some()
                || self.memory.backoffs.next(self.observed.now).is_some()
                || unready.any(|pod| pod.problem.is_some() || pod.ended.is_some()))
    }
}
