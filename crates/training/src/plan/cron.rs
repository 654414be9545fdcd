//! Starts the runs of a job's `cronPolicy`, and deletes those past its history limit.

use jiff::{SignedDuration, Timestamp};
use slipway_frameworks::{Concurrency, Cron};
use slipway_reconcile::KubeEvent;

use super::{Action, Pass, Target};
use crate::memory::ObjectId;

/// How soon to look again at a finished run that history does not have yet.
const HISTORY_RECHECK: SignedDuration = SignedDuration::from_secs(5);

impl Pass<'_> {
    pub(super) fn follow_schedule(&mut self) {
        let Some(cron) = self.job.cron() else { return };
        self.prune_runs(cron);
        if cron.suspend || self.job.policy.suspend {
            return;
        }
        let last =
            |pass: &Self| pass.draft.record.last_schedule_time.unwrap_or(pass.seen.view.created);
        if let Some(due) = cron.latest_due(last(self), self.seen.now)
            && self.start_run(cron, due)
        {
            self.draft.record.last_schedule_time = Some(due);
        }
        if let Some(next) = cron.next_after(last(self)).filter(|next| *next > self.seen.now) {
            self.draft.has_come(next);
        } else if let Some(next) = cron.next_after(self.seen.now) {
            self.draft.has_come(next);
        }
    }

    /// Returns whether this time on the schedule has been dealt with. A run's name derives from
    /// its time, so asking twice makes one run.
    fn start_run(&mut self, cron: &Cron, due: Timestamp) -> bool {
        let run = self.job.scheduled_run(self.seen.manifest, due);
        let name = run["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let runs = self.seen.children.runs.iter().map(|(run, _)| run);
        if runs.clone().any(|run| run.meta.name == name) {
            return true;
        }
        let active: Vec<_> = runs.filter(|run| !run.is_finished()).collect();
        // Replacing the job's own run would delete the schedule with it.
        let is_blocked = match cron.concurrency {
            Concurrency::Allow => false,
            Concurrency::Forbid => !active.is_empty() || !self.draft.is_finished(),
            Concurrency::Replace => !self.draft.is_finished(),
        };
        if is_blocked {
            let message =
                format!("The run due at {due} was skipped: an earlier one has not finished.");
            self.draft.emit(KubeEvent::normal("RunSkipped", message));
            return true;
        }
        if cron.concurrency == Concurrency::Replace {
            active.iter().for_each(|run| self.draft.delete(Target::Job, &run.meta));
        }
        if self.may_create_optional(&ObjectId { kind: self.job.kind.kind(), name }) {
            self.draft.act(Action::CreateRun(run));
        }
        false
    }

    fn prune_runs(&mut self, cron: &Cron) {
        let Some(limit) = cron.history_limit else { return };
        let recorded = self.draft.record.last_schedule_time.map_or(0, |time| time.as_second());
        let latest = format!("{}-{recorded}", self.job.name);
        // They come in the order of their names, which is the order of their times. One that the
        // record does not yet cover must stay, or it would be started again.
        let runs = self.seen.children.runs.iter().filter(|(run, _)| run.meta.name <= latest);
        // KubeDL deletes no run, so those that it started stay.
        let runs = runs.filter(|(run, _)| self.seen.owns(&run.meta));
        let finished: Vec<_> =
            runs.filter(|(run, _)| run.is_finished() && !run.meta.deleting).collect();
        for (run, is_stored) in &finished[..finished.len().saturating_sub(limit as usize)] {
            if *is_stored || !self.seen.rules.keeps_history() {
                self.draft.delete(Target::Job, &run.meta);
            } else {
                self.draft.has_come(self.seen.now + HISTORY_RECHECK);
            }
        }
    }
}
