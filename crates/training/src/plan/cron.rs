//! Starts the runs of a job's `cronPolicy`, and deletes those past its history limit.

use jiff::{SignedDuration, Timestamp};
use slipway_frameworks::{Concurrency, Cron};
use slipway_reconcile::KubeEvent;
use slipway_resources::reason::Reason;

use super::effects::Effects;
use super::snapshot::Snapshot;
use super::{Action, Target, refusals};
use crate::memory::ObjectId;

/// How soon to look again at a finished run that history does not have yet.
const HISTORY_RECHECK: SignedDuration = SignedDuration::from_secs(5);

/// Returns the next `lastScheduleTime`: the latest scheduled time whose run exists or was skipped.
pub(super) fn schedule(job: &Snapshot) -> (Option<Timestamp>, Effects) {
    let mut last = job.record().last_schedule_time;
    let Some(cron) = job.spec.cron() else { return (last, Effects::default()) };
    let mut effects = prune_runs(job, cron);
    let was_never_let_start = matches!(
        job.record().reason.parse(),
        Ok(Reason::PredecessorFailed | Reason::DependencyCycle)
    );
    if cron.suspend || job.spec.policy.suspend || was_never_let_start {
        return (last, effects);
    }
    let created = job.observed.view.created;
    if let Some(due) = cron.latest_due(last.unwrap_or(created), job.now) {
        last = effects.take_from(start_run(job, cron, due)).or(last);
    }
    let next = cron.next_after(last.unwrap_or(created)).filter(|next| job.now < *next);
    effects.requeue_at(next.or_else(|| cron.next_after(job.now)));
    (last, effects)
}

/// Returns `due` once its run exists or is skipped. A run's name is derived from its time, so
/// creating it twice makes one run.
fn start_run(job: &Snapshot, cron: &Cron, due: Timestamp) -> (Option<Timestamp>, Effects) {
    let mut effects = Effects::default();
    let run = job.spec.scheduled_run(job.observed.manifest, due);
    let id = ObjectId::of(job.spec.kind.kind(), &run);
    let runs = job.observed.children.runs.iter().map(|(run, _)| run);
    if runs.clone().any(|run| run.meta.name == id.name) {
        return (Some(due), effects);
    }
    let active = Vec::from_iter(runs.filter(|run| !run.is_finished()));
    let is_skipped = match cron.concurrency {
        Concurrency::Allow => false,
        Concurrency::Forbid => !active.is_empty() || !job.status.is_finished(),
        // Replacing the job's own run would delete the schedule with it.
        Concurrency::Replace => !job.status.is_finished(),
    };
    if is_skipped {
        let message = format!("The run due at {due} was skipped: an earlier one has not finished.");
        effects.events.push(KubeEvent::normal(Reason::RunSkipped, message));
        return (Some(due), effects);
    }
    if cron.concurrency == Concurrency::Replace {
        active.iter().for_each(|run| effects.delete(Target::Job, &run.meta));
    }
    effects.merge(refusals::create_optional(job, &id, Action::CreateRun(run)));
    (None, effects)
}

fn prune_runs(job: &Snapshot, cron: &Cron) -> Effects {
    let mut effects = Effects::default();
    let Some(limit) = cron.history_limit else { return effects };
    let recorded = job.record().last_schedule_time.map_or(0, |time| time.as_second());
    let latest = format!("{}-{recorded}", job.spec.name);
    // Runs are sorted by name, and so by time. One that is later than `lastScheduleTime` must stay,
    // or it would be started again.
    let runs = job.observed.children.runs.iter().filter(|(run, _)| run.meta.name <= latest);
    // KubeDL deletes no run, so those that it started stay.
    let runs = runs.filter(|(run, _)| job.observed.owns(&run.meta));
    let finished = Vec::from_iter(runs.filter(|(run, _)| run.is_finished() && !run.meta.deleting));
    for (run, is_stored) in &finished[..finished.len().saturating_sub(limit as usize)] {
        if *is_stored || !job.observed.rules.keeps_history() {
            effects.delete(Target::Job, &run.meta);
        } else {
            effects.requeue_at(job.now + HISTORY_RECHECK);
        }
    }
    effects
}
