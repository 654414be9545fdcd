//! Says where a service stands, and what it waits for.

use jiff::SignedDuration;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::ApplicationStatus;

use super::{Pass, Site};
use crate::dashboard::{Verdict, config_id};
use crate::observe::note;
use crate::record::State;

/// A dashboard that is only busy for a moment is no outage.
const PATIENCE: SignedDuration = SignedDuration::from_secs(15);

/// What keeps a cluster from serving its config in full.
pub struct Obstacle {
    kind: Kind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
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

impl Obstacle {
    fn during(self, phase: Phase) -> State {
        State::new(phase, &format!("{:?}", self.kind), self.message)
    }
}

impl Pass<'_> {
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
        if let Some(refusal) = self.seen.refusal {
            state = State::new(state.phase, "RequestRefused", refusal);
        }
        state
    }

    fn upgrade(&self) -> State {
        let name = &self.pending_name;
        match self.pending().map(|pending| self.obstacle(pending)) {
            None => {
                let message = match self.pauses.next(self.seen.now) {
                    Some(pause) => pause.message.clone(),
                    None if self.seen.clusters.iter().any(|site| site.name() == name) => {
                        format!("Waiting for cluster {name} to be deleted, to make it again.")
                    }
                    None => format!("Creating cluster {name}."),
                };
                State::new(Phase::Upgrading, "NewCluster", message)
            }
            Some(Some(obstacle)) => obstacle.during(Phase::Upgrading),
            Some(None) => State::new(
                Phase::Upgrading,
                "Switching",
                format!("Moving the traffic to cluster {name}."),
            ),
        }
    }

    fn serving(&mut self, active: &Site) -> State {
        let mut message = format!("Cluster {} serves every application.", active.name());
        // A worker that is only unready may just have no Serve replica.
        let cluster = &active.view.status;
        if cluster.available_worker_replicas < cluster.desired_worker_replicas
            || active.pods.iter().any(|pod| pod.trouble.is_some())
        {
            message = format!("{message} {}", cluster.reason).trim_end().to_owned();
        }
        let running = State::new(Phase::Running, "Serving", message);
        let config = self.config_for(active);
        let silent_since = self.record.unreachable_since.take();
        let Some(obstacle) = self.obstacle(active) else {
            self.record.served_config = config;
            return running;
        };
        // An adopted service is sent the config that it already has.
        let is_adopted = self.record.served_config.is_empty();
        let is_changing = !is_adopted && self.record.served_config != config;
        let was_degraded = self.record.phase == Phase::Degraded;
        let untroubled = if is_changing { Phase::Upgrading } else { Phase::Running };
        match obstacle.kind {
            Kind::AwaitingDashboard if was_degraded => {
                self.record.unreachable_since = silent_since;
                obstacle.during(Phase::Degraded)
            }
            Kind::AwaitingDashboard | Kind::Deploying if active.endpoints() == 0 => {
                obstacle.during(Phase::Degraded)
            }
            Kind::AwaitingDashboard if !is_changing => running,
            Kind::AwaitingDashboard => obstacle.during(Phase::Upgrading),
            Kind::Deploying if (is_changing || is_adopted) && !was_degraded => {
                obstacle.during(untroubled)
            }
            Kind::DashboardUnreachable => {
                let since =
                    *self.record.unreachable_since.insert(silent_since.unwrap_or(self.seen.now));
                let is_outage = was_degraded
                    || active.endpoints() == 0
                    || self.plan.has_passed(since, PATIENCE, self.seen.now);
                obstacle.during(if is_outage { Phase::Degraded } else { untroubled })
            }
            _ => obstacle.during(Phase::Degraded),
        }
    }

    /// The id of the config that the cluster should run. One that is being replaced keeps its own.
    fn config_for(&self, site: &Site) -> String {
        let is_target = self.pending_name.is_empty() || self.pending_name == site.name();
        if is_target { config_id(self.wanted_config()) } else { site.config_id() }
    }

    /// Traffic moves to a cluster only when this finds nothing.
    pub(super) fn obstacle(&self, site: &Site) -> Option<Obstacle> {
        let name = site.name();
        let found = |kind, message: &str| {
            Some(Obstacle { kind, message: format!("Cluster {name}: {message}").trim_end().into() })
        };
        // The cluster's own reason tells of pods that cannot be made, placed or started.
        let pods = &site.view.status.reason;
        if !site.head().is_some_and(|head| head.is_ready()) {
            return found(
                Kind::HeadNotReady,
                if pods.is_empty() { "Waiting for the head." } else { pods },
            );
        }
        let awaiting =
            || found(Kind::AwaitingDashboard, "Waiting for Ray to take the Serve config.");
        let Some(sighting) = site.sighting().filter(|it| it.config_id == self.config_for(site))
        else {
            return awaiting();
        };
        let applications = &sighting.applications;
        let with_status = |is: fn(&str) -> bool| applications.iter().find(|(_, it)| is(&it.status));
        match &sighting.verdict {
            Verdict::Failed(why) => found(Kind::DashboardUnreachable, why),
            Verdict::Rejected(why) => {
                found(Kind::ServeConfigRejected, &format!("Ray rejected the Serve config: {why}"))
            }
            Verdict::Vacant(which) => found(Kind::NoReplicas, &format!("{which} {pods}")),
            Verdict::Behind => found(Kind::Deploying, "Ray does not run the Serve config yet."),
            Verdict::Current
                if site.object().annotation(note::ACCEPTED).unwrap_or_default()
                    != sighting.config_id =>
            {
                awaiting()
            }
            Verdict::Current => {
                if let Some(failed) =
                    with_status(|status| matches!(status, "DEPLOY_FAILED" | "UNHEALTHY"))
                {
                    found(Kind::ApplicationFailed, &format!("{} {pods}", describe(failed)))
                } else if let Some(waiting) = with_status(|status| status != "RUNNING") {
                    found(Kind::Deploying, &format!("{} {pods}", describe(waiting)))
                } else if site.endpoints() == 0 {
                    found(
                        Kind::ZeroServeEndpoints,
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
