//! The releases of NATS that a sandbox can run.

use std::path::PathBuf;

use anyhow::Result;

use super::{Package, Source};

/// A release, and the suite of Debian that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nats {
    pub version: &'static str,
    suite: &'static str,
}

impl Nats {
    /// The one that the chart and the compose file name.
    pub const CURRENT: Self = Self { version: "2.15.1", suite: "forky" };
    /// The oldest that Slipway supports.
    pub const V2_10: Self = Self { version: "2.10.27", suite: "trixie" };
    /// For tests of the data that it has written.
    pub const V2_9: Self = Self { version: "2.9.10", suite: "bookworm" };

    /// Never the one on `PATH`, which could be any release.
    pub async fn program(self) -> Result<PathBuf> {
        let Self { version, suite } = self;
        let source = Source::DebianSuite { suite, package: "nats-server", version };
        Package::files("nats", source).program("nats-server").await
    }
}
