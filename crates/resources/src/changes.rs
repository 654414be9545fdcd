//! What marks a manifest that history has redacted, or that was run again from history.

/// The label of a job that runs another again. It holds the other job's UID.
pub const RERUN_OF: &str = "slipway.dev/rerun-of";
/// What history holds in place of a credential.
pub const REDACTED: &str = "REDACTED";
