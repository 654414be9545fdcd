//! The snapshot of a script's folder that a job from `slipway run` runs.
//!
//! It is a gzipped tar, cut into parts. Each part is an immutable ConfigMap that the job owns.

use serde_json::Value;
use sha2::{Digest, Sha256};

/// On the job: `sha256:HEX` of the whole archive.
pub const DIGEST: &str = "slipway.dev/code";
/// On the job: the names of its ConfigMaps in order, with commas.
pub const PARTS: &str = "slipway.dev/code-parts";
/// The key in each ConfigMap's `binaryData`.
pub const KEY: &str = "part";
/// On each ConfigMap, as `true`. The services give a job no ConfigMap to own that lacks it.
pub const PART_LABEL: &str = "slipway.dev/code-part";
/// In base64, a part must fit one message to history, and the 256 KiB annotation into which
/// `kubectl apply` copies it.
pub const PART_BYTES: usize = 180 * 1024;
/// The limit on the archive. Kubernetes keeps it in etcd for as long as the job exists.
pub const MAX_BYTES: usize = 4 << 20;
pub const MAX_PARTS: usize = MAX_BYTES.div_ceil(PART_BYTES);
/// The limit on the tar inside it.
pub const MAX_UNPACKED_BYTES: u64 = 64 << 20;

/// The value of [`DIGEST`] for an archive.
pub fn digest(archive: &[u8]) -> String {
    let hex: String = Sha256::digest(archive).iter().map(|byte| format!("{byte:02x}")).collect();
    format!("sha256:{hex}")
}

/// The digest of a job's snapshot, if it has one.
pub fn digest_of(job: &Value) -> Option<&str> {
    job["metadata"]["annotations"][DIGEST].as_str()
}

/// The names in a value of [`PARTS`]. There are none if it could not be that of a snapshot.
pub fn part_names(annotation: &str) -> Vec<&str> {
    let names = Vec::from_iter(annotation.split(',').take(MAX_PARTS + 1));
    let are_names = names.iter().all(|name| crate::ray::is_object_name(name));
    if are_names && names.len() <= MAX_PARTS { names } else { Vec::new() }
}

/// The names of a job's ConfigMaps.
pub fn parts_of(job: &Value) -> Vec<&str> {
    job["metadata"]["annotations"][PARTS].as_str().map(part_names).unwrap_or_default()
}
