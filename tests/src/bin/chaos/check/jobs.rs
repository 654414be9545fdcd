//! What each job's status must show.

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::drill;
use crate::evidence::{Change, Ending, Evidence, Fate, Training, items, text};

/// `Succeeded` or `Failed`, by upstream's conditions.
pub(super) fn outcome(job: &Value) -> Option<&str> {
    let holding = items(&job["status"]["conditions"]).iter().filter(|it| it["status"] == "True");
    holding
        .map(|condition| text(condition, "/type"))
        .rfind(|t| matches!(*t, "Succeeded" | "Failed"))
}

fn retries(job: &Change) -> u64 {
    job.record()["retries"].as_u64().unwrap_or(0)
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    for (uid, submitted) in &evidence.submitted {
        let (name, changes) = (&submitted.name, evidence.changes_of(uid));
        let show = |change: &Change| format!("{name}: {}", change.object["status"]);
        let Some(last) = changes.last() else {
            findings.at_last(Guarantee::OutcomeIsTrue, false, || format!("{name} is unseen"));
            continue;
        };
        findings.at_last(Guarantee::DeletionFinishes, last.is_gone == submitted.must_go(), || {
            show(last)
        });

        let Some(job) = submitted.training() else { continue };
        for (before, after) in changes.iter().zip(changes.iter().skip(1)) {
            let kept = retries(after) >= retries(before);
            findings.always(Guarantee::RetriesNeverReset, kept, || show(after));
            let stands =
                outcome(&before.object).is_none_or(|was| outcome(&after.object) == Some(was));
            findings.always(Guarantee::OutcomeIsFinal, stands, || show(after));
        }
        let crashes = evidence.runs_of(uid).filter(|run| run.ended(Ending::Crashed)).count() as u64;
        let is_fair = retries(last) <= crashes.min(job.fate.backoff_limit());
        findings.always(Guarantee::OnlyFailuresUseRetries, is_fair, || show(last));
        findings.always(Guarantee::OutcomeIsTrue, is_true(evidence, uid, job, last), || show(last));
        let has_ended = submitted.deleted || outcome(&last.object).is_some();
        findings.at_last(Guarantee::OutcomeIsTrue, has_ended, || show(last));

        if let Some((_, phase)) = drill::JOBS.iter().find(|(drilled, _)| drilled == name) {
            let then = changes.iter().rfind(|it| it.at <= evidence.outage.until);
            let holds = then.is_some_and(|it| !it.is_gone && it.record()["phase"] == *phase);
            findings.always(Guarantee::WorkOutlastsOutages, holds, || {
                format!("{name} should have been {phase}: {:?}", then.map(show))
            });
        }
    }
}

/// Whether all that the status says of how programs ended is so.
fn is_true(evidence: &Evidence, uid: &str, job: &Training, last: &Change) -> bool {
    let ended = |replica: &str, ending| {
        evidence.runs_of(uid).any(|run| run.replica == replica && run.ended(ending))
    };
    let successes =
        items(&last.record()["attempts"]).iter().filter(|it| it["outcome"] == "Succeeded");
    successes.into_iter().all(|attempt| ended(text(attempt, "/pod"), Ending::Finished))
        && match (outcome(&last.object), job.fate) {
            (None, _) | (Some("Failed"), Fate::Hangs) => true,
            (Some("Failed"), Fate::FailsAfter(_)) => {
                job.replicas.iter().any(|replica| ended(replica, Ending::Crashed))
            }
            (Some("Succeeded"), Fate::SucceedsAfter(_)) => {
                job.replicas[..job.deciding].iter().all(|replica| ended(replica, Ending::Finished))
            }
            _ => false,
        }
}
