//! Turns a container's timestamped log into lines that are safe to show, each shown once.

use jiff::Timestamp;

/// The read position in one replica's log.
#[derive(Default)]
pub struct Cursor {
    /// The latest time of a line shown, and how many lines had it.
    latest: Option<(Timestamp, usize)>,
    /// While a new stream repeats old lines: how many with the latest time are still to come.
    repeats: Option<usize>,
}

impl Cursor {
    /// Starts a new stream, and gives the time to ask for it from. The API takes whole seconds, so
    /// the stream begins with lines that were shown before.
    pub fn resume(&mut self) -> Option<Timestamp> {
        self.repeats = self.latest.map(|(_, count)| count);
        Timestamp::from_second(self.latest?.0.as_second()).ok()
    }

    /// Moves past a line, and returns whether it is new.
    pub fn advance(&mut self, time: Timestamp) -> bool {
        let (latest, count) = self.latest.get_or_insert((time, 0));
        match &mut self.repeats {
            Some(_) if time < *latest => return false,
            Some(repeats @ 1..) if time == *latest => {
                *repeats -= 1;
                return false;
            }
            // Every later line is new, though standard output and error may be a little out of
            // order.
            repeats => *repeats = None,
        }
        if time > *latest {
            *latest = time;
            *count = 0;
        }
        *count += usize::from(time == *latest);
        true
    }
}

/// Splits off the time that the kubelet puts first.
pub fn split_time(line: &str) -> Option<(Timestamp, &str)> {
    let (time, text) = line.split_once(' ')?;
    Some((time.parse().ok()?, text))
}

/// The text without colours and cursor moves, and with each redraw of a progress bar on its own
/// line. Training scripts are full of both, and they would be unreadable when escaped.
pub fn plain_lines(text: &str) -> Vec<String> {
    let mut pieces = text.trim_matches(['\r', '\n']).split("\x1b[");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest = piece.trim_start_matches(|c| matches!(c, ' '..='?'));
        plain += rest.strip_prefix(|c| matches!(c, '@'..='~')).unwrap_or(rest);
    }
    plain.split('\r').map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_lines(cursor: &mut Cursor, milliseconds: &[i64]) -> Vec<i64> {
        cursor.resume();
        let is_new = |time: &i64| cursor.advance(Timestamp::from_millisecond(*time).unwrap());
        milliseconds.iter().copied().filter(is_new).collect()
    }

    #[test]
    fn a_resumed_stream_neither_repeats_nor_loses_lines() {
        let mut cursor = Cursor::default();
        assert_eq!(new_lines(&mut cursor, &[1100, 1300, 1200, 1300]), [1100, 1300, 1200, 1300]);
        assert_eq!(cursor.resume(), Some(Timestamp::from_second(1).unwrap()));
        assert_eq!(new_lines(&mut cursor, &[1100, 1300, 1200, 1300, 1300, 1400]), [1300, 1400]);
        assert_eq!(new_lines(&mut cursor, &[1300, 1400]), [0; 0]);
    }

    #[test]
    fn colours_go_and_redraws_become_lines() {
        assert_eq!(plain_lines("\r\x1b[1;32m10%\x1b[0m\r\x1b[2K20%\r\n"), ["10%", "20%"]);
        assert_eq!(plain_lines("\n"), [""]);
    }
}
