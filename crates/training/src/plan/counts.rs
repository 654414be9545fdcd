//! Upstream's `replicaStatuses`.

use slipway_resources::kinds::Group;
use slipway_resources::lifecycle::Phase;
use slipway_resources::status::ReplicaStatus;

use super::{Pass, Slot};
use crate::observe::{ContainerKind, PodPhase};

impl Pass<'_> {
    pub(super) fn count_replicas(&mut self) {
        let succeeded = self.draft.record.phase == Phase::Succeeded;
        let was_so = self.seen.view.record().is_some_and(|record| record.phase == Phase::Succeeded);
        // Success makes the counts final, whatever is cleaned up afterwards.
        if was_so && !self.draft.status.replica_statuses.is_empty() {
            return;
        }
        let progress = self.progress(|slot| self.is_active(slot, succeeded));
        let statuses = self.job.roles.iter().map(|role| {
            let counts = progress.0[role.name.as_str()];
            let (active, done) = if succeeded { (0, counts.active) } else { (counts.active, 0) };
            let status = ReplicaStatus {
                active: active as i32,
                succeeded: (counts.succeeded + done) as i32,
                failed: counts.failed as i32,
                selector: self.job.scale_selector(role),
                ..ReplicaStatus::default()
            };
            (role.name.clone(), status)
        });
        self.draft.status.replica_statuses = statuses.collect();
    }

    /// `at_success` counts the pods that this very pass stops, as upstream does.
    fn is_active(&self, slot: Slot, at_success: bool) -> bool {
        let Some(pod) = self.pods.get(&slot).filter(|_| !self.is_finished(slot)) else {
            return false;
        };
        if !at_success && (self.is_spent(slot, pod) || self.draft.is_going(&pod.meta)) {
            return false;
        }
        let is_initialized = || {
            pod.containers.iter().all(|container| {
                container.kind != ContainerKind::Init || container.exit().is_some()
            })
        };
        match pod.phase {
            PodPhase::Running => true,
            PodPhase::Pending => {
                self.job.kind.group == Group::KubeDl && pod.node.is_some() && is_initialized()
            }
            _ => false,
        }
    }
}
