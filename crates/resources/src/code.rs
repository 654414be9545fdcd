//! The snapshot of a script's folder that a job from `slipway run` runs.
//!
//! It is a gzipped tar, cut into parts. Each part is an immutable ConfigMap that the job owns.

/// On the job: `sha256:HEX` of the whole archive.
pub const DIGEST: &str = "slipway.dev/code";
/// On the job: the names of its ConfigMaps in order, with commas.
pub const PARTS: &str = "slipway.dev/code-parts";
/// The key in each ConfigMap's `binaryData`.
pub const KEY: &str = "part";
/// A part must fit one message to history, in base64.
pub const PART_BYTES: usize = 360 * 1024;
/// The limit on the archive. Kubernetes keeps it in etcd for as long as the job exists.
pub const MAX_BYTES: usize = 4 << 20;
