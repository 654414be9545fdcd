//! The versions of Kubernetes that a sandbox can run.

use anyhow::{Context, Result};

use super::{Package, Source};

const PROGRAMS: &[&str] = &[
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-proxy",
    "kubelet",
    "kubectl",
];

/// A minor version, and the release of it that is fetched.
#[derive(Debug, PartialEq, Eq)]
pub struct Kubernetes {
    /// Such as `1.30`.
    pub version: &'static str,
    packages: &'static [&'static str],
}

macro_rules! release {
    ($version:literal, $patch:literal) => {
        Kubernetes {
            version: $version,
            packages: &[
                concat!("kubernetes-server=", $version, ".", $patch),
                concat!("kubernetes-node=", $version, ".", $patch),
                concat!("kubernetes-client=", $version, ".", $patch),
            ],
        }
    };
}

/// From the oldest that the chart accepts.
const RELEASES: &[Kubernetes] = &[
    release!("1.30", 3),
    release!("1.31", 4),
    release!("1.32", 3),
    release!("1.33", 4),
    release!("1.34", 3),
];

impl Kubernetes {
    pub const NEWEST: &Self = &RELEASES[RELEASES.len() - 1];
    /// Names the version for the sandboxes of the tests.
    pub const VARIABLE: &str = "SLIPWAY_TEST_KUBERNETES";

    pub fn named(version: &str) -> Result<&'static Self> {
        RELEASES.iter().find(|release| release.version == version).with_context(|| {
            let known: Vec<_> = RELEASES.iter().map(|release| release.version).collect();
            format!("a sandbox cannot run Kubernetes {version:?}; choose from {}", known.join(", "))
        })
    }

    pub(super) fn package(&self) -> Package {
        Package { name: "kubernetes", programs: PROGRAMS, source: Source::conda(self.packages) }
    }
}
