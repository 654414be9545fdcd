//! Upstream's `replicaStatuses`, and a TrainJob's `jobsStatus`.

use std::collections::BTreeMap;

use slipway_resources::kinds::Group;
use slipway_resources::lifecycle::Phase;
use slipway_resources::status::ReplicaStatus;
use slipway_resources::training::trainer::ReplicatedJobStatus;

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

/// Each role as the one Job that it would be in a JobSet. `None` leaves the stored list as it is.
pub(super) fn jobs_status(job: &Snapshot) -> Option<Vec<ReplicatedJobStatus>> {
    if job.spec.kind.group != Group::Trainer || job.record().runner.is_some() {
        return None;
    }
    let is_ready = |slot| job.is_running(slot) && job.pod(slot).is_some_and(|pod| pod.ready);
    let ready = job.progress(is_ready);
    let unfinished = job.progress(|slot| job.pod(slot).is_some_and(|pod| !pod.is_terminal()));
    let is_held = job.record().phase.is_held();
    let statuses = job.spec.roles.iter().filter(|role| role.replicas > 0).map(|role| {
        let counts = ready.0[role.name.as_str()];
        let is_done = counts.succeeded == counts.replicas || counts.failed > 0;
        ReplicatedJobStatus {
            name: role.name.clone(),
            ready: (!is_done && counts.active + counts.succeeded >= counts.replicas).into(),
            succeeded: (counts.succeeded == counts.replicas).into(),
            failed: (counts.failed > 0).into(),
            active: (unfinished.0[role.name.as_str()].active > 0).into(),
            suspended: (is_held && !is_done).into(),
        }
    });
    Some(statuses.collect())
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
