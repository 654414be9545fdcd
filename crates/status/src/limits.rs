//! Truncates the values of a report that Postgres would refuse, and the fields of an oversized
//! event.

use jiff::Timestamp;
use slipway_messages::bounds::{
    MAP_BYTES, MESSAGE_BYTES, mark_truncated, truncate_map, truncate_text,
};
use slipway_messages::event::EventData;
use slipway_messages::internal::Report;
use slipway_store::key_text;

/// A label's key and value share an index entry. Kubernetes allows them 380 bytes.
const MAX_LABEL_BYTES: usize = 1024;
/// The start of the year 9999. Later times may not survive rounding, or a change of time zone.
pub const LATEST: Timestamp = Timestamp::constant(253_370_764_800, 0);

/// Brings a bounded report's keys and times within what Postgres accepts.
pub fn clamp_report(report: &mut Report) {
    let is_long = |key: &String, value: &mut String| key.len() + value.len() > MAX_LABEL_BYTES;
    if report.labels.extract_if(.., is_long).count() > 0 {
        mark_truncated(&mut report.labels, "labels");
    }
    let mut keys = Vec::from_iter(&mut report.queue);
    let mut times = vec![&mut report.created_at];
    let ends = [&mut report.started_at, &mut report.finished_at, &mut report.deleted_at];
    times.extend(ends.into_iter().flatten());
    times.extend(report.transitions.iter_mut().map(|step| &mut step.time));
    for run in &mut report.runs {
        times.extend(run.started_at.iter_mut().chain([&mut run.finished_at]));
    }
    for attempt in &mut report.attempts {
        keys.extend([&mut attempt.role, &mut attempt.pod]);
        keys.extend(attempt.node.iter_mut().chain(&mut attempt.container));
        times.extend(attempt.started_at.iter_mut().chain([&mut attempt.finished_at]));
    }
    for key in keys {
        if replace(key, key_text(key)) {
            mark_truncated(&mut report.labels, "text");
        }
    }
    for time in times {
        if replace(time, (*time).clamp(Timestamp::UNIX_EPOCH, LATEST)) {
            mark_truncated(&mut report.labels, "times");
        }
    }
}

/// An event copies its job's row, which an earlier release may have made of any size.
pub fn truncate_event(data: &mut EventData) {
    let texts = [&mut data.reason, &mut data.message].into_iter().chain(&mut data.queue);
    let parts = [
        ("text", texts.fold(false, |any, text| truncate_text(text, MESSAGE_BYTES) | any)),
        ("labels", truncate_map(&mut data.labels, MAP_BYTES)),
        ("resources", truncate_map(&mut data.resources, MAP_BYTES)),
    ];
    for (part, _) in parts.into_iter().filter(|(_, is_truncated)| *is_truncated) {
        mark_truncated(&mut data.labels, part);
    }
}

/// Returns whether the value has changed.
fn replace<T: PartialEq>(place: &mut T, value: T) -> bool {
    std::mem::replace(place, value) != *place
}
