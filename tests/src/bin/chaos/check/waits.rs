//! Work of every kind says why it waits, and a job reports what blocks its pods.

use jiff::SignedDuration;
use serde_json::Value;

use super::{Findings, Guarantee};
use crate::evidence::{Evidence, items, text};

/// Longer than faults can keep `training` from its work, even on a busy machine.
pub const MAX_UNEXPLAINED_WAIT: SignedDuration = SignedDuration::from_secs(120);

fn says_why(state: &Value) -> bool {
    !text(state, "/reason").is_empty() && !text(state, "/message").is_empty()
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    for (uid, job) in &evidence.submitted {
        let changes = evidence.changes_of(uid);
        for change in changes.iter().skip_while(|it| it.record().is_null()) {
            let status = &change.object["status"];
            let is_wait = |it: &&Value| it["type"] == "Waiting" && it["status"] == "True";
            let holds = says_why(change.record())
                && items(&status["conditions"]).iter().filter(is_wait).all(says_why);
            findings.always(Guarantee::WaitsSayWhy, holds, || format!("{}: {status}", job.name));
        }
        let first_reason = changes.iter().find(|it| it.is_gone || says_why(it.record()));
        let delay = first_reason.map(|it| it.at.duration_since(changes[0].at));
        findings.eventually(
            Guarantee::WaitsSayWhy,
            delay.is_some_and(|it| it < MAX_UNEXPLAINED_WAIT),
            || format!("{} said nothing at first, for {delay:?}", job.name),
        );
    }
    for blocked in &evidence.blocked_pods {
        let was_long = blocked
            .until
            .is_some_and(|it| it.duration_since(blocked.since) >= MAX_UNEXPLAINED_WAIT);
        findings.always(
            Guarantee::WaitsSayWhy,
            !was_long || evidence.has_explained(blocked),
            || {
                let job = evidence.submitted.get(&blocked.job).map_or("", |job| &job.name);
                format!("{job} never said {:?}, which began at {}", blocked.obstacle, blocked.since)
            },
        );
    }
}
