//! Decodes bytes to text, and truncates text to a number of bytes.

use std::borrow::Cow;

/// Bytes that are not valid in their encoding.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} is not UTF-8 or UTF-16 text")]
pub struct NotText {
    /// Counted from 1.
    pub line: usize,
}

/// Decodes UTF-8, or UTF-16 if a byte order mark says so. The mark is removed.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        let valid = text.chars().take_while(|c| *c != char::REPLACEMENT_CHARACTER);
        return Err(NotText { line: valid.filter(|c| *c == '\n').count() + 1 });
    }
    Ok(text)
}

/// The start of a text, without control characters, which JSON would make six times as long.
pub fn head(text: &str, max_bytes: usize) -> String {
    let text = printable(text);
    if text.len() <= max_bytes {
        return text;
    }
    format!("{}...", &text[..text.floor_char_boundary(max_bytes - 3)])
}

/// The end of a text, where a failed program usually prints its error.
pub fn tail(text: &str, max_bytes: usize) -> String {
    let text = printable(text.trim_end());
    if text.len() <= max_bytes {
        return text;
    }
    format!("...{}", &text[text.ceil_char_boundary(text.len() + 3 - max_bytes)..])
}

fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control() || matches!(c, '\n' | '\t')).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_order_mark_decides_the_encoding() {
        for bytes in
            [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"]
        {
            assert_eq!(decode(bytes).unwrap(), "é");
        }
        assert_eq!(decode(b"a\ncaf\xe9\n"), Err(NotText { line: 2 }));
        assert_eq!(decode(b"\xff\xfea\0b"), Err(NotText { line: 1 }));
    }

    #[test]
    fn texts_are_cut_between_characters() {
        assert_eq!(head("ééééé", 8), "éé...");
        assert_eq!(tail("ééééé\u{1b}\n", 8), "...éé");
        assert_eq!(head(&head("ééééé", 8), 8), "éé...");
    }
}
