//! Rows as JSON, in a form that Postgres takes.

use serde::Serialize;

use crate::{Error, Result};

/// JSON text to cast to `jsonb`. Postgres cannot store NUL, which pods do print, so each one
/// becomes U+FFFD.
pub(crate) fn encode(rows: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(rows).map_err(|error| Error::Refused(error.to_string()))?;
    if !json.contains(r"\u0000") {
        return Ok(json);
    }
    // Escaped backslashes are set apart first: `\\u0000` is text, not a NUL.
    let parts: Vec<_> = json.split(r"\\").map(|part| part.replace(r"\u0000", r"\ufffd")).collect();
    Ok(parts.join(r"\\"))
}

/// Truncates a name to fit an index, ending it in `...`. Any Kubernetes name fits unchanged.
pub fn key_text(text: &str) -> String {
    const MAX_BYTES: usize = 253;
    if text.len() <= MAX_BYTES {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(MAX_BYTES - 3)])
}

/// A row of `jobs` as the JSON of a [`crate::Record`].
macro_rules! record_json {
    () => {
        "json_build_object(
            'job', json_build_object(
                'uid', uid, 'cluster', cluster, 'namespace', namespace, 'name', name,
                'apiVersion', api_version, 'kind', kind, 'phase', phase, 'reason', reason,
                'message', message, 'labels', labels, 'queue', queue, 'resources', resources,
                'details', details, 'pods', pods, 'retries', retries, 'createdAt', created_at,
                'startedAt', started_at, 'finishedAt', finished_at, 'deletedAt', deleted_at,
                'cause', cause, 'after', predecessor,
                'time', CASE WHEN clock_sequence = sequence THEN slipway_time_split(clock) END,
                'submitter', (SELECT username FROM submitters AS s(its_cluster, its_uid)
                              WHERE its_cluster = cluster AND its_uid = uid),
                'runSeconds', date_part('epoch', slipway_run_time(
                    ran, running_since, first_started_at, coalesce(finished_at, deleted_at)))),
            'run_time', json_build_object(
                'seconds', date_part('epoch', coalesce(ran, finished_at - first_started_at, '0')),
                'since', running_since),
            'clock', CASE WHEN clock_sequence = sequence THEN clock END,
            'namespace_uid', namespace_uid, 'version', version, 'transition', transition,
            'sequence', sequence, 'found_at', found_at)::text"
    };
}
pub(crate) use record_json;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_nul_is_replaced() {
        for text in ["a\0b", r"\u0000", "\\\0", "\\\\\0\\u0000\0", "plain"] {
            let back: String = serde_json::from_str(&encode(&text).unwrap()).unwrap();
            assert_eq!(back, text.replace('\0', "\u{fffd}"));
        }
    }
}
