//! What a terminal would show of a program's output: a redrawn line appears once, as last drawn.

use std::collections::VecDeque;

use crate::rest::Log;

const ESCAPE: char = '\x1b';
/// How far up the cursor can go. Nested progress bars take a row each.
const ROWS: usize = 32;
/// More than a [`Log`] keeps of the end, so that it can tell that there was more.
const END_BYTES: usize = 2 * Log::MAX_BYTES;
const LONGEST_SEQUENCE: usize = 32;

/// It keeps as much of the beginning and of the end as a [`Log`] can, and forgets the middle.
#[derive(Clone, Debug, Default)]
pub struct Screen {
    /// What the cursor can no longer reach.
    settled: String,
    above: VecDeque<Vec<char>>,
    row: Vec<char>,
    /// The nearest last.
    below: Vec<Vec<char>>,
    /// `None` at the end of a row that has only grown, and so still has its colours.
    column: Option<usize>,
    /// An escape sequence that has not ended yet.
    sequence: String,
}

pub fn render(output: &str) -> String {
    let mut screen = Screen::default();
    screen.write(output);
    screen.text()
}

impl Screen {
    pub fn write(&mut self, output: &str) {
        for c in output.chars() {
            match c {
                _ if !self.sequence.is_empty() && !c.is_control() => self.extend_sequence(c),
                ESCAPE => self.sequence = c.into(),
                '\n' => self.next_row(),
                '\r' => self.move_to(|_| 0),
                '\x08' => self.move_to(|column| column.saturating_sub(1)),
                _ => self.print(c),
            }
        }
    }

    pub fn text(&self) -> String {
        let rows = self.above.iter().chain([&self.row]).chain(self.below.iter().rev());
        self.settled.clone() + &Vec::from_iter(rows.map(String::from_iter)).join("\n")
    }

    /// Whether more output can no longer change the first lines that a [`Log`] keeps.
    pub fn has_whole_head(&self) -> bool {
        self.settled.len() >= Log::MAX_HEAD_BYTES
            || self.settled.lines().count() >= Log::MAX_HEAD_LINES
    }

    fn print(&mut self, c: char) {
        match &mut self.column {
            Some(column) => {
                self.row.resize(self.row.len().max(*column + 1), ' ');
                self.row[*column] = c;
                *column += 1;
            }
            None => self.row.push(c),
        }
        if self.row.len() > END_BYTES {
            self.settle_rows(0);
            let start = String::from_iter(self.row.drain(..END_BYTES / 2));
            self.column = self.column.map(|column| column.saturating_sub(END_BYTES / 2));
            self.settle(&start);
        }
    }

    fn extend_sequence(&mut self, c: char) {
        self.sequence.push(c);
        let body = self.sequence.strip_prefix("\x1b[");
        let is_open = body.is_some_and(|body| body.is_empty() || !c.is_ascii_alphabetic());
        if is_open && self.sequence.len() < LONGEST_SEQUENCE {
            return;
        }
        let sequence = std::mem::take(&mut self.sequence);
        let number = sequence.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
        match c {
            _ if !sequence.starts_with("\x1b[") || is_open => {
                sequence.chars().for_each(|c| self.print(c));
            }
            'A' => self.move_up(number),
            'F' => {
                self.move_up(number);
                self.move_to(|_| 0);
            }
            'G' => self.move_to(|column| number.saturating_sub(1).min(column)),
            'K' if number == 2 => {
                self.move_to(|column| column);
                self.row.clear();
            }
            'K' if number == 0 => self.row.truncate(self.column.unwrap_or(usize::MAX)),
            'm' if self.column.is_none() => sequence.chars().for_each(|c| self.print(c)),
            _ => {}
        }
    }

    fn move_to(&mut self, column: impl FnOnce(usize) -> usize) {
        if self.column.is_none() {
            remove_colours(&mut self.row);
        }
        self.column = Some(column(self.column.unwrap_or(self.row.len())));
    }

    fn move_up(&mut self, rows: usize) {
        self.move_to(|column| column);
        for _ in 0..rows.clamp(1, ROWS) {
            let Some(mut row) = self.above.pop_back() else { break };
            remove_colours(&mut row);
            self.below.push(std::mem::replace(&mut self.row, row));
        }
    }

    fn next_row(&mut self) {
        let next = self.below.pop().unwrap_or_default();
        self.sequence.clear();
        self.column = (!next.is_empty()).then_some(0);
        self.above.push_back(std::mem::replace(&mut self.row, next));
        self.settle_rows(ROWS);
    }

    fn settle_rows(&mut self, kept: usize) {
        while self.above.len() > kept {
            let row = self.above.pop_front().into_iter().flatten();
            self.settle(&String::from_iter(row.chain(['\n'])));
        }
    }

    fn settle(&mut self, text: &str) {
        self.settled.push_str(text);
        if self.settled.len() > Log::MAX_HEAD_BYTES + 2 * END_BYTES {
            let start = self.settled.ceil_char_boundary(Log::MAX_HEAD_BYTES + 1);
            let end = self.settled.floor_char_boundary(self.settled.len() - END_BYTES);
            self.settled.drain(start..end);
        }
    }
}

/// They take up no column, so they would put an overwritten row out of step.
fn remove_colours(row: &mut Vec<char>) {
    let mut is_inside = false;
    row.retain(|&c| {
        let is_text = !is_inside && c != ESCAPE;
        is_inside = !is_text && !c.is_ascii_alphabetic();
        is_text
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redrawn_line_appears_as_it_was_last_drawn() {
        for (printed, shown) in [
            ("a\n\r 10%\r 50%\r100%\nb\n", "a\n100%\nb\n"),
            ("loading\rok", "okading"),
            ("loading\r\x1b[Kok\r\n", "ok\n"),
            ("\x1b[32mloading\x1b[0m\x1b[2K\rok", "ok"),
            ("1/9\x08\x08\x082/9\n", "2/9\n"),
            ("\rep 1\n\rit 1\x1b[A\n\rit 2\x1b[A\rep 2\n\rit 1\x1b[A\n\nend", "ep 2\nit 1\nend"),
            ("\x1b[31mred\x1b[0m\tand\0so\n\n", "\x1b[31mred\x1b[0m\tand\0so\n\n"),
            ("a\x1b[99999999999999999999999A\x1b[\nb", "a\nb"),
        ] {
            assert_eq!(render(printed), shown, "{printed:?}");
            let mut screen = Screen::default();
            printed.chars().for_each(|c| screen.write(&c.to_string()));
            assert_eq!(screen.text(), shown, "{printed:?} in pieces");
        }
    }

    #[test]
    fn a_flood_takes_bounded_memory_and_keeps_both_ends() {
        for piece in ["é", "line\n", "\rbar", "x\n\x1b[2Ay", "\x1b[1m"] {
            let text =
                render(&format!("first\n{}{}\nlast", "\n".repeat(40), piece.repeat(150_000)));
            assert!(text.len() < 8 * END_BYTES, "{piece:?} took {}", text.len());
            assert!(text.ends_with("last") || piece.contains('A'), "{piece:?}");
            assert!(text.starts_with("first\n"), "{piece:?}");
        }
    }
}
