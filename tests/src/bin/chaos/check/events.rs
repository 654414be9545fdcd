//! What the public stream and history must show.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Findings, Guarantee, jobs};
use crate::evidence::{Evidence, Message, Submitted, text};

const DATA: [&str; 13] = [
    "cluster",
    "namespace",
    "name",
    "uid",
    "apiVersion",
    "kind",
    "sequence",
    "phase",
    "reason",
    "message",
    "queue",
    "labels",
    "resources",
];

fn name(event: &Value) -> &str {
    text(event, "/type").strip_prefix("dev.slipway.job.").unwrap_or_default()
}

pub(super) fn check(evidence: &Evidence, findings: &mut Findings) {
    let size = evidence.largest_message;
    findings.require(Guarantee::MessagesAreSmall, size < 512 << 10, || format!("{size} bytes"));

    let mut by_id = BTreeMap::new();
    for message in evidence.stream.iter().chain(&evidence.heard) {
        let show = || format!("{} {}", message.subject, message.body);
        findings.require(Guarantee::EventsAreWellFormed, is_well_formed(message), show);
        let first = by_id.entry(&message.id).or_insert(&message.body);
        findings.require(Guarantee::RepeatsAreIdentical, **first == message.body, show);
    }
    // What a subscriber heard counts too, since it cannot be taken back.
    let mut by_job = BTreeMap::<&str, Vec<&Value>>::new();
    for event in by_id.into_values() {
        by_job.entry(text(event, "/data/uid")).or_default().push(event);
    }
    for (uid, job) in &evidence.submitted {
        let mut events = by_job.remove(uid.as_str()).unwrap_or_default();
        events.sort_by_key(|event| event["data"]["sequence"].as_u64());
        let names: Vec<&str> = events.iter().map(|event| name(event)).collect();
        let last = evidence.jobs.get(uid).and_then(|changes| changes.last());
        let outcome = last.and_then(|job| jobs::outcome(&job.object)).map(str::to_lowercase);
        let is_kept = |event: &Value| evidence.stream.iter().any(|kept| kept.id == event["id"]);
        let is_whole = tells_all(job, &names, outcome.as_deref())
            && events
                .iter()
                .zip(1..)
                .all(|(event, n)| event["data"]["sequence"] == n && is_kept(event));
        findings
            .require(Guarantee::EventsAreComplete, is_whole, || format!("{}: {names:?}", job.name));

        let history = evidence.history.get(uid).into_iter().flatten();
        findings.require(Guarantee::HistoryMatchesStream, history.eq(events), || job.name.clone());
    }
}

fn is_well_formed(Message { subject, id, body }: &Message) -> bool {
    let [namespace, kind, job] =
        ["/data/namespace", "/data/kind", "/data/name"].map(|at| text(body, at));
    *subject
        == format!("slipway.events.v1.{namespace}.{}.{job}.{}", kind.to_lowercase(), name(body))
        && body["id"] == **id
        && body["specversion"] == "1.0"
        && DATA.iter().all(|field| body["data"].get(field).is_some())
}

/// A job that someone deleted may have gone before its last report, or its first, was stored.
fn tells_all(job: &Submitted, names: &[&str], outcome: Option<&str>) -> bool {
    let mut life = names;
    if job.deleted || job.expires {
        let Some(rest) = names.strip_suffix(&["deleted"]) else {
            return job.deleted && names.is_empty();
        };
        life = rest;
    }
    let Some(steps) = life.strip_prefix(&["created"]) else { return false };
    let steps = match steps.split_last() {
        Some((last, before)) if Some(*last) == outcome => before,
        _ if job.deleted => steps,
        _ => return false,
    };
    !steps.iter().any(|step| ["created", "succeeded", "failed", "deleted"].contains(step))
}
