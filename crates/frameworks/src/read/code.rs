//! The annotations that name a job's code snapshot.

use serde_json::Value;
use slipway_resources::code::{DIGEST, MAX_PARTS, PARTS, part_names};
use slipway_resources::problem::Problems;

use super::Field;
use crate::job::Code;

pub(super) fn read(annotations: &Field, problems: &mut Problems) -> Option<Code> {
    let (digest, parts) = (annotations.get(DIGEST), annotations.get(PARTS));
    if !digest.is_set() && !parts.is_set() {
        return None;
    }
    let is_hex = |c: u8| matches!(c, b'0'..=b'9' | b'a'..=b'f');
    let hex = digest.text().and_then(|text| text.strip_prefix("sha256:"));
    if !hex.is_some_and(|hex| hex.len() == 64 && hex.bytes().all(is_hex)) {
        digest.refuse(problems, "must be sha256: and the 64 lower-case hex digits of the snapshot");
    }
    let names = parts.text().map(part_names).unwrap_or_default();
    if names.is_empty() {
        parts.refuse(problems, format!("must name 1 to {MAX_PARTS} ConfigMaps, with commas"));
    }
    Some(Code { digest: digest.string()?, parts: names.into_iter().map(str::to_owned).collect() })
}

/// History keeps one snapshot of a job, so its digest stays.
pub(super) fn check_update(old: &Value, new: &Value, problems: &mut Problems) {
    let [old, new] =
        [old, new].map(|job| Field::root(job).get("metadata").get("annotations").get(DIGEST));
    if old.is_set() && old.text() != new.text() {
        new.refuse(problems, "cannot be changed once it is set");
    }
}
