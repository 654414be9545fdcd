//! Splits a Dockerfile into instructions. It parses only as much as the fast path needs.

use std::ops::Range;

#[derive(Debug, PartialEq, Eq)]
pub struct Instruction {
    /// In upper case.
    pub keyword: String,
    /// Such as `--chown=a:b`.
    pub flags: Vec<String>,
    pub arguments: String,
    /// Counted from 0.
    pub lines: Range<usize>,
}

pub fn parse(text: &str) -> Vec<Instruction> {
    let mut instructions = Vec::new();
    let mut joined = String::new();
    let mut start = None;
    for (number, line) in text.lines().enumerate() {
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        let first = *start.get_or_insert(number);
        let continued = line.trim_end().strip_suffix('\\');
        joined += continued.unwrap_or(line);
        if continued.is_none() {
            instructions.push(Instruction::new(&std::mem::take(&mut joined), first..number + 1));
            start = None;
        }
    }
    instructions.extend(start.map(|first| Instruction::new(&joined, first..usize::MAX)));
    instructions
}

/// Whether the Dockerfile sets its own escape character or has a here-document, which [`parse`]
/// would split differently from buildah.
pub fn has_unsupported_syntax(text: &str) -> bool {
    let sets_escape = |line: &str| {
        let words = String::from_iter(line.split_whitespace().take(3));
        words.to_ascii_lowercase().starts_with("#escape=")
    };
    let opens_document =
        |rest: &str| rest.starts_with(|c: char| c.is_alphabetic() || "-_'\"".contains(c));
    text.lines().any(sets_escape) || text.split("<<").skip(1).any(opens_document)
}

impl Instruction {
    fn new(text: &str, lines: Range<usize>) -> Self {
        fn first_word(text: &str) -> (&str, &str) {
            let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            (word, rest.trim_start())
        }
        let (keyword, mut rest) = first_word(text.trim());
        let mut flags = Vec::new();
        while rest.starts_with("--") {
            let flag;
            (flag, rest) = first_word(rest);
            flags.push(flag.to_owned());
        }
        Self { keyword: keyword.to_ascii_uppercase(), flags, arguments: rest.to_owned(), lines }
    }

    /// The arguments, whether written plainly or as a JSON array.
    pub fn words(&self) -> Vec<String> {
        let plain = |_| self.arguments.split_whitespace().map(str::to_owned).collect();
        serde_json::from_str(&self.arguments).unwrap_or_else(plain)
    }

    /// The options of each `--mount`.
    pub fn mounts(&self) -> impl Iterator<Item = Vec<(&str, &str)>> {
        let mounts = self.flags.iter().filter_map(|flag| flag.strip_prefix("--mount="));
        mounts.map(|mount| {
            mount.split(',').map(|it| it.split_once('=').unwrap_or((it, ""))).collect()
        })
    }

    /// Such as `line 12 (RUN)`.
    pub fn location(&self) -> String {
        let keyword = String::from_iter(self.keyword.chars().take(12));
        format!("line {} ({keyword})", self.lines.start + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_blank_lines_may_interrupt_an_instruction() {
        let parsed =
            parse("FROM a\r\n\r\nrun --mount=type=cache  b \\ \r\n# c\r\n\r\n && d\r\nUSER e");
        let expected = Instruction {
            keyword: "RUN".into(),
            flags: vec!["--mount=type=cache".into()],
            arguments: "b  && d".into(),
            lines: 2..6,
        };
        assert_eq!((parsed.len(), &parsed[1]), (3, &expected));
    }
}
