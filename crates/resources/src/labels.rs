//! Kubernetes' rules for label keys and values.

use serde_json::Value;

use crate::problem::{Path, Problems};

pub(crate) const MAX_NAME: usize = 63;
const MAX_PREFIX: usize = 253;

/// The empty string is a valid value.
pub fn is_label_value(text: &str) -> bool {
    text.len() <= MAX_NAME
        && text.trim_matches(['-', '_', '.']) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// For an object whose name is used as a label's value.
pub(crate) fn check_name_length(object: &Value, problems: &mut Problems) {
    if object["metadata"]["name"].as_str().is_some_and(|name| name.len() > MAX_NAME) {
        let message = format!("is a label's value, so it may have at most {MAX_NAME} characters");
        problems.error(Path::of(["metadata", "name"]), message);
    }
}

pub fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').unwrap_or(("none", text));
    let is_part = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
    };
    prefix.len() <= MAX_PREFIX
        && prefix.split('.').all(is_part)
        && !name.is_empty()
        && is_label_value(name)
}
