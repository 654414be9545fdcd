//! Prepares a file's text for the YAML parser.

use serde::de::IgnoredAny;

use super::ReadError;

/// Decodes a file, and normalizes its line endings to `\n`.
pub(super) fn decode(bytes: &[u8]) -> Result<String, ReadError> {
    let not_text =
        |line| ReadError::new(line, "this is not UTF-8 or UTF-16 text; save the file as UTF-8");
    let text = crate::text::decode(bytes).map_err(|error| not_text(error.line))?;
    // The parser treats a NUL as the end of the file, and would silently drop the rest.
    if let Some((before, _)) = text.split_once('\0') {
        return Err(not_text(before.matches('\n').count() + 1));
    }
    // Files joined with `cat` have a byte order mark at the start of each part.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n"))
}

/// Mentions a no-break space near an error. They are invisible, and common in text from web pages.
pub(super) fn hint_no_break_space(mut error: ReadError, text: &str) -> ReadError {
    let mut near = (1..).zip(text.lines()).skip(error.line.saturating_sub(2)).take(2);
    if let Some((line, _)) = near.find(|(_, line)| line.contains('\u{a0}')) {
        error.message += &format!("; line {line} has a no-break space, which YAML takes for text");
    }
    error
}

/// Splits concatenated JSON objects, since YAML parses each but not the sequence. Each part comes
/// with the number of lines before it. Any other text is one part.
pub(super) fn split_json(text: &str) -> Vec<(usize, &str)> {
    let whole = vec![(0, text)];
    if !text.trim_start().starts_with('{') {
        return whole;
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let mut parts = Vec::new();
    let mut start = 0;
    let mut lines = 0;
    while let Some(value) = values.next() {
        if value.is_err() || parts.len() > super::MAX_VALUES {
            return whole;
        }
        let part = &text[start..values.byte_offset()];
        parts.push((lines, part));
        lines += part.matches('\n').count();
        start += part.len();
    }
    parts
}
