//! Works out a service's phase, and what it waits for.

use jiff::SignedDuration;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::ApplicationStatus;
use slipway_resources::time::Saturating;

use super::{OwnedCluster, ServicePlanner};
use crate::observe::{ServeObservation, ServeState, config_id, own_annotation};
use crate::record::{Reason, State};

/// A service is degraded only after its dashboard has been unreachable for this long.
const UNREACHABLE_GRACE: SignedDuration = SignedDuration::from_secs(15);

impl ServicePlanner<'_> {
    /// Returns the service's state, and updates what the record holds about the active cluster.
    pub(super) fn update_health(&mut self) -> State {
        let state = match self.active.map(|active| self.update_active_health(active)) {
            Some(state) if self.pending_name.is_empty() || state.phase == Phase::Degraded => state,
            Some(_) => self.pending_state(Phase::Upgrading),
            None => self.pending_state(match self.record.phase {
                Phase::Running | Phase::Upgrading | Phase::Degraded => Phase::Degraded,
                _ => Phase::Starting,
            }),
        };
        match self.observed.refusal {
            Some(refusal) => State::new(state.phase, Reason::RequestRefused, &refusal.message),
            None => state,
        }
    }

    /// What the pending cluster waits for.
    fn pending_state(&self, phase: Phase) -> State {
        let name = &self.pending_name;
        let Some(pending) = self.pending() else {
            let message = match self.backoffs.next(self.observed.now) {
                Some(backoff) => backoff.message.clone(),
                None if self.observed.clusters.iter().any(|cluster| cluster.name() == name) => {
                    format!("Waiting for cluster {name} to be deleted, to make it again.")
                }
                None => format!("Creating cluster {name}."),
            };
            return State::new(phase, Reason::NewCluster, message);
        };
        let switching = (Reason::Switching, format!("Moving the traffic to cluster {name}."));
        let (reason, message) = self.blocker(pending).unwrap_or(switching);
        State::new(phase, reason, message)
    }

    fn update_active_health(&mut self, active: &OwnedCluster) -> State {
        let mut message = format!("Cluster {} serves every application.", active.name());
        // Unready workers are not reported, because a worker with no Serve replica stays unready.
        let cluster = &active.view.status;
        if cluster.available_worker_replicas < cluster.desired_worker_replicas
            || active.pods.iter().any(|pod| pod.problem.is_some())
        {
            message = format!("{message} {}", cluster.reason).trim_end().to_owned();
        }
        let running = State::new(Phase::Running, Reason::Serving, message);
        let config = self.config_for(active);
        let unreachable_since = self.record.unreachable_since.take();
        let Some((reason, message)) = self.blocker(active) else {
            self.record.served_config = config;
            return running;
        };
        // An adopted service has no served config yet. It is sent the config that it already runs,
        // which is not an upgrade.
        let is_adopted = self.record.served_config.is_empty();
        let is_changing = !is_adopted && self.record.served_config != config;
        let was_degraded = self.record.phase == Phase::Degraded;
        let healthy_phase = if is_changing { Phase::Upgrading } else { Phase::Running };
        let phase = match reason {
            Reason::AwaitingDashboard if was_degraded => {
                self.record.unreachable_since = unreachable_since;
                Phase::Degraded
            }
            Reason::DashboardUnreachable => {
                let since = unreachable_since.unwrap_or(self.observed.now);
                self.record.unreachable_since = Some(since);
                let deadline = since.plus(UNREACHABLE_GRACE);
                if was_degraded || active.endpoints() == 0 || deadline <= self.observed.now {
                    return State::new(Phase::Degraded, reason, message);
                }
                self.plan.requeue_at(deadline);
                healthy_phase
            }
            _ if was_degraded || active.endpoints() == 0 => Phase::Degraded,
            Reason::AwaitingDashboard if !is_changing => return running,
            Reason::AwaitingDashboard => Phase::Upgrading,
            Reason::Deploying if is_changing || is_adopted => healthy_phase,
            _ => Phase::Degraded,
        };
        State::new(phase, reason, message)
    }

    /// The id of the config that the cluster should run. A cluster that is being replaced keeps its
    /// old config.
    fn config_for(&self, cluster: &OwnedCluster) -> String {
        let is_target = self.pending_name.is_empty() || self.pending_name == cluster.name();
        if is_target { config_id(self.desired_config()) } else { cluster.config_id() }
    }

    /// Why a cluster does not serve all the applications of its config. Traffic moves to a cluster
    /// only when this returns `None`.
    pub(super) fn blocker(&self, cluster: &OwnedCluster) -> Option<(Reason, String)> {
        let found = |reason, message: &str| {
            Some((reason, format!("Cluster {}: {message}", cluster.name()).trim_end().into()))
        };
        // The cluster's reason describes pods that cannot be created, scheduled or started.
        let pods = &cluster.view.status.reason;
        if !cluster.head().is_some_and(|head| head.is_ready()) {
            let why = if pods.is_empty() { "Waiting for the head." } else { pods };
            return found(Reason::HeadNotReady, why);
        }
        let accepted = cluster.object().annotation(own_annotation::ACCEPTED).unwrap_or_default();
        let observation = cluster.observation().filter(|it| {
            it.config_id == self.config_for(cluster)
                && (it.state != ServeState::Current || it.config_id == accepted)
        });
        let Some(ServeObservation { state, applications, .. }) = observation else {
            return found(Reason::AwaitingDashboard, "Waiting for Ray to take the Serve config.");
        };
        let with_status = |is: fn(&str) -> bool| applications.iter().find(|(_, it)| is(&it.status));
        match state {
            ServeState::Unreachable(why) => found(Reason::DashboardUnreachable, why),
            ServeState::Rejected(why) => {
                found(Reason::ServeConfigRejected, &format!("Ray rejected the Serve config: {why}"))
            }
            ServeState::NoReplicas(which) => found(Reason::NoReplicas, &format!("{which} {pods}")),
            ServeState::Outdated => {
                found(Reason::Deploying, "Ray does not run the Serve config yet.")
            }
            ServeState::Current => {
                if let Some(failed) = with_status(has_failed) {
                    found(Reason::ApplicationFailed, &format!("{} {pods}", describe(failed)))
                } else if let Some(waiting) = with_status(|status| status != "RUNNING") {
                    found(Reason::Deploying, &format!("{} {pods}", describe(waiting)))
                } else if cluster.endpoints() == 0 {
                    let why = format!("No pod is ready for requests. {pods}");
                    found(Reason::ZeroServeEndpoints, &why)
                } else {
                    None
                }
            }
        }
    }
}

fn has_failed(application_status: &str) -> bool {
    matches!(application_status, "DEPLOY_FAILED" | "UNHEALTHY")
}

fn describe((name, application): (&String, &ApplicationStatus)) -> String {
    let deployments =
        application.serve_deployment_statuses.values().filter(|it| it.status != "HEALTHY");
    let mut messages = deployments.map(|it| &it.message).chain([&application.message]);
    let detail = messages.find(|message| !message.is_empty()).map_or("", |message| message.trim());
    let status = &application.status;
    // A traceback is the program's output, which must not reach events and Notifications.
    if has_failed(status) || detail.contains('\n') {
        return format!("Application {name} is {status}; see applicationStatuses.");
    }
    format!("Application {name} is {status}. {detail}").trim_end().to_owned()
}
