//! Upstream's `replicaStatuses`.

use std::collections::BTreeMap;

use slipway_resources::kinds::Group;
use slipway_resources::lifecycle::Phase;
use slipway_resources::status::ReplicaStatus;

use super::effects::Effects;
use super::snapshot::{ReplicaPod, Snapshot};
use crate::observe::PodPhase;

/// A pod that `effects` delete is not active. But as upstream does, a job that succeeds counts all
/// its running pods as succeeded, and those counts are final.
pub(super) fn replica_statuses(
    job: &Snapshot,
    effects: &Effects,
) -> BTreeMap<String, ReplicaStatus> {
    let stored = &job.status.upstream.replica_statuses;
    let stored_phase = job.observed.view.record().map(|record| record.phase);
    if stored_phase == Some(Phase::Succeeded) && !stored.is_empty() {
        return stored.clone();
    }
    let succeeded = job.record().phase == Phase::Succeeded;
    let is_staying = |pod: ReplicaPod| !job.is_superseded(pod) && !effects.is_deleting(&pod.meta);
    let progress = job.progress(|slot| {
        let pod = job.pod(slot).filter(|_| !job.is_finished(slot));
        pod.is_some_and(|pod| (succeeded || is_staying(pod)) && is_active(job, pod))
    });
    let statuses = job.spec.roles.iter().map(|role| {
        let counts = progress.0[role.name.as_str()];
        let active = if succeeded { 0 } else { counts.active };
        let status = ReplicaStatus {
            active: active as i32,
            succeeded: (counts.succeeded + counts.active - active) as i32,
            failed: counts.failed as i32,
            selector: job.spec.scale_selector(role),
            ..ReplicaStatus::default()
        };
        (role.name.clone(), status)
    });
    statuses.collect()
}

fn is_active(job: &Snapshot, pod: ReplicaPod) -> bool {
    match pod.phase {
        PodPhase::Running => true,
        PodPhase::Pending if job.spec.kind.group == Group::KubeDl => {
            pod.node.is_some() && pod.init_containers().all(|container| container.exit().is_some())
        }
        _ => false,
    }
}
