//! Cuts texts to a number of bytes, with a mark where they were cut.

/// The start of a text, without control characters, which JSON would make six times as long.
pub fn head(text: &str, max_bytes: usize) -> String {
    let text = printable(text);
    if text.len() <= max_bytes {
        return text;
    }
    format!("{}...", &text[..text.floor_char_boundary(max_bytes - 3)])
}

/// The end of a text, which is where a program says why it died.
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
    fn texts_are_cut_between_characters() {
        assert_eq!(head("ééééé", 8), "éé...");
        assert_eq!(tail("ééééé\u{1b}\n", 8), "...éé");
        assert_eq!(head(&head("ééééé", 8), 8), "éé...");
    }
}
