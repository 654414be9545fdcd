//! A RayService's status: KubeRay's fields and conditions, and `status.slipway`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use slipway_reconcile::KubeEvent;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::ServingStatus;

use super::{OwnedCluster, ServicePlanner};
use crate::observe::ServeState;
use crate::plan::set_condition;
use crate::record::{self, Reason, State};

const MAX_COPIED_BYTES: usize = 32 << 10;

impl ServicePlanner<'_> {
    pub(super) fn write_status(&mut self, state: State) {
        let before = &self.observed.view.status;
        let active_name = self.active.map_or("", OwnedCluster::name);
        let active = self.serving_status(active_name, &before.active_service_status, state.phase);
        let pending =
            self.serving_status(&self.pending_name, &before.pending_service_status, state.phase);
        let status = &mut self.plan.status;
        status.active_service_status = active;
        status.pending_service_status = pending;
        status.num_serve_endpoints = self.active.map_or(0, OwnedCluster::endpoints) as i32;
        status.service_status = if status.num_serve_endpoints > 0 { "Running" } else { "" }.into();
        status.observed_generation = self.service.generation;
        self.write_conditions(&state);
        self.write_record(state);
        self.plan.status.slipway = Some(self.record.clone());
        if self.plan.status != *before {
            self.plan.status.last_update_time = Some(Time(self.observed.now));
        }
    }

    fn serving_status(&self, name: &str, before: &ServingStatus, phase: Phase) -> ServingStatus {
        let mut serving_status =
            ServingStatus { ray_cluster_name: name.to_owned(), ..ServingStatus::default() };
        let Some(cluster) = self.cluster(name) else { return serving_status };
        // The size is checked because other clients can write a cluster's status too.
        if serde_json::to_vec(&cluster.view.status).is_ok_and(|it| it.len() <= MAX_COPIED_BYTES) {
            serving_status.ray_cluster_status = cluster.view.status.clone();
        }
        let polled =
            cluster.observation().filter(|it| !matches!(it.state, ServeState::Unreachable(_)));
        // The last application statuses are kept through a restart of the reconciler, and while the
        // dashboard is briefly unreachable.
        let keeps_last = before.ray_cluster_name == name
            && cluster.head().is_some_and(|head| head.is_ready())
            && (cluster.observation().is_none() || phase != Phase::Degraded);
        if let Some(polled) = polled {
            serving_status.application_statuses = polled.applications.clone();
        } else if keeps_last {
            serving_status.application_statuses = before.application_statuses.clone();
        }
        serving_status
    }

    fn write_conditions(&mut self, state: &State) {
        let status = &mut self.plan.status;
        let now = self.observed.now;
        let State { phase, message, .. } = state;
        let reason = state.reason_text();
        let was_suspended = status.condition("Suspended").is_some();
        let is_ready = status.num_serve_endpoints > 0;
        let is_suspended = *phase == Phase::Suspended;
        let mut set = |type_, is_true, reason: &str, message: &str| {
            set_condition(&mut status.conditions, type_, is_true, reason, message, now)
        };
        match phase {
            _ if is_ready => set("Ready", true, "NonZeroServeEndpoints", ""),
            Phase::Suspended | Phase::Failed => set("Ready", false, reason, message),
            Phase::Pending | Phase::Starting | Phase::Queued => {
                set("Ready", false, "Initializing", message)
            }
            _ => set("Ready", false, "ZeroServeEndpoints", message),
        };
        let (is_upgrading, upgrade_reason) = match self.active {
            _ if is_suspended => (false, reason),
            Some(_) if self.pending_name.is_empty() => (false, "NoPendingCluster"),
            Some(_) => (true, "BothActivePendingClustersExist"),
            None if matches!(phase, Phase::Pending | Phase::Starting | Phase::Queued) => {
                (false, "Initializing")
            }
            None => (false, "NoActiveCluster"),
        };
        set("UpgradeInProgress", is_upgrading, upgrade_reason, "");
        if is_suspended {
            let is_complete = state.reason == Reason::SuspendComplete;
            set("Suspending", !is_complete, reason, "");
            set("Suspended", is_complete, reason, "");
            // Slipway never rolls back, but KubeRay's clients look for this condition.
            set("RollbackInProgress", false, reason, "");
        } else if was_suspended {
            set("Suspending", false, "SuspendComplete", "");
            set("Suspended", false, "RayServiceResumed", "");
        }
        for condition in &mut status.conditions {
            condition.observed_generation = Some(self.service.generation);
        }
    }

    fn write_record(&mut self, state: State) {
        let record = &mut self.record;
        let now = self.observed.now;
        let warning = match state.reason {
            Reason::ValidationFailed if record.message != state.message => {
                Some("InvalidRayServiceSpec")
            }
            reason if record.reason == reason.as_str() => None,
            Reason::InitializingTimeout => Some("RayServiceInitializingTimeout"),
            Reason::DashboardUnreachable | Reason::ApplicationFailed => Some(state.reason.as_str()),
            _ => None,
        };
        let warning = warning.map(|reason| KubeEvent::warning(reason, &state.message));
        record.starting_since =
            (state.phase == Phase::Starting).then(|| record.starting_since.unwrap_or(now));
        record.started_at = record.started_at.or(self.active.map(|_| now));
        if let Some(image) = self.active.and_then(|active| active.head()?.image.clone()) {
            record.image = Some(image);
        }
        if state.reason == Reason::WaitingForPredecessor && record.message != state.message {
            self.plan.events.push(KubeEvent::normal(state.reason.as_str(), &state.message));
        }
        let phase_change = record::enter(record, state, now);
        self.plan.events.extend(warning.or(phase_change));
        let pods = self.live_clusters().flat_map(|cluster| &cluster.pods).map(|pod| &**pod);
        let due = record::trace_wait(&mut self.record, pods, now);
        due.into_iter().for_each(|time| self.plan.requeue_at(time));
    }
}
