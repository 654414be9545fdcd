//! Docker's programs. Never those on `PATH`, which may be set up for the user's own engine.

use super::{Package, Source};

pub const ENGINE: Package =
    Package::files("docker-engine", Source::Debian(&["docker.io", "libdevmapper1.02.1"]));
pub const CLIENT: Package =
    Package::files("docker-client", Source::conda(&["docker-cli=29", "docker-compose=5"]));
/// Compose refuses conda-forge's, which does not know its own version.
pub const BUILDX: Package = Package::files(
    "docker-buildx",
    Source::DebianSuite { suite: "forky", package: "docker-buildx", version: "0.29.1" },
);
