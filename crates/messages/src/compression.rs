//! Long texts inside JSON messages: deflated, then in base64.

use std::io::{self, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};

pub(crate) fn compress(text: &str) -> String {
    let mut compressed = Vec::new();
    DeflateEncoder::new(text.as_bytes(), Compression::fast())
        .read_to_end(&mut compressed)
        .expect("reading from memory cannot fail");
    BASE64_STANDARD.encode(compressed)
}

pub(crate) fn decompress(compressed: &str, max_bytes: usize) -> io::Result<String> {
    let compressed = BASE64_STANDARD.decode(compressed).map_err(io::Error::other)?;
    let mut text = String::new();
    DeflateDecoder::new(compressed.as_slice())
        .take(max_bytes as u64 + 1)
        .read_to_string(&mut text)?;
    if text.len() > max_bytes {
        return Err(io::Error::other(format!("it unpacks to more than {max_bytes} bytes")));
    }
    Ok(text)
}
