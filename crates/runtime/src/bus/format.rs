//! The version of the messages' format, and reading them without repeating what they hold.

use async_nats::{HeaderMap, Message};
use serde::de::{DeserializeOwned, Error as _};
use serde_json::Error;
use slipway_messages::MAX_MESSAGE_BYTES;

/// The header that names a message's format. A message without it is of version 1.
pub const FORMAT_HEADER: &str = "Slipway-Format";
/// It changes only if a reader of the present one would misread a message.
const FORMAT: &str = "1";

pub(super) fn headers() -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(FORMAT_HEADER, FORMAT);
    headers
}

/// Why the message cannot be read, if it is of another version.
pub(super) fn objection(message: &Message) -> Option<String> {
    let format = message.headers.as_ref()?.get(FORMAT_HEADER)?.as_str();
    (format != FORMAT).then(|| {
        format!("its format is version {format:.20}, and this release of Slipway reads {FORMAT}")
    })
}

/// The error is fit for a log: serde's own quotes the value at fault.
pub(super) fn decode<M: DeserializeOwned>(payload: &[u8]) -> Result<M, Error> {
    if payload.len() > MAX_MESSAGE_BYTES {
        return Err(Error::custom(super::Error::TooLarge(payload.len())));
    }
    serde_json::from_slice(payload).map_err(|error| {
        if !error.is_data() || error.to_string().starts_with("missing field") {
            return error;
        }
        let (line, column) = (error.line(), error.column());
        Error::custom(format!("its format does not allow the value at {line}:{column}"))
    })
}

#[cfg(test)]
mod tests {
    use slipway_messages::internal::Stored;

    use super::*;

    #[test]
    fn an_error_gives_the_place_and_not_the_value() {
        let error = decode::<Stored>(br#"{"uid": "a", "version": "hunter2"}"#).unwrap_err();
        assert_eq!(error.to_string(), "its format does not allow the value at 1:33");
    }
}
