//! All writing to standard output and standard error.
//!
//! Names, messages and logs come from other people, so control characters are escaped here. A
//! closed pipe is an error to pass up, where `println!` would panic.

use std::borrow::Cow;
use std::io::{self, Write};
use std::process::ExitCode;

/// The reader of standard output has exited, as `head` does. The command ends quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct OutputClosed;

/// Writes a result, and a newline, to standard output.
pub fn print(text: &str) -> anyhow::Result<()> {
    writeln!(io::stdout().lock(), "{}", escape(text)).map_err(write_error)
}

/// What to pass up when standard output cannot be written.
pub fn write_error(error: io::Error) -> anyhow::Error {
    if error.kind() == io::ErrorKind::BrokenPipe { OutputClosed.into() } else { error.into() }
}

/// Says on standard output what a command has done. It cannot fail, since a closed pipe must not
/// stop a change halfway or hide a job's failure.
pub fn print_status(text: &str) {
    let _ = print(text);
}

/// Writes progress or a warning, and a newline, to standard error.
pub fn note(text: &str) {
    // A failure to write to standard error cannot be reported anywhere.
    let _ = writeln!(io::stderr().lock(), "{}", escape(text));
}

/// Prints the error that ended a command, and gives the exit status for it.
pub fn report(error: &anyhow::Error) -> ExitCode {
    if error.is::<OutputClosed>() {
        return ExitCode::SUCCESS;
    }
    note(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

/// Escapes the characters that control a terminal, but for newlines and tabs. The escapes are
/// JSON's, so JSON output keeps its meaning.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped)
}

fn is_unsafe(character: char) -> bool {
    let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders_text || (character.is_control() && !matches!(character, '\n' | '\t'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(escape("a\x1b[2J\r\u{9b}\u{202e}b"), r"a\u001b[2J\u000d\u009b\u202eb");
        assert_eq!(escape("größe\t1\n"), "größe\t1\n");
    }
}
