//! Works out a service's phase, and what it waits for.

use jiff::SignedDuration;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::ApplicationStatus;
use slipway_resources::time::Saturating;

use super::{OwnedCluster, ServicePlanner};
use crate::observe::{ServeState, config_id, own_annotation};
use crate::record::{Reason, State};

/// A service is degraded only after its dashboard has been unreachable for this long.
const UNREACHABLE_GRACE: SignedDuration = SignedDuration::from_secs(15);

/// Why a cluster does not serve all the applications of its config.
pub struct Blocker {
    reason: Reason,
    message: String,
}

impl Blocker {
    fn during(self, phase: Phase) -> State {
        State::new(phase, self.reason, self.message)
    }
}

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
        match self.blocker(pending) {
            Some(blocker) => blocker.during(phase),
            None => State::new(
                phase,
                Reason::Switching,
                format!("Moving the traffic to cluster {name}."),
            ),
        }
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
        let Some(blocker) = self.blocker(active) else {
            self.record.served_config = config;
            return running;
        };
        // An adopted service has no served config yet. It is sent the config that it already runs,
        // which is not an upgrade.
        let is_adopted = self.record.served_config.is_empty();
        let is_changing = !is_adopted && self.record.served_config != config;
        let was_degraded = self.record.phase == Phase::Degraded;
        let healthy_phase = if is_changing { Phase::Upgrading } else { Phase::Running };
        match blocker.reason {
            Reason::AwaitingDashboard if was_degraded => {
                self.record.unreachable_since = unreachable_since;
                blocker.during(Phase::Degraded)
            }
            Reason::AwaitingDashboard | Reason::Deploying if active.endpoints() == 0 => {
                blocker.during(Phase::Degraded)
            }
            Reason::AwaitingDashboard if !is_changing => running,
            Reason::AwaitingDashboard => blocker.during(Phase::Upgrading),
            Reason::Deploying if (is_changing || is_adopted) && !was_degraded => {
                blocker.during(healthy_phase)
            }
            Reason::DashboardUnreachable => {
                let since = unreachable_since.unwrap_or(self.observed.now);
                self.record.unreachable_since = Some(since);
                let deadline = since.plus(UNREACHABLE_GRACE);
                if was_degraded || active.endpoints() == 0 || deadline <= self.observed.now {
                    return blocker.during(Phase::Degraded);
                }
                self.plan.requeue_at(deadline);
                blocker.during(healthy_phase)
            }
            _ => blocker.during(Phase::Degraded),
        }
    }

    /// The id of the config that the cluster should run. A cluster that is being replaced keeps its
    /// old config.
    fn config_for(&self, cluster: &OwnedCluster) -> String {
        let is_target = self.pending_name.is_empty() || self.pending_name == cluster.name();
        if is_target { config_id(self.desired_config()) } else { cluster.config_id() }
    }

    /// Traffic moves to a cluster only when this returns `None`.
    pub(super) fn blocker(&self, cluster: &OwnedCluster) -> Option<Blocker> {
        let name = cluster.name();
        let found = |reason, message: &str| {
            Some(Blocker {
                reason,
                message: format!("Cluster {name}: {message}").trim_end().into(),
            })
        };
        // The cluster's reason describes pods that cannot be created, scheduled or started.
        let pods = &cluster.view.status.reason;
        if !cluster.head().is_some_and(|head| head.is_ready()) {
            return found(
                Reason::HeadNotReady,
                if pods.is_empty() { "Waiting for the head." } else { pods },
            );
        }
        let awaiting =
            || found(Reason::AwaitingDashboard, "Waiting for Ray to take the Serve config.");
        let Some(observation) =
            cluster.observation().filter(|it| it.config_id == self.config_for(cluster))
        else {
            return awaiting();
        };
        let applications = &observation.applications;
        let with_status = |is: fn(&str) -> bool| applications.iter().find(|(_, it)| is(&it.status));
        match &observation.state {
            ServeState::Unreachable(why) => found(Reason::DashboardUnreachable, why),
            ServeState::Rejected(why) => {
                found(Reason::ServeConfigRejected, &format!("Ray rejected the Serve config: {why}"))
            }
            ServeState::NoReplicas(which) => found(Reason::NoReplicas, &format!("{which} {pods}")),
            ServeState::Outdated => {
                found(Reason::Deploying, "Ray does not run the Serve config yet.")
            }
            ServeState::Current
                if cluster.object().annotation(own_annotation::ACCEPTED).unwrap_or_default()
                    != observation.config_id =>
            {
                awaiting()
            }
            ServeState::Current => {
                if let Some(failed) =
                    with_status(|status| matches!(status, "DEPLOY_FAILED" | "UNHEALTHY"))
                {
                    found(Reason::ApplicationFailed, &format!("{} {pods}", describe(failed)))
                } else if let Some(waiting) = with_status(|status| status != "RUNNING") {
                    found(Reason::Deploying, &format!("{} {pods}", describe(waiting)))
                } else if cluster.endpoints() == 0 {
                    found(
                        Reason::ZeroServeEndpoints,
                        &format!("No pod is ready for requests. {pods}"),
                    )
                } else {
                    None
                }
            }
        }
    }
}

fn describe((name, application): (&String, &ApplicationStatus)) -> String {
    let deployments =
        application.serve_deployment_statuses.values().filter(|it| it.status != "HEALTHY");
    let mut messages = deployments.map(|it| &it.message).chain([&application.message]);
    let detail = messages.find(|message| !message.is_empty()).map_or("", |message| message.trim());
    let status = &application.status;
    // A traceback is the program's output, which must not reach events and Notifications.
    if matches!(&**status, "DEPLOY_FAILED" | "UNHEALTHY") || detail.contains('\n') {
        return format!("Application {name} is {status}; see applicationStatuses.");
    }
    format!("Application {name} is {status}. {detail}").trim_end().to_owned()
}
