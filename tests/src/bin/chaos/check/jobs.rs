//! Checks each job's status.

use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{Change, Evidence, ExitCause, Script, Training, items, text};
use crate::store_outage;

/// `Succeeded` or `Failed`, by upstream's conditions.
pub(super) fn outcome(job: &Value) -> Option<&str> {
    let holding = items(&job["status"]["conditions"]).iter().filter(|it| it["status"] == "True");
    holding
        .map(|condition| text(condition, "/type"))
        .map(|name| if name == "Complete" { "Succeeded" } else { name })
        .rfind(|t| matches!(*t, "Succeeded" | "Failed"))
}

fn retries(job: &Change) -> u64 {
    job.record()["retries"].as_u64().unwrap_or(0)
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    for (uid, submitted) in &evidence.submitted {
        let name = &submitted.name;
        let changes = evidence.changes_of(uid);
        let show = |change: &Change| format!("{name}: {}", change.object["status"]);
        let Some(last) = changes.last() else {
            findings.eventually(Guarantee::OutcomeIsTrue, false, || format!("{name} is unseen"));
            continue;
        };
        findings.eventually(
            Guarantee::DeletionFinishes,
            last.is_gone == submitted.must_be_deleted(),
            || show(last),
        );

        let Some(job) = submitted.training() else { continue };
        for (before, after) in changes.iter().zip(changes.iter().skip(1)) {
            let kept = retries(after) >= retries(before);
            findings.always(Guarantee::RetriesNeverReset, kept, || show(after));
            let is_unchanged =
                outcome(&before.object).is_none_or(|was| outcome(&after.object) == Some(was));
            findings.always(Guarantee::OutcomeIsFinal, is_unchanged, || show(after));
        }
        let crashes =
            evidence.runs_of(uid).filter(|run| run.ended(ExitCause::Crashed)).count() as u64;
        let is_justified = retries(last) <= crashes.min(job.script.backoff_limit());
        findings.always(Guarantee::OnlyFailuresUseRetries, is_justified, || show(last));
        findings
            .always(Guarantee::OutcomeIsTrue, is_accurate(evidence, uid, job, last), || show(last));
        let has_ended = submitted.deleted || outcome(&last.object).is_some();
        findings.eventually(Guarantee::OutcomeIsTrue, has_ended, || show(last));

        if let Some((_, phase)) = store_outage::JOBS.iter().find(|(job_name, _)| job_name == name) {
            let then = changes.iter().rfind(|it| it.at <= evidence.outage.until);
            let holds = then.is_some_and(|it| !it.is_gone && it.record()["phase"] == *phase);
            findings.always(Guarantee::WorkOutlastsOutages, holds, || {
                format!("{name} should have been {phase}: {:?}", then.map(show))
            });
        }
    }
}

/// Whether the status matches how the job's containers really ended.
fn is_accurate(evidence: &Evidence, uid: &str, job: &Training, last: &Change) -> bool {
    let ended = |replica: &str, cause| {
        evidence.runs_of(uid).any(|run| run.replica == replica && run.ended(cause))
    };
    let successes =
        items(&last.record()["attempts"]).iter().filter(|it| it["outcome"] == "Succeeded");
    successes.into_iter().all(|attempt| ended(text(attempt, "/pod"), ExitCause::Finished))
        && match (outcome(&last.object), job.script) {
            (None, _) | (Some("Failed"), Script::Hangs) => true,
            (Some("Failed"), Script::FailsAfter(_)) => {
                job.replicas.iter().any(|replica| ended(replica, ExitCause::Crashed))
            }
            (Some("Succeeded"), Script::SucceedsAfter(_)) => job.replicas[..job.required_replicas]
                .iter()
                .all(|replica| ended(replica, ExitCause::Finished)),
            _ => false,
        }
}
