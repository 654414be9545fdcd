//! Dead letters: messages that cannot be handled are parked in a stream for an operator to inspect.

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use slipway_messages::MAX_MESSAGE_BYTES;

use super::format::{self, FORMAT_HEADER};

pub(super) const PARKED_PREFIX: &str = "slipway.internal.parked";
const MAX_HEADER_CHARS: usize = 500;

/// The subject, headers and payload under which `reader` parks a message.
pub(super) fn message(reader: &str, message: &Message, cause: &str) -> (String, HeaderMap, Bytes) {
    let subject = header_text(&message.subject);
    let cause = header_text(cause);
    tracing::warn!(subject, cause, "parking a message that cannot be handled");
    let mut headers = format::headers();
    if let Some(own) = message.headers.as_ref().and_then(|all| all.get(FORMAT_HEADER)) {
        headers.insert(FORMAT_HEADER, header_text(own.as_str()));
    }
    headers.insert("Slipway-Subject", subject);
    headers.insert("Slipway-Cause", cause);
    let payload = message.payload.slice(..message.payload.len().min(MAX_MESSAGE_BYTES));
    (format!("{PARKED_PREFIX}.{reader}"), headers, payload)
}

fn header_text(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(MAX_HEADER_CHARS).collect()
}
