//! What each job's status must show.

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{Change, Evidence, Fate, text};

/// `Succeeded` or `Failed`, by upstream's conditions.
pub(super) fn outcome(job: &Value) -> Option<&str> {
    let conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    let holding = conditions.filter(|condition| condition["status"] == "True");
    holding
        .map(|condition| text(condition, "/type"))
        .rfind(|t| matches!(*t, "Succeeded" | "Failed"))
}

fn retries(job: &Change) -> u64 {
    job.object["status"]["slipway"]["retries"].as_u64().unwrap_or(0)
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    for (uid, job) in &evidence.submitted {
        let changes = evidence.jobs.get(uid).map_or(&[][..], Vec::as_slice);
        let show = |change: &Change| format!("{}: {}", job.name, change.object["status"]);
        for (before, after) in changes.iter().zip(changes.iter().skip(1)) {
            let kept = retries(after) >= retries(before);
            findings.require(Guarantee::RetriesNeverReset, kept, || show(after));
            let stands =
                outcome(&before.object).is_none_or(|was| outcome(&after.object) == Some(was));
            findings.require(Guarantee::OutcomeIsFinal, stands, || show(after));
            let waits =
                matches!(text(&after.object, "/status/slipway/phase"), "Queued" | "Suspended");
            let says = !text(&after.object, "/status/slipway/message").is_empty();
            findings.require(Guarantee::WaitsSayWhy, !waits || says, || show(after));
        }
        let Some(last) = changes.last() else {
            findings.require(Guarantee::OutcomeIsTrue, false, || format!("{} is unseen", job.name));
            continue;
        };
        let exits = evidence.exits.values().filter(|exit| exit.job == *uid && !exit.stopped);
        let failures = exits.filter(|exit| exit.code != 0).count() as u64;
        let is_fair = retries(last) <= failures.min(job.fate.backoff_limit());
        findings.require(Guarantee::OnlyFailuresUseRetries, is_fair, || show(last));

        let due = if matches!(job.fate, Fate::SucceedsAfter(_)) { "Succeeded" } else { "Failed" };
        let is_true = outcome(&last.object).map_or(job.deleted, |outcome| outcome == due);
        findings.require(Guarantee::OutcomeIsTrue, is_true, || show(last));
        let must_go = job.deleted || job.expires;
        findings.require(Guarantee::DeletionFinishes, last.is_gone == must_go, || show(last));
    }
}
