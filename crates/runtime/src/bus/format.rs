//! The messages' format version, and decoding with errors that are safe to log.

use async_nats::{HeaderMap, Message};
use serde::de::{DeserializeOwned, Error as _};
use serde_json::Error;
use slipway_messages::MAX_MESSAGE_BYTES;

/// The header that names a message's format. A message without it is of version 1.
pub const FORMAT_HEADER: &str = "Slipway-Format";
/// Raise this only if an earlier release would misread a message.
const FORMAT: &str = "1";

pub(super) fn headers() -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(FORMAT_HEADER, FORMAT);
    headers
}

/// Why the message cannot be read, if it is of another version.
pub(super) fn version_error(message: &Message) -> Option<String> {
    let format = message.headers.as_ref()?.get(FORMAT_HEADER)?.as_str();
    (format != FORMAT).then(|| {
        format!("its format is version {format:.20}, and this release of Slipway reads {FORMAT}")
    })
}

/// The error never quotes the payload, as serde's own errors can.
pub(super) fn decode<M: DeserializeOwned>(payload: &[u8]) -> Result<M, Error> {
    if payload.len() > MAX_MESSAGE_BYTES {
        return Err(Error::custom(super::Error::TooLarge(payload.len())));
    }
    serde_json::from_slice(payload).map_err(|error| {
        // serde has no code for a missing field. That message holds only the field's name.
        if !error.is_data() || error.to_string().starts_with("missing field") {
            return error;
        }
        let place = format!("{}:{}", error.line(), error.column());
        Error::custom(format!("its format does not allow the value at {place}"))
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
