//! Long texts inside JSON messages: deflated, then in base64.

use std::io::{self, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};

pub(crate) fn pack(text: &str) -> String {
    let mut packed = Vec::new();
    DeflateEncoder::new(text.as_bytes(), Compression::fast())
        .read_to_end(&mut packed)
        .expect("reading from memory cannot fail");
    BASE64_STANDARD.encode(packed)
}

pub(crate) fn unpack(packed: &str, max_bytes: usize) -> io::Result<String> {
    let packed = BASE64_STANDARD.decode(packed).map_err(io::Error::other)?;
    let mut text = String::new();
    DeflateDecoder::new(packed.as_slice()).take(max_bytes as u64 + 1).read_to_string(&mut text)?;
    if text.len() > max_bytes {
        return Err(io::Error::other(format!("it unpacks to more than {max_bytes} bytes")));
    }
    Ok(text)
}
