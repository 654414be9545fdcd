//! The messages between Slipway's services over NATS, the public events, and the bodies of the REST
//! API. Nothing here does I/O.

pub mod bounds;
pub mod cause;
pub mod clock;
mod compression;
pub mod event;
pub mod internal;
pub mod lineage;
pub mod nodes;
pub mod output;
pub mod progress;
pub mod queues;
pub mod replicas;
pub mod rest;
pub mod run_time;
pub mod screen;
pub mod stats;
pub mod time_split;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// No message on the bus is larger than this.
pub const MAX_MESSAGE_BYTES: usize = 512 * 1024;

/// A JSON message with a subject of its own.
pub trait Message: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Matches every subject that such messages go to.
    const SUBJECTS: &'static str;

    fn subject(&self) -> String;
}

/// Makes `text` one token of a subject: a dot, a wildcard or a space would change its meaning.
pub fn token(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
    text.chars().map(|c| if plain(c) { c } else { '_' }).collect()
}
