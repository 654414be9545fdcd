//! What the program in a pod does: when it ends by itself, and how.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use crate::evidence::{Ending, Evidence, Fate, Run};

/// One start of a container.
pub struct Program {
    /// Its place among the evidence's runs.
    position: usize,
    due: Timestamp,
}

impl Program {
    pub fn start(all: &mut Evidence, run: Run) -> Self {
        let due = run.since + SignedDuration::from_millis(fastrand::i64(200..3500));
        all.runs.push(run);
        Self { position: all.runs.len() - 1, due }
    }

    pub fn end(&self, all: &mut Evidence, at: Timestamp, ending: Ending) {
        all.runs[self.position].end = Some((at, ending));
    }

    /// Ends it, if it is time. That is on record at once, so that two pods cannot both take a
    /// job's last failure.
    pub fn poll(&self, all: &mut Evidence) -> Option<Ending> {
        let ending = self.own_ending(all)?;
        self.end(all, Timestamp::now(), ending);
        Some(ending)
    }

    fn own_ending(&self, all: &Evidence) -> Option<Ending> {
        let (own, is_due) = (&all.runs[self.position], self.due <= Timestamp::now());
        let Some(job) = all.submitted.get(&own.job)?.training() else {
            return is_due.then_some(Ending::Crashed);
        };
        let latest = all.changes_of(&own.job).last()?;
        // Or an orphan could hold its quota for ever.
        if latest.is_gone {
            return is_due.then_some(Ending::Finished);
        }
        let runs = all.runs_of(&own.job);
        if job.restarts_whole && latest.object["status"]["completionTime"].is_null() {
            let mut ranks = runs.clone().filter(|run| run.attempt == own.attempt);
            let met = BTreeSet::from_iter(ranks.clone().map(|run| &run.replica));
            if ranks.any(|run| run.ended(Ending::LostNode)) {
                return Some(Ending::LostPeer);
            } else if met.len() < job.replicas.len() {
                return None;
            }
        }
        // A kubelet shows only a container's last exit, so a crash would hide the reboot before it.
        let has_rebooted = runs.clone().any(|it| it.pod == own.pod && it.ended(Ending::LostNode));
        let crashes = runs.filter(|run| run.ended(Ending::Crashed)).count() as u64;
        match job.fate {
            _ if !is_due || job.is_held => None,
            Fate::Hangs => None,
            Fate::SucceedsAfter(limit) if crashes >= limit || has_rebooted => {
                Some(Ending::Finished)
            }
            _ => Some(Ending::Crashed),
        }
    }
}
