//! After the job has finished: the pods that still run, its clean-up policy and its time to live.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use slipway_frameworks::{CleanPodPolicy, Purpose};
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::attempts::EndedAttempt;
use super::effects::Effects;
use super::snapshot::{ReplicaPod, Snapshot};
use super::status::NextStatus;
use super::{Action, Edit, Observed, Target, code, lifecycle, nodes, queue};
use crate::observe::ContainerView;

/// How long pods may run after their job has finished, unless the job says otherwise.
const WORKER_GRACE: SignedDuration = SignedDuration::from_mins(2);
const EVALUATOR_GRACE: SignedDuration = SignedDuration::from_mins(10);
const USUAL_HISTORY_LAG: SignedDuration = SignedDuration::from_secs(15);

/// Deletes the job once its time to live has passed, unless it has a schedule that is still in use.
pub(super) fn expire(observed: &Observed, status: &NextStatus, actions: &[Action]) -> Effects {
    let mut effects = Effects::default();
    let Some((finished_at, ttl)) = status.finished_at().zip(observed.checked.policy.time_to_live)
    else {
        return effects;
    };
    let has_schedule =
        observed.checked.job.as_ref().and_then(|job| job.cron()).is_some_and(|cron| {
            cron.next_after(observed.now).is_some()
                || observed.children.runs.iter().any(|(run, _)| !run.is_finished())
        });
    if has_schedule || actions.iter().any(|action| matches!(action, Action::CreateExtra(_))) {
        return effects;
    }
    let due = finished_at.plus(ttl);
    // The object is the only record of the outcome until history has it, however long that takes.
    if observed.now < due {
        effects.requeue_at(due);
    } else if (is_in_history(observed, status) && !code::is_pending(observed, status))
        || !observed.rules.keeps_history()
    {
        effects.delete(Target::Job, &observed.view.meta);
    } else if observed.now < due.plus(USUAL_HISTORY_LAG) {
        effects.requeue_at(due.plus(USUAL_HISTORY_LAG));
    } else {
        let message = "Its time to live has passed, and it is deleted once history has it.";
        effects.wait(Reason::WaitingForHistory, message);
    }
    effects
}

/// Whether history has the job, and this plan has changed neither its phase nor its attempts.
fn is_in_history(observed: &Observed, status: &NextStatus) -> bool {
    let stored_phase = observed.view.status.slipway.as_ref().map(|record| record.phase);
    observed.stored && status.ended.is_empty() && stored_phase == Some(status.record.phase)
}

/// Applies `cleanPodPolicy` to a finished job. Returns the attempts that its deletions end.
pub(super) fn apply_policy<'a>(job: &Snapshot<'a>) -> (Vec<EndedAttempt<'a>>, Effects) {
    let (stopped, mut effects) = stop_running_pods(job);
    let policy = job.spec.policy.clean_pods;
    if policy == CleanPodPolicy::All && job.pods().any(|pod| pod.is_terminal()) {
        let give_up_at =
            job.status.finished_at().map(|at| at.plus(job.observed.rules.history_wait));
        let is_stored = stopped.is_empty() && is_in_history(job.observed, &job.status);
        if is_stored || give_up_at.is_some_and(|at| at <= job.now) {
            let finished = job.pods().filter(|pod| pod.is_terminal());
            finished.for_each(|pod| effects.delete(Target::Pod, &pod.meta));
        } else {
            effects.requeue_at(give_up_at);
        }
    }
    if policy != CleanPodPolicy::None {
        // Each Service is deleted with its last pod.
        let staying = job.pods().filter(|pod| !effects.is_deleting(&pod.meta));
        let in_use: HashSet<String> =
            staying.map(|pod| job.spec.service_name(pod.slot.replica(job.spec))).collect();
        for service in job.observed.own_services().filter(|service| service.is_for_replicas()) {
            if !in_use.contains(&service.meta.name) {
                effects.delete(Target::Service, &service.meta);
            }
        }
    }
    (stopped, effects)
}

