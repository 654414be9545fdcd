//! Simulates the program in a pod: when it exits by itself, and how.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use crate::evidence::{ContainerRun, Evidence, ExitCause, Script};

/// One start of a container.
pub struct Program {
    /// Its index in the evidence's runs.
    position: usize,
    due: Timestamp,
}

impl Program {
    pub fn start(all: &mut Evidence, run: ContainerRun) -> Self {
        let due = run.since + SignedDuration::from_millis(fastrand::i64(200..3500));
        all.runs.push(run);
        Self { position: all.runs.len() - 1, due }
    }

    pub fn end(&self, all: &mut Evidence, at: Timestamp, cause: ExitCause) {
        all.runs[self.position].end = Some((at, cause));
    }

    /// Ends the program if it is due. The exit is recorded at once, so that two pods cannot both
    /// take a job's last scripted failure.
    pub fn poll(&self, all: &mut Evidence) -> Option<ExitCause> {
        let cause = self.natural_exit(all)?;
        self.end(all, Timestamp::now(), cause);
        Some(cause)
    }

    fn natural_exit(&self, all: &Evidence) -> Option<ExitCause> {
        let own = &all.runs[self.position];
        let is_due = self.due <= Timestamp::now();
        let Some(job) = all.submitted.get(&own.job)?.training() else {
            return is_due.then_some(ExitCause::Crashed);
        };
        let latest = all.changes_of(&own.job).last()?;
        // An orphaned pod finishes, or it could hold its quota for ever.
        if latest.is_gone {
            return is_due.then_some(ExitCause::Finished);
        }
        let runs = all.runs_of(&own.job);
        if job.restarts_whole && latest.object["status"]["completionTime"].is_null() {
            let mut ranks = runs.clone().filter(|run| run.attempt == own.attempt);
            let met = BTreeSet::from_iter(ranks.clone().map(|run| &run.replica));
            if ranks.any(|run| run.ended(ExitCause::LostNode)) {
                return Some(ExitCause::LostPeer);
            } else if met.len() < job.replicas.len() {
                return None;
            }
        }
        // A kubelet shows only a container's last exit, so a crash would hide the reboot before it.
        let has_rebooted =
            runs.clone().any(|it| it.pod == own.pod && it.ended(ExitCause::LostNode));
        let crashes = runs.filter(|run| run.ended(ExitCause::Crashed)).count() as u64;
        match job.script {
            _ if !is_due || job.is_held => None,
            Script::Hangs => None,
            Script::SucceedsAfter(limit) if crashes >= limit || has_rebooted => {
                Some(ExitCause::Finished)
            }
            _ => Some(ExitCause::Crashed),
        }
    }
}
