//! Truncates a report to the sizes that NATS, history and events accept.

use std::collections::BTreeMap;

use serde::Serialize;
use slipway_resources::bento::BuildRun;
use slipway_resources::claim::Claim;
use slipway_resources::failure::Failure;
use slipway_resources::lifecycle::Attempt;
use slipway_resources::text::head;

use crate::internal::Report;

/// The label of a job whose record was truncated. Its value lists the truncated parts, such as
/// `labels.resources`.
pub const TRUNCATED: &str = "slipway.dev/truncated";

/// The limit for each of labels, resources and details, as JSON.
pub const MAP_BYTES: usize = 16 * 1024;
const CLAIM_BYTES: usize = 96 * 1024;
const TRANSITIONS_BYTES: usize = 48 * 1024;
const FAILURES_BYTES: usize = 32 * 1024;
/// Attempts past this size are spread over several reports.
pub const ATTEMPTS_BYTES: usize = 256 * 1024;
/// Only builds have runs, and they have no attempts, so this comes out of the attempts' share.
const RUNS_BYTES: usize = 64 * 1024;
const METRICS_BYTES: usize = 4096;
const PREDECESSOR_BYTES: usize = 1024;
/// An image's name with its digest.
pub const IMAGE_BYTES: usize = 1280;
const NAME_BYTES: usize = 253;
pub const MESSAGE_BYTES: usize = 4096;

impl Report {
    /// Truncates each part to its limit. Nothing changes if Slipway wrote the record and the object
    /// has at most 16 KiB of labels.
    #[must_use]
    pub fn bounded(mut self) -> Self {
        let mut texts = vec![(&mut self.reason, NAME_BYTES), (&mut self.message, MESSAGE_BYTES)];
        texts.extend(self.queue.iter_mut().map(|queue| (queue, NAME_BYTES)));
        for step in &mut self.transitions {
            texts.extend([(&mut step.reason, NAME_BYTES), (&mut step.message, MESSAGE_BYTES)]);
        }
        for Failure { rule, replica, node, .. } in
            self.failures.iter_mut().map(|it| &mut it.failure)
        {
            texts.extend(rule.iter_mut().chain(node).chain([replica]).map(|it| (it, NAME_BYTES)));
        }
        for Attempt { role, pod, container, node, reason, message, diagnosis, .. } in
            &mut self.attempts
        {
            let names = [role, pod].into_iter().chain(container).chain(node);
            let names = names.chain(diagnosis.iter_mut().map(|it| &mut it.rule));
            texts.extend(names.map(|name| (name, NAME_BYTES)));
            texts.extend([(reason, MESSAGE_BYTES), (message, MESSAGE_BYTES)]);
        }
        for BuildRun { reason, bento_tag, source_digest, .. } in &mut self.runs {
            let names = [reason, bento_tag].into_iter().chain(source_digest);
            texts.extend(names.map(|name| (name, NAME_BYTES)));
        }
        let is_truncated = texts
            .into_iter()
            .fold(false, |any, (text, max_bytes)| truncate_text(text, max_bytes) | any);
        let is_lineage_cut = self.truncate_lineage();
        let runs_bytes: usize = self.runs.iter().map(json_size).sum();
        let metrics = self.progress.as_mut().map(|it| &mut it.metrics);
        self.stall_timeout_seconds.take_if(|seconds| !(0.0..=1e9).contains(seconds));
        let parts = [
            ("text", is_truncated),
            ("labels", truncate_map(&mut self.labels, MAP_BYTES)),
            ("resources", truncate_map(&mut self.resources, MAP_BYTES)),
            ("details", truncate_map(&mut self.details, MAP_BYTES)),
            ("claim", self.claim.as_mut().is_some_and(truncate_claim)),
            ("transitions", truncate_log(&mut self.transitions, TRANSITIONS_BYTES)),
            ("failures", truncate_log(&mut self.failures, FAILURES_BYTES)),
            ("attempts", truncate_log(&mut self.attempts, ATTEMPTS_BYTES - runs_bytes)),
            ("lineage", is_lineage_cut),
            ("progress", metrics.is_some_and(|it| truncate_map(it, METRICS_BYTES))),
        ];
        for (part, _) in parts.into_iter().filter(|(_, is_truncated)| *is_truncated) {
            mark_truncated(&mut self.labels, part);
        }
        self
    }

    /// Drops a reference that is too long, since a part of one would name something else. Returns
    /// whether anything was dropped.
    fn truncate_lineage(&mut self) -> bool {
        let mut is_cut = false;
        let mut predecessors = vec![&mut self.after];
        for BuildRun { image, after, .. } in &mut self.runs {
            is_cut |= image.take_if(|it| it.len() > IMAGE_BYTES).is_some();
            predecessors.push(after);
        }
        for after in predecessors {
            is_cut |= after.take_if(|it| json_size(it) > PREDECESSOR_BYTES).is_some();
        }
        truncate_log(&mut self.runs, RUNS_BYTES) | is_cut
    }
}

/// The bytes that a value adds to a JSON list, with its comma.
pub fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len() + 1)
}

/// Adds a part to those that the label [`TRUNCATED`] names.
pub fn mark_truncated(labels: &mut BTreeMap<String, String>, part: &str) {
    let parts = labels.entry(TRUNCATED.to_owned()).or_default();
    if !parts.split('.').any(|named| named == part) {
        *parts = format!("{parts}.{part}").trim_start_matches('.').to_owned();
    }
}

/// Returns whether the text was too long.
pub fn truncate_text(text: &mut String, max_bytes: usize) -> bool {
    let is_long = text.len() > max_bytes;
    if is_long {
        *text = head(text, max_bytes);
    }
    is_long
}

