//! The pods and Services that exist: which to delete, and which pods need a finalizer or labels.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::{Outcome, Phase};
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::effects::Effects;
use super::nodes::{self, KILL_REPORT_TIME};
use super::snapshot::{ReplicaPod, Snapshot};
use super::verdict::PodVerdict;
use super::{Action, Edit, Target, outcomes, queue};

/// A kubelet looks for exits once a second.
const EXIT_REPORT_LAG: SignedDuration = SignedDuration::from_millis(1500);

pub(super) fn restore_labels(job: &Snapshot) -> Effects {
    let mut effects = Effects::default();
    for pod in job.pods() {
        let replica = pod.slot.replica(job.spec);
        if pod.role != replica.role.lower_name || pod.index != replica.index || !pod.has_job_label {
            let labels = job.spec.replica_labels(replica);
            effects.actions.push(Action::Relabel(pod.meta.clone(), labels.into()));
        }
    }
    effects
}

/// Deletes the pods and Services that the job must not have. A pod keeps its finalizer until its
/// outcome is in the status.
pub(super) fn stop_unwanted(job: &Snapshot, awaits_evidence: bool) -> Effects {
    let mut effects = Effects::default();
    let record = job.record();
    let is_suspended = record.phase == Phase::Suspended;
    for pod in job.pods() {
        let is_finished = job.is_finished(pod.slot);
        if job.is_superseded(pod)
            || is_suspended
            || job.is_scaled_down(pod.slot)
            || (queue::lacks_grant(job) && !pod.is_terminal())
            || (is_finished && is_late_copy(job, pod))
        {
            effects.delete(Target::Pod, &pod.meta);
        } else if record.draining && !is_finished {
            // A pod's log is read once its outcome is recorded, and is lost if the pod is deleted.
            let has_exited = pod.main.is_some_and(|main| main.exit().is_some());
            let is_unclassified = awaits_evidence || record.settling_since.is_some();
            match leader_exit_deadline(job, pod) {
                _ if has_exited && is_unclassified => {}
                Some(deadline) => effects.requeue_at(deadline),
                None => effects.delete(Target::Pod, &pod.meta),
            }
        }
        let may_succeed = outcomes::may_succeed_late(job, pod)
            && !matches!(outcomes::verdict(job, pod), PodVerdict::Ended(_));
        let has_outcome =
            (!job.is_live(pod) && !may_succeed) || (pod.is_unscheduled() && pod.deletion.is_some());
        let is_staying = !effects.is_deleting(&pod.meta) && !job.status.is_finished();
        match (pod.has_finalizer, has_outcome) {
            (true, true) => effects.edit(&pod.meta, Edit::RemoveFinalizer),
            (false, false) if is_staying => effects.edit(&pod.meta, Edit::AddFinalizer),
            _ => {}
        }
        effects.merge(await_deletion(job, pod));
    }
    for pod in &job.unmatched_pods {
        effects.delete(Target::Pod, &pod.meta);
        if pod.has_finalizer {
            effects.edit(&pod.meta, Edit::RemoveFinalizer);
        }
    }
    let wanted: HashSet<String> = job.spec.replicas().map(|it| job.spec.service_name(it)).collect();
    for service in job.observed.own_services().filter(|service| service.is_for_replicas()) {
        if is_suspended || !wanted.contains(&service.meta.name) {
            effects.delete(Target::Service, &service.meta);
        }
    }
    effects
}

/// Until when a drain leaves alone a pod whose success would complete the job. That pod may have
/// exited already, and the crash that began the drain may only be a peer's closed connection.
fn leader_exit_deadline(job: &Snapshot, pod: ReplicaPod) -> Option<Timestamp> {
    let deadline = job.record().settling_since?.plus(EXIT_REPORT_LAG);
    (job.now < deadline && job.succeeds_with(pod.slot)).then_some(deadline)
}

/// Whether a former leader created the pod after its replica had finished.
fn is_late_copy(job: &Snapshot, pod: ReplicaPod) -> bool {
    if pod.is_terminal() {
        return false;
    }
    let role = job.role_record(pod.slot);
    match outcomes::verdict(job, pod) {
        PodVerdict::Ended(end) => {
            role.succeeded.contains(pod.slot.index) && end.outcome != Outcome::Succeeded
        }
        PodVerdict::AwaitsKubelet(_) | PodVerdict::AwaitsEvents(_) => false,
        // The pod that used the last retry in place is still there, and may have been restarted.
        _ => !(job.status.is_finished() && role.failed.contains(pod.slot.index)),
    }
}

/// Waits for a pod that is being deleted, or deletes it by force. One that stays past its grace
/// period keeps its name, and may still be running.
fn await_deletion(job: &Snapshot, pod: ReplicaPod) -> Effects {
    let mut effects = Effects::default();
    let Some(deletion) = pod.deletion else { return effects };
    let force_at = job.spec.policy.force_replace_after.map(|wait| deletion.deadline + wait);
    let overdue_at = deletion.deadline + KILL_REPORT_TIME;
    let is_overdue = overdue_at <= job.now;
    let is_forced = deletion.grace.is_zero();
    // The API server marks a pod and then removes it. A request cut off in between leaves it there.
    let is_removable = is_forced && pod.other_finalizers.is_empty();
    let must_force = match is_forced {
        true => is_removable && !pod.has_finalizer && is_overdue,
        false => force_at.is_some_and(|at| at <= job.now) || nodes::is_abandoned(job, pod),
    };
    if must_force {
        effects.actions.push(Action::Delete(Target::PodByForce, pod.meta.clone()));
    }
    effects.requeue_at(force_at);
    if !(is_removable && pod.has_finalizer) {
        effects.requeue_at(overdue_at);
    }
    let name = format!("{} on node {}", pod.meta.name, pod.node.as_deref().unwrap_or("(none)"));
    if is_overdue && !is_removable {
        let advice = match force_at {
            _ if is_forced => {
                format!("It is held by the finalizers {}.", pod.other_finalizers.join(", "))
            }
            Some(at) => format!("It will be replaced by force at {at}."),
            None => "The node may be down: if it is, delete the node or the pod by force, or set \
                     the annotation slipway.dev/force-replace-after."
                .to_owned(),
        };
        effects.block(Reason::PodStuck, format!("Pod {name} has not stopped. {advice}"));
    } else if !job.status.is_finished() {
        effects.wait(Reason::PodStopping, format!("Waiting for pod {name} to stop."));
    }
    effects
}
