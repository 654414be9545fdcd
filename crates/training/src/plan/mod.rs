//! The plan: a pure function of a job, its children and the time.
//!
//! The new status is written before any action is taken, so each action may rely on it: a pod loses
//! its finalizer only in a plan whose status has its outcome. Planning again after a plan has been
//! applied gives an empty plan.
//!
//! [`plan_job`] lists the steps. Most borrow a [`Snapshot`] of the job and return what they
//! decide: their [`Effects`], and any result that the status or a later step needs. Those that
//! record outcomes and change the phase take the snapshot, and return the next one.

mod action;
pub mod after;
mod attempts;
mod blame;
mod cleanup;
mod code;
mod conditions;
mod counts;
mod cron;
mod effects;
mod extras;
mod failures;
mod hardware;
mod inherited;
mod kills;
mod launch;
mod lifecycle;
mod nodes;
mod observed;
pub mod observer;
mod outcomes;
mod pods;
mod queue;
mod quota;
mod refusals;
mod restart;
mod restore;
mod snapshot;
mod stall;
mod state;
mod status;
#[cfg(test)]
mod tests;
mod verdict;
mod waiting;

use jiff::SignedDuration;
use slipway_frameworks::trainer;
use slipway_resources::lifecycle::Phase;
use slipway_resources::reason::Reason;
use slipway_resources::status::JobStatus;

pub use self::action::{Action, Edit, Slot, Target};
use self::effects::{Effects, Wait};
use self::launch::FirstLaunch;
pub use self::observed::{Children, Observed};
use self::outcomes::Recorded;
use self::snapshot::Snapshot;
use self::state::State;
use self::status::NextStatus;
pub use self::verdict::Termination;

/// The runtime's watch enqueues the job sooner, unless reading it failed.
const RUNTIME_RETRY: SignedDuration = SignedDuration::from_secs(30);

pub type Plan = slipway_reconcile::Plan<JobStatus, Action>;

pub fn plan(observed: &Observed) -> Plan {
    if observed.checked.policy.managed_elsewhere || observed.view.meta.deleting {
        return Plan::new(JobStatus::clone(&observed.view.status));
    }
    let mut status = restore::next_status(observed);
    let predecessor_wait = after::follow(observed, &mut status);
    if let Some(effects) = inherited::follow(observed, &mut status) {
        return status.into_plan(observed, effects);
    }
    // Pods are made only once the status has the copy that they are made from.
    if observed.checked.job.is_some() && status.record.runtime.is_none() {
        status.record.runtime = trainer::attached_runtime(observed.manifest).map(str::to_owned);
    }
    // Deleting an unreadable pod unblocks the job, and counts as a disruption.
    let mut staying = observed.own_pods().map(|pod| &pod.meta).filter(|pod| !pod.deleting);
    let unreadable = staying.find_map(|pod| Some((&pod.name, pod.unreadable.as_ref()?)));
    let (mut status, mut effects) = match (&observed.checked.job, unreadable) {
        (Some(spec), None) => match predecessor_wait {
            Some(wait) => after::hold(observed, status, wait),
            None => plan_job(Snapshot::new(observed, spec, status)),
        },
        (Some(_), Some((pod, error))) => {
            let until =
                format!("The job is left as it is until pod {pod} can be read, or is deleted");
            let wait = Wait::blocked(Reason::PodUnreadable, format!("{until}: {error}"));
            queue::hold(observed, status, wait.into())
        }
        (None, _) => plan_invalid(observed, status),
    };
    effects.merge(code::keep(observed, &mut status));
    effects.merge(cleanup::expire(observed, &status, &effects.actions));
    status.into_plan(observed, effects)
}

