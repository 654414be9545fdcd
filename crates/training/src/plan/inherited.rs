//! A job that the MPI Operator or Kubeflow Trainer started. Its pods belong to a Job or a JobSet, whose
//! controller replaces them, so pods of our own would run the program a second time.

use jiff::SignedDuration;
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::effects::{Effects, Wait};
use super::status::NextStatus;
use super::{Observed, Target};

/// Few jobs are ever inherited, so their runners are read on a timer and not watched.
const READ_INTERVAL: SignedDuration = SignedDuration::from_secs(5);

/// Follows the job's runner to its outcome. `None` if the job has none, and so is ours to run.
pub(super) fn follow(observed: &Observed, status: &mut NextStatus) -> Option<Effects> {
    if status.is_finished() {
        return None;
    }
    status.record.inherited = observed.children.runner.is_some();
    let mut effects = Effects::default();
    effects.requeue_at(observed.now + READ_INTERVAL);
    let runner = match observed.children.runner.as_ref()? {
        Ok(runner) => runner,
        Err(error) => {
            let message =
                format!("It is not known whether another operator has started the job: {error}");
            effects.report(Wait::blocked(Reason::Inherited, message));
            return Some(effects);
        }
    };
    let name = format!("{} {}", runner.kind.kind, runner.meta.name);
    status.upstream.jobs_status.clone_from(&runner.jobs_status);
    // Once the runner is gone, the ordinary plan fails the job before it makes a pod.
    let deadline = status.upstream.start_time.as_ref().zip(observed.checked.policy.deadline);
    let is_overdue = deadline.is_some_and(|(start, limit)| start.0.plus(limit) <= observed.now);
    let must_stop = observed.checked.policy.suspend || is_overdue;
    if let Some((phase, why)) = &runner.outcome {
        let reason =
            if *phase == Phase::Failed { Reason::ReplicaFailed } else { Reason::Succeeded };
        let verb = phase.as_str().to_lowercase();
        status.enter(*phase, reason, format!("{name} has {verb}. {why}").trim_end());
        // The counts of a job that has succeeded are final, and its running pods count with it.
        for role in
            status.upstream.replica_statuses.values_mut().filter(|_| *phase == Phase::Succeeded)
        {
            role.succeeded = role.succeeded.saturating_add(std::mem::take(&mut role.active));
        }
    } else if must_stop || runner.suspended || runner.meta.deleting {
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
    Some(effects)
}
