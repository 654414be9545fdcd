//! Cutting what Postgres would refuse, or NATS would not carry. A cut leaves a mark.

use std::collections::BTreeMap;

use jiff::Timestamp;
use slipway_messages::{event::EventData, internal::Report};
use slipway_resources::changes::TRUNCATED;
use slipway_store::key_text;

/// A label's key and value share an index entry. Kubernetes allows them 380 bytes.
const MAX_LABEL_BYTES: usize = 1024;
/// More than any status holds. Each becomes an event, with all of the job's labels.
const MAX_TRANSITIONS: usize = 500;
const MAX_MAP_BYTES: usize = 48 * 1024;
const MAX_TEXT_BYTES: usize = 8 * 1024;
/// The year 9999 begins. Later times may not survive rounding, or a change of time zone.
const LATEST: Timestamp = Timestamp::constant(253_370_764_800, 0);

/// Brings keys and times within what Postgres takes.
pub fn fit_report(report: &mut Report) {
    let labels = report.labels.len();
    report.labels.retain(|key, value| key.len() + value.len() <= MAX_LABEL_BYTES);
    let mut is_cut = report.labels.len() < labels;
    // History counts the steps that are left out, as it does after an outage.
    if let Some(excess) = report.transitions.len().checked_sub(MAX_TRANSITIONS) {
        report.transitions.drain(1..1 + excess);
    }

    let mut keys = Vec::from_iter(&mut report.queue);
    let mut times = vec![&mut report.created_at];
    let ends = [&mut report.started_at, &mut report.finished_at, &mut report.deleted_at];
    times.extend(ends.into_iter().flatten());
    times.extend(report.transitions.iter_mut().map(|step| &mut step.time));
    for attempt in &mut report.attempts {
        keys.extend([&mut attempt.role, &mut attempt.pod]);
        keys.extend(attempt.node.iter_mut().chain(&mut attempt.container));
        times.extend(attempt.started_at.iter_mut().chain([&mut attempt.finished_at]));
        is_cut |= cut(&mut attempt.reason) | cut(&mut attempt.message);
    }
    for key in keys {
        is_cut |= replace(key, key_text(key));
    }
    for time in times {
        is_cut |= replace(time, (*time).clamp(Timestamp::UNIX_EPOCH, LATEST));
    }
    if is_cut {
        mark(&mut report.labels);
    }
}

/// An event copies its job's row, which an earlier release may have made of any size.
pub fn fit_event(data: &mut EventData) {
    let mut is_cut = cut(&mut data.reason) | cut(&mut data.message);
    is_cut |= data.queue.as_mut().is_some_and(cut);
    for map in [&mut data.labels, &mut data.resources] {
        let mut bytes = 0;
        map.retain(|key, value| {
            // With quotes and punctuation.
            bytes += key.len() + value.len() + 6;
            bytes <= MAX_MAP_BYTES
        });
        is_cut |= bytes > MAX_MAP_BYTES;
    }
    if is_cut {
        mark(&mut data.labels);
    }
}

fn cut(text: &mut String) -> bool {
    let is_long = text.len() > MAX_TEXT_BYTES;
    if is_long {
        *text = format!("{}...", &text[..text.floor_char_boundary(MAX_TEXT_BYTES - 3)]);
    }
    is_long
}

/// Says whether the value has changed.
fn replace<T: PartialEq>(place: &mut T, value: T) -> bool {
    std::mem::replace(place, value) != *place
}

fn mark(labels: &mut BTreeMap<String, String>) {
    labels.entry(TRUNCATED.to_owned()).or_insert_with(|| "true".to_owned());
}
