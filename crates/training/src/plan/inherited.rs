//! A job that the MPI Operator or Kubeflow Trainer started. Its pods belong to a Job or a JobSet, whose
//! controller replaces them, so pods of our own would run the program a second time.

use jiff::SignedDuration;
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::status::RunnerState;
use slipway_resources::time::Saturating;

use super::conditions::{self, RUNNING};
use super::effects::{Effects, Wait};
use super::status::NextStatus;
use super::{Observed, Target};
use crate::observe::Runner;

/// Few jobs are ever inherited, so their runners are read on a timer and not watched.
const READ_INTERVAL: SignedDuration = SignedDuration::from_secs(5);

/// Follows the job's runner to its outcome. `None` if the job has none, and so is ours to run.
pub(super) fn follow(observed: &Observed, status: &mut NextStatus) -> Option<Effects> {
    if status.is_finished() {
        return None;
    }
    if status.record.runner.is_none() && was_started_by_upstream(observed) {
        status.record.runner = Some(RunnerState::Followed);
    }
    let mut effects = match &observed.children.runner {
        None => return without_runner(observed, status),
        Some(Ok(runner)) => with_runner(observed, status, runner),
        Some(Err(error)) => {
            status.record.runner.get_or_insert(RunnerState::Unread);
            let message =
                format!("It is not known whether another operator has started the job: {error}");
            Wait::blocked(Reason::Inherited, message).into()
        }
    };
    effects.requeue_at(observed.now + READ_INTERVAL);
    Some(effects)
}

/// Whether a job that is seen for the first time is said to have run, though in no pod of ours.
fn was_started_by_upstream(observed: &Observed) -> bool {
    let status = &observed.view.status;
    let has_run = conditions::find(&status.conditions, RUNNING, "True").is_some()
        || status.jobs_status.iter().any(|job| job.active > 0 || job.succeeded > 0);
    has_run
        && observed.view.record().is_none()
        && Runner::of_job(observed.kind, "").is_some()
        && observed.own_pods().all(|pod| pod.attempt.is_none())
}

fn with_runner(observed: &Observed, status: &mut NextStatus, runner: &Runner) -> Effects {
    let mut effects = Effects::default();
    let name = format!("{} {}", runner.kind.kind, runner.meta.name);
    // Once the runner is gone, the ordinary plan fails an overdue job before it makes a pod.
    let deadline = status.upstream.start_time.as_ref().zip(observed.checked.policy.deadline);
    let must_stop = observed.checked.policy.suspend
        || runner.suspended
        || deadline.is_some_and(|(start, limit)| start.0.plus(limit) <= observed.now)
        || (runner.meta.deleting && status.record.runner == Some(RunnerState::Stopping));
    status.record.runner =
        Some(if must_stop { RunnerState::Stopping } else { RunnerState::Followed });
    status.upstream.jobs_status.clone_from(&runner.jobs_status);
    if let Some((phase, why)) = &runner.outcome {
        let has_failed = *phase == Phase::Failed;
        let reason = if has_failed { Reason::ReplicaFailed } else { Reason::Succeeded };
        let verb = phase.as_str().to_lowercase();
        status.enter(*phase, reason, format!("{name} has {verb}. {why}").trim_end());
        // The counts of a job that has succeeded are final, and its running pods count with it.
        for role in status.upstream.replica_statuses.values_mut().filter(|_| !has_failed) {
            role.succeeded = role.succeeded.saturating_add(std::mem::take(&mut role.active));
        }
    } else if must_stop {
        effects.delete(Target::Runner(runner.kind), &runner.meta);
        effects.wait(Reason::Draining, format!("Waiting for {name} and its pods to be deleted."));
    } else {
        status.mark_started();
        if status.record.phase != Phase::Running {
            status.enter(Phase::Running, Reason::Running, "The job is running.");
        }
        let message = format!("{name}, which another operator made, runs the job to its end.");
        effects.wait(Reason::Inherited, message);
    }
    effects
}

/// A runner that Slipway did not delete may have done the work, as one with a time to live has.
fn without_runner(observed: &Observed, status: &mut NextStatus) -> Option<Effects> {
    if status.record.runner != Some(RunnerState::Followed) || observed.checked.policy.suspend {
        status.record.runner = None;
        return None;
    }
    let (kind, name) = Runner::of_job(observed.kind, &observed.view.meta.name)?;
    let message = format!(
        "{} {name} was deleted before Slipway saw how it ended. Delete the job, or to run it \
         again, suspend and resume it.",
        kind.kind
    );
    let mut effects = Effects::from(Wait::blocked(Reason::OutcomeUnknown, message));
    // Workers have no use without their launcher.
    observed.own_pods().for_each(|pod| effects.delete(Target::Pod, &pod.meta));
    Some(effects)
}
