//! Says where a service stands, and what it waits for.

use jiff::SignedDuration;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::ApplicationStatus;

use super::{OwnedCluster, ServicePlanner};
use crate::observe::{ServeState, config_id, own_annotation};
use crate::record::State;

/// A dashboard that is only busy for a moment is no outage.
const UNREACHABLE_GRACE: SignedDuration = SignedDuration::from_secs(15);

/// What keeps a cluster from serving its config in full.
pub struct Blocker {
    kind: BlockerKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BlockerKind {
    HeadNotReady,
    /// Ray has not been asked since the head, the config or this process changed.
    AwaitingDashboard,
    DashboardUnreachable,
    ServeConfigRejected,
    ApplicationFailed,
    Deploying,
    NoReplicas,
    ZeroServeEndpoints,
}

/// The reasons that call for someone to look.
pub const ALARMS: &[&str] = &["DashboardUnreachable", "ApplicationFailed"];

impl Blocker {
    fn during(self, phase: Phase) -> State {
        State::new(phase, &format!("{:?}", self.kind), self.message)
    }
}

impl ServicePlanner<'_> {
    pub(super) fn state(&mut self) -> State {
        let upgrade = (!self.pending_name.is_empty()).then(|| self.upgrade());
        let mut state = match (self.active.map(|active| self.serving(active)), upgrade) {
            (Some(serving), None) => serving,
            (Some(serving), Some(_)) if serving.phase == Phase::Degraded => serving,
            (Some(_), Some(upgrade)) => upgrade,
            (None, upgrade) => {
                let has_served = matches!(
                    self.record.phase,
                    Phase::Running | Phase::Upgrading | Phase::Degraded
                );
                let phase = if has_served { Phase::Degraded } else { Phase::Starting };
                State { phase, ..upgrade.unwrap_or_else(|| State::new(phase, "", "")) }
            }
        };
        if let Some(refusal) = self.observed.refusal {
            state = State::new(state.phase, "RequestRefused", refusal);
        }
        state
    }

    fn upgrade(&self) -> State {
        let name = &self.pending_name;
        match self.pending().map(|pending| self.blocker(pending)) {
            None => {
                let message = match self.backoffs.next(self.observed.now) {
                    Some(backoff) => backoff.message.clone(),
                    None if self.observed.clusters.iter().any(|cluster| cluster.name() == name) => {
                        format!("Waiting for cluster {name} to be deleted, to make it again.")
                    }
                    None => format!("Creating cluster {name}."),
                };
                State::new(Phase::Upgrading, "NewCluster", message)
            }
            Some(Some(blocker)) => blocker.during(Phase::Upgrading),
            Some(None) => State::new(
                Phase::Upgrading,
                "Switching",
                format!("Moving the traffic to cluster {name}."),
            ),
        }
    }

    fn serving(&mut self, active: &OwnedCluster) -> State {
        let mut message = format!("Cluster {} serves every application.", active.name());
        // A worker that is only unready may just have no Serve replica.
        let cluster = &active.view.status;
        if cluster.available_worker_replicas < cluster.desired_worker_replicas
            || active.pods.iter().any(|pod| pod.problem.is_some())
        {
            message = format!("{message} {}", cluster.reason).trim_end().to_owned();
        }
        let running = State::new(Phase::Running, "Serving", message);
        let config = self.config_for(active);
        let silent_since = self.record.unreachable_since.take();
        let Some(blocker) = self.blocker(active) else {
            self.record.served_config = config;
            return running;
        };
        // An adopted service is sent the config that it already has.
        let is_adopted = self.record.served_config.is_empty();
        let is_changing = !is_adopted && self.record.served_config != config;
        let was_degraded = self.record.phase == Phase::Degraded;
        let untroubled = if is_changing { Phase::Upgrading } else { Phase::Running };
        match blocker.kind {
            BlockerKind::AwaitingDashboard if was_degraded => {
                self.record.unreachable_since = silent_since;
                blocker.during(Phase::Degraded)
            }
            BlockerKind::AwaitingDashboard | BlockerKind::Deploying if active.endpoints() == 0 => {
                blocker.during(Phase::Degraded)
            }
            BlockerKind::AwaitingDashboard if !is_changing => running,
            BlockerKind::AwaitingDashboard => blocker.during(Phase::Upgrading),
            BlockerKind::Deploying if (is_changing || is_adopted) && !was_degraded => {
                blocker.during(untroubled)
            }
            BlockerKind::DashboardUnreachable => {
                let since = *self
                    .record
                    .unreachable_since
                    .insert(silent_since.unwrap_or(self.observed.now));
                let is_outage = was_degraded
                    || active.endpoints() == 0
                    || self.plan.has_passed(since, UNREACHABLE_GRACE, self.observed.now);
                blocker.during(if is_outage { Phase::Degraded } else { untroubled })
            }
            _ => blocker.during(Phase::Degraded),
        }
    }

    /// The id of the config that the cluster should run. One that is being replaced keeps its own.
    fn config_for(&self, cluster: &OwnedCluster) -> String {
        let is_target = self.pending_name.is_empty() || self.pending_name == cluster.name();
        if is_target { config_id(self.wanted_config()) } else { cluster.config_id() }
    }

    /// Traffic moves to a cluster only when this finds nothing.
    pub(super) fn blocker(&self, cluster: &OwnedCluster) -> Option<Blocker> {
        let name = cluster.name();
        let found = |kind, message: &str| {
            Some(Blocker { kind, message: format!("Cluster {name}: {message}").trim_end().into() })
        };
        // The cluster's own reason tells of pods that cannot be made, placed or started.
        let pods = &cluster.view.status.reason;
        if !cluster.head().is_some_and(|head| head.is_ready()) {
            return found(
                BlockerKind::HeadNotReady,
                if pods.is_empty() { "Waiting for the head." } else { pods },
            );
        }
        let awaiting =
            || found(BlockerKind::AwaitingDashboard, "Waiting for Ray to take the Serve config.");
        let Some(observation) =
            cluster.observation().filter(|it| it.config_id == self.config_for(cluster))
        else {
            return awaiting();
        };
        let applications = &observation.applications;
        let with_status = |is: fn(&str) -> bool| applications.iter().find(|(_, it)| is(&it.status));
        match &observation.state {
            ServeState::Unreachable(why) => found(BlockerKind::DashboardUnreachable, why),
            ServeState::Rejected(why) => found(
                BlockerKind::ServeConfigRejected,
                &format!("Ray rejected the Serve config: {why}"),
            ),
            ServeState::NoReplicas(which) => {
                found(BlockerKind::NoReplicas, &format!("{which} {pods}"))
            }
            ServeState::Outdated => {
                found(BlockerKind::Deploying, "Ray does not run the Serve config yet.")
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
                    found(BlockerKind::ApplicationFailed, &format!("{} {pods}", describe(failed)))
                } else if let Some(waiting) = with_status(|status| status != "RUNNING") {
                    found(BlockerKind::Deploying, &format!("{} {pods}", describe(waiting)))
                } else if cluster.endpoints() == 0 {
                    found(
                        BlockerKind::ZeroServeEndpoints,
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
