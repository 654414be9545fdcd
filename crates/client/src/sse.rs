//! Reads server-sent events from chunks that may end anywhere.

use crate::Error;

/// Twice the largest message that the bus carries.
const MAX_FRAME_BYTES: usize = 2 * slipway_messages::MAX_MESSAGE_BYTES;

/// The lines up to a blank one.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct SseMessage {
    pub id: Option<String>,
    pub event: Option<String>,
    pub data: String,
}

#[derive(Default)]
pub(crate) struct Decoder {
    line: Vec<u8>,
    frame: SseMessage,
}

impl Decoder {
    /// The frames that `chunk` completes.
    pub fn push(&mut self, chunk: &[u8]) -> Result<Vec<SseMessage>, Error> {
        let mut frames = Vec::new();
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend_from_slice(piece);
            if self.line.len() + self.frame.data.len() > MAX_FRAME_BYTES {
                return Err(Error::Unreadable("an event is larger than 1 MiB".into()));
            }
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                frames.extend(
                    self.read(String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n'])),
                );
            }
        }
        Ok(frames)
    }

    fn read(&mut self, line: &str) -> Option<SseMessage> {
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            _ if line.is_empty() => return Some(std::mem::take(&mut self.frame)),
            "id" => self.frame.id = Some(value.to_owned()),
            "event" => self.frame.event = Some(value.to_owned()),
            "data" => self.frame.data.extend([value, "\n"]),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn where_chunks_end_changes_nothing() {
        let text = ": ping\n\nid: 7\r\nevent:x\ndata: é\ndata:  b\n\ndata: unfinished\n";
        let event =
            SseMessage { id: Some("7".into()), event: Some("x".into()), data: "é\n b\n".into() };
        let expected = [SseMessage::default(), event];
        for size in 1..=text.len() {
            let mut decoder = Decoder::default();
            let chunks = text.as_bytes().chunks(size);
            let frames: Vec<_> = chunks.flat_map(|chunk| decoder.push(chunk).unwrap()).collect();
            assert_eq!(frames, expected);
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        assert!(Decoder::default().push(&vec![b'x'; MAX_FRAME_BYTES + 1]).is_err());
    }
}
