//! Each pod is charged for the time that it was on a node, and for no other.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Findings, Guarantee};
use crate::evidence::{Evidence, NAME, UID, has_ended, text};

const TOLERANCE_SECONDS: f64 = 1.0;

/// When the observer first saw a pod on a node, and first saw it finished or gone.
#[derive(Default)]
struct Stay<'a> {
    name: &'a str,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let mut stays = BTreeMap::<&str, Stay>::new();
    for change in &evidence.pods {
        let pod = &*change.object;
        let stay = stays.entry(text(pod, UID)).or_default();
        stay.name = text(pod, NAME);
        if pod["spec"]["nodeName"].is_string() {
            stay.since.get_or_insert(change.at);
        }
        if change.is_gone || has_ended(pod) {
            stay.until.get_or_insert(change.at);
        }
    }
    for (uid, Stay { name, since, until }) in stays {
        let end = until.unwrap_or(evidence.end.usage_read_at);
        let stayed = since.map(|since| end.duration_since(since).as_secs_f64());
        let charged = evidence.end.usage.get(uid);
        let holds = match stayed {
            Some(stayed) => (charged.unwrap_or(&0.0) - stayed).abs() <= TOLERANCE_SECONDS,
            None => charged.is_none(),
        };
        findings.eventually(Guarantee::BillsAreTrue, holds, || {
            format!(
                "{name} ({uid}) is charged for {charged:.3?} s, and was on a node for \
                 {stayed:.3?} s, from {since:.3?} to {until:.3?}"
            )
        });
    }
}