fn plan_job(job: Snapshot) -> (NextStatus, Effects) {
    let was_finished = job.status.is_finished();
    let mut effects = pods::restore_labels(&job);

    // What has happened to the pods decides the phase.
    let Recorded { job, awaits_evidence } = effects.take_from(outcomes::record(job));
    let mut job = match State::of(&job) {
        State::Finished => job,
        State::Completing => effects.take_from(lifecycle::complete(job)),
        // An exit that came before a suspension or the deadline is classified first.
        _ if awaits_evidence => job,
        _ => effects.take_from(lifecycle::advance(job)),
    };
    effects.merge(hardware::limit_avoidance(&mut job));
    let admission = queue::admit(&job);
    let may_start = admission.may_start && !job.spec.policy.suspend;
    effects.merge(job.status.apply_claim(admission));
    // A former leader may have created a pod after the job was queued.
    if job.record().phase == Phase::Queued && job.live_pods().next().is_some() {
        job.status.drain();
    }
    if let Some(change) = effects.take_from(stall::check(&job)) {
        stall::record(&mut job, change);
    }

    // The state decides which children are created.
    let extras = effects.take_from(extras::sync(&job));
    job.spec.describe_extras(&Vec::from_iter(&extras.existing), &mut job.status.upstream);
    job.status.fail_if_invalid(effects.invalid.take());
    match State::of(&job) {
        State::Draining => effects.merge(launch::wait_for_drain(&job)),
        State::Launching if may_start => {
            let launch = effects.take_from(launch::first_pods(&job, &extras));
            if launch == FirstLaunch::RollBack {
                job.status.drain();
            }
        }
        State::Launched if may_start => {
            job.status.record.launched = true;
            if job.record().rejection.is_some() && launch::are_all_admitted(&job) {
                job.status.record.rejection = None;
            }
            effects.merge(launch::replace_pods(&job, &extras));
        }
        _ => {}
    }
    job.status.fail_if_invalid(effects.invalid.take());
    if effects.creates_pods() {
        job.status.mark_started();
    }

    // It also decides which children are deleted, and what the job is said to wait for.
    let state = State::of(&job);
    match state {
        State::Finished => {
            // A wait that was found before the job finished no longer applies.
            effects.wait.take_if(|_| !was_finished);
            for stopped in effects.take_from(cleanup::apply_policy(&job)) {
                attempts::record(&mut job, stopped);
            }
        }
        _ => restart::note_drain_start(&mut job),
    }
    effects.merge(pods::stop_unwanted(&job, awaits_evidence));
    let resized = queue::resize(&job, effects.creates_pods());
    effects.merge(job.status.apply_claim(resized));
    if matches!(state, State::Draining | State::Launching | State::Launched) {
        effects.merge(waiting::explain(&job));
    }
    hardware::explain(&job, effects.wait.as_mut());
    job.status.record.last_schedule_time = effects.take_from(cron::schedule(&job));
    job.status.upstream.replica_statuses = counts::replica_statuses(&job, &effects);
    if let Some(jobs) = counts::jobs_status(&job) {
        job.status.upstream.jobs_status = jobs;
    }
    (job.status, effects)
}

/// A job that has started is not failed for an invalid edit. Its pods keep their finalizers, so no
/// outcome is lost before the spec is fixed.
fn plan_invalid(observed: &Observed, mut status: NextStatus) -> (NextStatus, Effects) {
    let mut effects = Effects::default();
    let error = observed.checked.problems.refusal();
    if status.is_finished() {
        for pod in observed.own_pods().filter(|pod| pod.has_finalizer) {
            effects.edit(&pod.meta, Edit::RemoveFinalizer);
        }
    } else if let Some(why) = &observed.children.missing_runtime
        && error.is_empty()
    {
        effects.block(Reason::RuntimeNotFound, why);
        effects.requeue_at(observed.now + RUNTIME_RETRY);
    } else if status.upstream.start_time.is_none() && observed.own_pods().next().is_none() {
        status.fail(Reason::InvalidSpec, error);
    } else {
        let message = format!("The job is left as it is until this is mended: {error}");
        effects.block(Reason::InvalidSpec, message);
    }
    queue::hold(observed, status, effects)
}
