//! The `slipway` binary, with no cluster.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic too")]

mod crds;

use std::path::{Path, PathBuf};
use std::process::Command;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The binary, cut off from the developer's own cluster and settings.
fn slipway(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
    command.env_clear().env("KUBECONFIG", "/nonexistent").args(args);
    command
}