fn stop_running_pods<'a>(job: &Snapshot<'a>) -> (Vec<EndedAttempt<'a>>, Effects) {
    let mut effects = Effects::default();
    let mut stopped = Vec::new();
    // Servers are stopped last, once no other pod can call them.
    let is_server = |pod: &ReplicaPod| job.role(pod.slot).purpose == Purpose::Serves;
    let mut running = Vec::from_iter(job.pods().filter(|pod| !pod.is_terminal()));
    running.sort_by_key(is_server);
    let mut has_clients = false;
    for pod in running {
        if is_server(&pod) && has_clients {
            break;
        }
        if let Some(until) = finish_deadline(job, pod) {
            has_clients |= !is_server(&pod);
            let name = &pod.meta.name;
            let message = format!("Pod {name} still runs, and has until {until} to finish.");
            effects.wait(Reason::PodsFinishing, message);
            effects.requeue_at(until);
        } else if let Some(until) = lifecycle::sidecar_deadline(job, pod) {
            effects.requeue_at(until);
        } else {
            stopped.extend(effects.take_from(stop_pod(job, pod)));
        }
    }
    (stopped, effects)
}

/// Whether a limit that the user set ended the job. Its pods then stop, whatever the policy.
fn has_hit_limit(job: &Snapshot) -> bool {
    let limits = [Reason::DeadlineExceeded, Reason::BackoffLimitExceeded, Reason::Stalled];
    limits.iter().any(|limit| job.record().reason == *limit)
}

/// Until when the pod may go on with its work, if that time is still ahead.
fn finish_deadline(job: &Snapshot, pod: ReplicaPod) -> Option<Timestamp> {
    let policy = &job.spec.policy;
    let purpose = job.role(pod.slot).purpose;
    let may_start = job.is_live(pod) && !pod.meta.deleting && !pod.gated;
    let has_work = job.is_running(pod.slot) || (purpose == Purpose::Evaluates && may_start);
    if !has_work || has_hit_limit(job) || queue::lacks_grant(job) || policy.leaves_pods_running {
        return None;
    }
    let grace = policy.finish_grace.unwrap_or(match purpose {
        Purpose::Serves | Purpose::Step => SignedDuration::ZERO,
        // A rank cannot finish without the peer that failed.
        _ if job.is_rank(pod.slot) && job.record().phase == Phase::Failed => SignedDuration::ZERO,
        Purpose::Trains => WORKER_GRACE,
        Purpose::Evaluates => EVALUATOR_GRACE,
    });
    Some(job.status.finished_at()?.plus(grace)).filter(|until| job.now < *until)
}

/// Deletes the pod, halts it or leaves it running. Returns its attempt if a deletion ends that.
fn stop_pod<'a>(job: &Snapshot, pod: ReplicaPod<'a>) -> (Option<EndedAttempt<'a>>, Effects) {
    let mut effects = Effects::default();
    let must_stop = has_hit_limit(job) || !job.spec.policy.leaves_pods_running;
    // Only a kubelet can halt a pod, and a gated pod would never get one.
    let cannot_stay = pod.gated || queue::lacks_grant(job) || (must_stop && pod.is_unscheduled());
    if job.spec.policy.clean_pods != CleanPodPolicy::None || cannot_stay {
        effects.delete(Target::Pod, &pod.meta);
        let has_attempt = job.is_live(pod) && !pod.is_unscheduled();
        return (has_attempt.then(|| EndedAttempt::stopped(job, pod, Reason::JobEnded)), effects);
    }
    let is_done = |it: &ContainerView| it.exit().is_some_and(|exit| !pod.restarts_after(exit));
    if pod.meta.deleting || job.is_superseded(pod) || pod.containers.iter().all(is_done) {
        return (None, effects);
    }
    effects.wait = nodes::unreachable_wait(job.observed, &pod);
    if !must_stop {
        let message =
            format!("Pod {} is left running, as cleanPodPolicy None asks.", pod.meta.name);
        effects.wait(Reason::PodsLeftRunning, message);
    } else if !pod.halted {
        effects.edit(&pod.meta, Edit::Halt);
    }
    (None, effects)
}
