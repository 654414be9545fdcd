//! A RayJob's phase, its waits, and KubeRay's fields that follow from the record.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use slipway_reconcile::{KubeEvent, journal, pod_wait};
use slipway_resources::lifecycle::{EventName, Phase, Transition, last_step};
use slipway_resources::ray::{DeploymentState, RayJobRecord, RayJobStatus, SubmissionMode};

use super::JobPlanner;
use crate::plan::Plan;
use crate::record;
use crate::render::ParsedCluster;

/// `status.slipway.reason`. Users see the variants' names, so they must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Reason {
    // Why the job is in its phase.
    Running,
    Succeeded,
    Suspended,
    Resumed,
    Disrupted,
    AppFailed,
    SubmissionFailed,
    Stopped,
    DeadlineExceeded,
    PreRunningDeadlineExceeded,
    ValidationFailed,
    PredecessorFailed,
    DependencyCycle,

    // What the job waits for.
    BackOff,
    ClusterNotFound,
    ClusterNotReady,
    ConfirmingOutcome,
    DashboardUnreachable,
    JobPending,
    NodeUnreachable,
    PodStopping,
    RequestRefused,
    Stopping,
    Submitting,
    WaitingForHistory,
    WaitingForPredecessor,
    WaitingForSubmission,
}

impl JobPlanner<'_> {
    pub(super) fn wait_for(&mut self, reason: impl ToString, message: impl AsRef<str>) {
        self.wait.get_or_insert_with(|| (reason.to_string(), message.as_ref().to_owned()));
    }

    pub(super) fn transition(
        &mut self,
        event: EventName,
        phase: Phase,
        reason: impl ToString,
        message: impl AsRef<str>,
    ) {
        let reason = reason.to_string();
        let message = journal::head(message.as_ref(), journal::MAX_MESSAGE_BYTES);
        self.plan.events.push(match event {
            EventName::Failed | EventName::Restarting | EventName::Preempted => {
                KubeEvent::warning(&reason, &message)
            }
            _ => KubeEvent::normal(&reason, &message),
        });
        self.record.phase = phase;
        self.record.reason.clone_from(&reason);
        self.record.message.clone_from(&message);
        let step = Transition { number: 0, event, phase, reason, message, time: self.now };
        journal::append(&mut self.record.transitions, step);
    }

    /// Gives the job its one outcome.
    pub(super) fn finish(&mut self, phase: Phase, reason: Reason, message: String) {
        let event =
            if phase == Phase::Succeeded { EventName::Succeeded } else { EventName::Failed };
        self.transition(event, phase, reason, message);
        self.wait = None;
        self.record.backoff = None;
        let state = match reason {
            // KubeRay calls a job that someone stopped complete, with no reason.
            Reason::Succeeded | Reason::Stopped => DeploymentState::Complete,
            Reason::ValidationFailed => DeploymentState::ValidationFailed,
            _ => DeploymentState::Failed,
        };
        let status = &mut self.plan.status;
        status.job_deployment_status = state.to_string();
        status.reason =
            if state == DeploymentState::Complete { String::new() } else { reason.to_string() };
        status.message.clone_from(&self.record.message);
        status.end_time = Some(Time(self.now));
    }

    pub(super) fn into_plan(mut self) -> Plan<RayJobStatus> {
        self.copy_cluster_status();
        let wait = self.wait.take();
        if self.record.phase.is_finished() {
            // The outcome keeps its reason, and what the clean-up waits for follows its message.
            let outcome = self.record.transitions.last().map(|step| step.message.clone());
            let parts = outcome.into_iter().chain(wait.map(|(_, message)| message));
            self.record.message = Vec::from_iter(parts).join(" ");
        } else {
            // Until Ray has answered, the status goes on saying what it did.
            let is_known = self.run().is_none() || self.poll().is_some();
            let last =
                last_step(&self.record.transitions).filter(|it| is_known && !it.message.is_empty());
            let cause = last.map(|step| (step.reason.clone(), step.message.clone()));
            if let Some((reason, message)) = wait.or(cause) {
                self.record.reason = reason;
                self.record.message = journal::head(&message, journal::MAX_MESSAGE_BYTES);
            }
            self.set_upstream_fields();
        }
        self.trace_wait();
        let status = &mut self.plan.status;
        if self.record.run.as_ref().is_none_or(|run| run.has_ended) {
            status.job_status_check_failure_start_time = None;
        }
        status.succeeded.get_or_insert(0);
        status.failed.get_or_insert(0);
        status.observed_generation = self.job.generation;
        status.slipway = Some(self.record);
        self.plan
    }

    fn trace_wait(&mut self) {
        let problem = record::pod_problem(self.unfinished_pods());
        let RayJobRecord { transitions, blocked_since, phase, reason, message, .. } =
            &mut self.record;
        let needs_person = [Reason::ClusterNotFound, Reason::RequestRefused]
            .iter()
            .any(|it| *reason == it.to_string());
        let wait = needs_person
            .then_some((&**reason, &**message))
            .or(problem)
            .filter(|_| !phase.is_held());
        let due = pod_wait::trace(transitions, blocked_since, *phase, wait, self.now);
        due.into_iter().for_each(|time| self.plan.requeue_at(time));
    }

    fn copy_cluster_status(&mut self) {
        let Some(cluster) = self.cluster() else { return };
        // A finished job must not be written again whenever a cluster that it shared changes.
        if self.run().is_some() || self.own_cluster().is_some() {
            self.plan.status.ray_cluster_status = cluster.status.clone();
            self.plan.status.ray_cluster_status.slipway = None;
        }
        if let Some(parsed) = ParsedCluster::read(&cluster.object).filter(|_| self.run().is_some())
        {
            self.plan.status.dashboard_url = parsed.dashboard_address(&self.observed.rules.domain);
        }
    }

    fn set_upstream_fields(&mut self) {
        let is_held = self.record.phase.is_held();
        let state = match &self.record.run {
            None if self.record.phase == Phase::Suspended => Some(DeploymentState::Suspended),
            None if self.record.phase == Phase::Restarting => Some(DeploymentState::Retrying),
            None => None,
            Some(_) if is_held => Some(DeploymentState::Suspending),
            Some(run) if run.has_ended => Some(DeploymentState::Retrying),
            Some(run) if run.head.is_some() => Some(DeploymentState::Running),
            Some(run) if run.is_adopted => self.plan.status.deployment_state(),
            Some(run) if run.mode == SubmissionMode::InteractiveMode && self.is_cluster_ready() => {
                Some(DeploymentState::Waiting)
            }
            Some(_) => Some(DeploymentState::Initializing),
        };
        let is_idle = self.run().is_none();
        let status = &mut self.plan.status;
        match &self.record.run {
            Some(run) => {
                status.job_id.clone_from(&run.id);
                status.ray_cluster_name.clone_from(&run.cluster);
            }
            None => clear_attempt(status),
        }
        status.start_time.take_if(|_| is_held && is_idle);
        status.job_deployment_status = state.map(|state| state.to_string()).unwrap_or_default();
        status.reason.clear();
        status.message.clone_from(&self.record.message);
    }
}

/// Clears the fields that describe one attempt.
pub(super) fn clear_attempt(status: &mut RayJobStatus) {
    let RayJobStatus { start_time, succeeded, failed, conditions, .. } = std::mem::take(status);
    *status = RayJobStatus { start_time, succeeded, failed, conditions, ..Default::default() };
}
