//! Checks the public event stream and history.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Findings, Guarantee, jobs};
use crate::evidence::{Change, Evidence, Message, Submitted, items, text};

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
    let mut by_id = BTreeMap::new();
    for message in evidence.end.stream.iter().chain(&evidence.published_events) {
        let show = || format!("{} {}", message.subject, message.body);
        let first = by_id.entry(&message.id).or_insert(&*message.body);
        findings.always(Guarantee::EventsAreWellFormed, is_well_formed(message), show);
        findings.always(Guarantee::RepeatsAreIdentical, **first == *message.body, show);
    }
    // Events that a subscriber received count too, even if the stream has since lost them.
    let mut by_job = BTreeMap::<&str, Vec<&Value>>::new();
    for event in by_id.into_values() {
        by_job.entry(text(event, "/data/uid")).or_default().push(event);
    }
    let kept = BTreeSet::from_iter(evidence.end.stream.iter().map(|message| &*message.id));
    for (uid, job) in &evidence.submitted {
        let mut events = by_job.remove(uid.as_str()).unwrap_or_default();
        events.sort_by_key(|event| event["data"]["sequence"].as_u64());
        let names: Vec<&str> = events.iter().map(|event| name(event)).collect();
        let is_in_place = |(event, n): (&&Value, u64)| {
            event["data"]["sequence"] == n && kept.contains(text(event, "/id"))
        };
        let is_complete = covers_whole_life(job, &names, evidence.changes_of(uid).last())
            && events.iter().zip(1..).all(is_in_place);
        findings.eventually(Guarantee::EventsAreComplete, is_complete, || {
            format!("{}: {names:?}", job.name)
        });

        let history = evidence.end.history.get(uid).into_iter().flatten().map(|event| &**event);
        findings
            .eventually(Guarantee::HistoryMatchesStream, history.eq(events), || job.name.clone());
    }
}

fn is_well_formed(Message { subject, id, body }: &Message) -> bool {
    let [namespace, kind, job] =
        ["/data/namespace", "/data/kind", "/data/name"].map(|at| text(body, at));
    let kind = kind.to_lowercase();
    let job = job.replace('.', "_");
    *subject == format!("slipway.events.v1.{namespace}.{kind}.{job}.{}", name(body))
        && body["id"] == **id
        && body["specversion"] == "1.0"
        && DATA.iter().all(|field| body["data"].get(field).is_some())
}

/// Whether the events cover the job's whole life. A deleted job may have gone before its last
/// report, or even its first, was stored.
fn covers_whole_life(job: &Submitted, names: &[&str], last: Option<&Change>) -> bool {
    let mut life = names;
    if job.must_be_deleted() {
        let Some(rest) = names.strip_suffix(&["deleted"]) else {
            return job.deleted && names.is_empty();
        };
        life = rest;
    }
    let (Some(last), Some(steps)) = (last, life.strip_prefix(&["created"])) else { return false };
    let logged = items(&last.record()["transitions"]).iter().map(|step| text(step, "/event"));
    if !job.deleted && !life.ends_with(&Vec::from_iter(logged)) {
        return false;
    }
    if job.training().is_none() {
        return !steps.iter().any(|step| ["created", "deleted"].contains(step));
    }
    let outcome = jobs::outcome(&last.object).map(str::to_lowercase);
    let steps = match steps.split_last() {
        Some((last, before)) if Some(*last) == outcome.as_deref() => before,
        _ if job.deleted => steps,
        _ => return false,
    };
    !steps.iter().any(|step| ["created", "succeeded", "failed", "deleted"].contains(step))
}