/// Keeps the shortest entries, which are the ones that people select by. Returns whether any was
/// dropped.
pub fn truncate_map<V: Serialize>(map: &mut BTreeMap<String, V>, mut max_bytes: usize) -> bool {
    if json_size(map) <= max_bytes {
        return false;
    }
    let count = map.len();
    let entries = std::mem::take(map).into_iter().map(|entry| (json_size(&entry), entry));
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|(size, _)| *size);
    // Leaves space for the `TRUNCATED` label, so that truncating again changes nothing.
    max_bytes = max_bytes.saturating_sub(128);
    for (size, (key, value)) in entries {
        let Some(left) = max_bytes.checked_sub(size) else { break };
        max_bytes = left;
        map.insert(key, value);
    }
    map.len() < count
}

/// Keeps the first entry and the latest. Returns whether any was dropped.
fn truncate_log<T: Serialize>(log: &mut Vec<T>, max_bytes: usize) -> bool {
    let Some((first, later)) = log.split_first() else { return false };
    let mut used = json_size(first);
    let kept = later.iter().rev().take_while(|entry| {
        used += json_size(entry);
        used <= max_bytes
    });
    let end = log.len() - kept.count();
    log.drain(1..end).count() > 0
}

/// Keeps the numbers of the request and the grants, by which admission tracks quota. No valid job's
/// claim is large enough to be truncated.
fn truncate_claim(claim: &mut Claim) -> bool {
    if json_size(claim) <= CLAIM_BYTES {
        return false;
    }
    claim.constraints.clear();
    let mut pod_sets = Vec::new();
    if let Some(request) = &mut claim.request {
        truncate_text(&mut request.queue, NAME_BYTES);
        request.node_selector.clear();
        request.answer = None;
        pod_sets.push(&mut request.pods.0);
    }
    for grant in claim.grant.iter_mut().chain(claim.returned.iter_mut().map(|it| &mut it.grant)) {
        grant.queue = grant.queue.as_deref().map(|queue| head(queue, NAME_BYTES));
        if let Some(flavor) = &mut grant.flavor {
            truncate_text(&mut flavor.name, NAME_BYTES);
            flavor.node_labels.clear();
            flavor.tolerations.clear();
        }
        grant.roles.clear();
        grant.unused.clear();
        pod_sets.push(&mut grant.pods.0);
    }
    for roles in pod_sets {
        for pods in roles.values_mut() {
            truncate_map(&mut pods.each, 768);
        }
        truncate_map(roles, CLAIM_BYTES / 3);
    }
    true
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::MAX_MESSAGE_BYTES;

    fn report(random: &mut fastrand::Rng) -> Report {
        let mut text = || {
            let letter = random.choice(['a', '"', '\u{1}', '😀']).unwrap();
            String::from_iter(std::iter::repeat_n(letter, random.choice([1, 250, 5000]).unwrap()))
        };
        let time = "2030-01-01T00:00:00Z";
        let mut map = |value: Value| {
            Value::from_iter((0..40).map(|n| (text() + &n.to_string(), value.clone())))
        };
        let (labels, each) = (map(json!("v")), map(json!("1")));
        let grant =
            json!({"number": 7, "queue": text(), "pods": {"worker": {"count": 1, "each": each}}});
        let step = json!({"number": 1, "event": "created", "phase": "Pending", "reason": text(), "message": text(), "time": time});
        let attempt = json!({
            "role": text(), "index": 0, "number": 1, "pod": text(), "node": text(), "container": text(),
            "outcome": "Failed", "reason": text(), "message": text(), "finishedAt": time,
        });
        let after = json!({"apiVersion": text(), "kind": "K", "name": text(), "uid": "u"});
        let run = json!({
            "phase": "Succeeded", "reason": text(), "finishedAt": time, "bentoTag": text(),
            "image": text(), "sourceDigest": text(), "after": after,
        });
        let mut report = json!(Report::default());
        for (field, value) in [
            ("reason", json!(text())),
            ("message", json!(text())),
            ("queue", json!(text())),
            ("labels", labels.clone()),
            ("progress", json!({"time": time, "metrics": labels})),
            ("after", after),
            ("runs", json!(vec![run; 60])),
            ("details", labels),
            ("resources", each),
            ("claim", json!({"grant": grant, "request": grant})),
            ("transitions", json!(vec![step; 30])),
            ("attempts", json!(vec![attempt; 60])),
        ] {
            report[field] = value;
        }
        serde_json::from_value(report).unwrap()
    }

    #[test]
    fn any_report_fits_a_message_and_is_cut_only_once() {
        for seed in 0..12 {
            let bounded = report(&mut fastrand::Rng::with_seed(seed)).bounded();
            assert!(json_size(&bounded) <= MAX_MESSAGE_BYTES, "seed {seed}");
            assert!(bounded.claim.as_ref().unwrap().names(7), "seed {seed}");
            assert!(bounded.clone().bounded() == bounded, "seed {seed}");
        }
    }

    #[test]
    fn thousands_of_labels_leave_the_short_ones_and_a_mark() {
        let mut report = Report::default();
        report.labels.insert("team".into(), "vision".into());
        assert_eq!(report.clone().bounded(), report);
        report.labels.extend((0..4400).map(|n| (format!("{n:060}"), "v".repeat(60))));
        let labels = report.bounded().labels;
        assert_eq!((&*labels["team"], &*labels[TRUNCATED]), ("vision", "labels"));
        assert!(labels.len() > 100 && json_size(&labels) <= MAP_BYTES);
    }
}
