//! The endpoint gets its namespace's events and no others, in order, and each at least once.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, Guarantee};
use crate::evidence::{Evidence, text};
use crate::load::UNQUEUED;

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let mut reached = BTreeMap::new();
    let mut got = Vec::new();
    for event in &evidence.notifications {
        let sequence = event["data"]["sequence"].as_u64().unwrap_or(u64::MAX);
        let last = reached.entry(text(event, "/data/uid")).or_insert(0);
        let holds = sequence <= *last + 1 && event["data"]["namespace"] == UNQUEUED;
        findings.always(Guarantee::NotificationsArriveInOrder, holds, || {
            format!("after number {last} came {event}")
        });
        if sequence > *last {
            *last = sequence;
            got.push(text(event, "/id"));
        }
    }
    let mut seen = BTreeSet::new();
    let own = evidence.end.stream.iter().filter(|it| it.body["data"]["namespace"] == UNQUEUED);
    let due = Vec::from_iter(own.map(|it| &*it.id).filter(|id| seen.insert(*id)));
    findings.eventually(Guarantee::NotificationsArriveInOrder, got == due, || {
        let same = got.iter().zip(&due).take_while(|(got, due)| got == due).count();
        format!("delivery {same} was {:?}, and the stream has {:?}", got.get(same), due.get(same))
    });
}
