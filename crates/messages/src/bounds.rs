//! Keeps a report within what the bus, history and events take, whatever its object holds.

use std::collections::BTreeMap;

use serde::Serialize;
use slipway_resources::claim::Claim;
use slipway_resources::lifecycle::Attempt;
use slipway_resources::text::{head, tail};

use crate::internal::Report;

/// The label of a job whose record was cut. Its value names what was: `labels.resources`, say.
pub const TRUNCATED: &str = "slipway.dev/truncated";

/// Each of labels, resources and details, as JSON.
const MAP_BYTES: usize = 16 * 1024;
const CLAIM_BYTES: usize = 96 * 1024;
const TRANSITIONS_BYTES: usize = 48 * 1024;
/// More attempts than this take several reports.
pub const ATTEMPTS_BYTES: usize = 256 * 1024;
const NAME_BYTES: usize = 253;
const MESSAGE_BYTES: usize = 4096;

impl Report {
    /// The same report, if Slipway wrote its record and the object has no more than 16 KiB of labels.
    #[must_use]
    pub fn bounded(mut self) -> Self {
        cut(&mut self.reason, NAME_BYTES);
        cut(&mut self.message, MESSAGE_BYTES);
        self.queue.iter_mut().for_each(|queue| cut(queue, NAME_BYTES));
        for step in &mut self.transitions {
            cut(&mut step.reason, NAME_BYTES);
            cut(&mut step.message, MESSAGE_BYTES);
        }
        self.attempts.iter_mut().for_each(bound_attempt);
        let parts = [
            ("labels", fit_map(&mut self.labels, MAP_BYTES)),
            ("resources", fit_map(&mut self.resources, MAP_BYTES)),
            ("details", fit_map(&mut self.details, MAP_BYTES)),
            ("claim", self.claim.as_mut().is_some_and(fit_claim)),
            ("transitions", fit_log(&mut self.transitions, TRANSITIONS_BYTES)),
            ("attempts", fit_log(&mut self.attempts, ATTEMPTS_BYTES)),
        ];
        let cut = Vec::from_iter(parts.into_iter().filter(|part| part.1).map(|part| part.0));
        if !cut.is_empty() {
            self.labels.insert(TRUNCATED.to_owned(), cut.join("."));
        }
        self
    }
}

/// What a value adds to a JSON list.
pub fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len() + 1)
}

fn cut(text: &mut String, max_bytes: usize) {
    if text.len() > max_bytes {
        *text = head(text, max_bytes);
    }
}

fn bound_attempt(attempt: &mut Attempt) {
    let Attempt { role, pod, reason, container, node, message, .. } = attempt;
    [role, pod].into_iter().chain(container).chain(node).for_each(|name| cut(name, NAME_BYTES));
    cut(reason, MESSAGE_BYTES);
    if message.len() > MESSAGE_BYTES {
        *message = tail(message, MESSAGE_BYTES);
    }
}

/// Keeps the shortest entries, which are the ones that people select by. Says whether any went.
pub fn fit_map<V: Serialize>(map: &mut BTreeMap<String, V>, mut room: usize) -> bool {
    if json_size(map) <= room {
        return false;
    }
    let count = map.len();
    let entries = std::mem::take(map).into_iter().map(|entry| (json_size(&entry), entry));
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|(size, _)| *size);
    // Room for the mark, so that a report is cut only once.
    room = room.saturating_sub(128);
    for (size, (key, value)) in entries {
        let Some(left) = room.checked_sub(size) else { break };
        room = left;
        map.insert(key, value);
    }
    map.len() < count
}

/// Keeps the first entry and the latest. Says whether any went.
fn fit_log<T: Serialize>(log: &mut Vec<T>, room: usize) -> bool {
    let Some((first, later)) = log.split_first() else { return false };
    let mut used = json_size(first);
    let kept = later.iter().rev().take_while(|entry| {
        used += json_size(entry);
        used <= room
    });
    let end = log.len() - kept.count();
    log.drain(1..end).count() > 0
}

/// The numbers stay, since they are what holds quota. No valid job's claim is this large.
fn fit_claim(claim: &mut Claim) -> bool {
    if json_size(claim) <= CLAIM_BYTES {
        return false;
    }
    let mut shapes = Vec::new();
    if let Some(request) = &mut claim.request {
        cut(&mut request.queue, NAME_BYTES);
        (request.node_selector, request.answer) = (Vec::new(), None);
        shapes.push(&mut request.pods.0);
    }
    for grant in claim.grant.iter_mut().chain(claim.returned.iter_mut().map(|it| &mut it.grant)) {
        grant.queue.iter_mut().for_each(|queue| cut(queue, NAME_BYTES));
        if let Some(flavor) = &mut grant.flavor {
            cut(&mut flavor.name, NAME_BYTES);
            (flavor.node_labels, flavor.tolerations) = Default::default();
        }
        shapes.push(&mut grant.pods.0);
    }
    for roles in shapes {
        for pods in roles.values_mut() {
            fit_map(&mut pods.each, 768);
        }
        fit_map(roles, CLAIM_BYTES / 3);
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
        let mut report = json!(Report::default());
        for (field, value) in [
            ("reason", json!(text())),
            ("message", json!(text())),
            ("queue", json!(text())),
            ("labels", labels.clone()),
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
