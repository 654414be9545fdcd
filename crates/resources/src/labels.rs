//! Kubernetes' rules for label keys and values.

const MAX_NAME: usize = 63;
const MAX_PREFIX: usize = 253;

/// The empty string is a valid value.
pub(crate) fn is_label_value(text: &str) -> bool {
    text.len() <= MAX_NAME
        && text.trim_matches(['-', '_', '.']) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub(crate) fn is_label_key(text: &str) -> bool {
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
