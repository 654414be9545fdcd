//! From a file's bytes to text that the YAML parser can take.

use serde::de::IgnoredAny;

use super::ReadError;

/// Decodes UTF-8 or UTF-16, and evens out line endings and byte order marks.
pub(super) fn decode(bytes: &[u8]) -> Result<String, ReadError> {
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(error) => {
                return Err(not_text(&String::from_utf8_lossy(&bytes[..error.valid_up_to()])));
            }
        },
    };
    // The parser takes a NUL for the end of the file, and would drop the rest in silence.
    if let Some((before, _)) = text.split_once('\0') {
        return Err(not_text(before));
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // Files joined with `cat` keep their marks.
    Ok(text.replace("\n\u{feff}", "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, ReadError> {
    let (pairs, rest) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| not_text(&text))?);
    }
    if rest.is_empty() { Ok(text) } else { Err(not_text(&text)) }
}

fn not_text(before: &str) -> ReadError {
    let line = before.matches('\n').count() + 1;
    ReadError::new(line, "this is not UTF-8 or UTF-16 text; save the file as UTF-8")
}

/// Points out a no-break space near an error. Text copied from web pages has them, unseen.
pub(super) fn with_hint(mut error: ReadError, text: &str) -> ReadError {
    let mut near = (1..).zip(text.lines()).skip(error.line.saturating_sub(2)).take(2);
    if let Some((line, _)) = near.find(|(_, line)| line.contains('\u{a0}')) {
        error.message += &format!("; line {line} has a no-break space, which YAML takes for text");
    }
    error
}

/// Cuts JSON objects that follow one another apart, since YAML reads each but not the whole. Each
/// part comes with the number of lines before it. Any other text is one part.
pub(super) fn split_json(text: &str) -> Vec<(usize, &str)> {
    let whole = vec![(0, text)];
    if !text.trim_start().starts_with('{') {
        return whole;
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut parts, mut start, mut lines) = (Vec::new(), 0, 0);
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
