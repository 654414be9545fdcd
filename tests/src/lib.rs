//! The harness of the cluster tests.
//!
//! Most tests take a fresh namespace in the shared sandbox with [`Cluster::shared`]. A test that
//! kills or configures a service starts a sandbox of its own with [`Private::start`].
//!
//! Helpers panic on failure. So should tests, since a panic is what prints the cluster's logs.

pub mod bench;
pub mod bento;
mod clients;
mod cluster;
mod command;
mod eventually;
pub mod extreme;
mod jobs;
mod kubelet;
mod pod_watch;
mod private;
pub mod processes;
mod raw;
pub mod ray;

use std::path::{Path, PathBuf};

pub use clients::http;
pub use cluster::Cluster;
pub use command::{Output, run, run_within};
pub use eventually::{WHOLE_TEST, eventually, eventually_within, soon};
pub use jobs::{JobManifest, LiveJob, Pod};
pub use kubelet::Kubelet;
pub use pod_watch::{PodWatch, WatchedPod};
pub use private::{Private, fleet, options, unique_name};
pub use raw::{RawApi, WatchEvent};
pub use slipway_sandbox::{Kubernetes, Nats, Options, Process, Service, Shape, Signal, Store};

/// The `slipway` binary that was built with this program. Running only this package does not
/// rebuild it.
pub fn slipway_binary() -> PathBuf {
    let test = std::env::current_exe().expect("the test program has a path");
    let build = test.ancestors().skip(1).find(|directory| !directory.ends_with("deps"));
    let binary = build.expect("tests run from a target directory").join("slipway");
    assert!(binary.exists(), "{} is missing; run `cargo build` first", binary.display());
    binary
}

/// A Python that has the packages of `python/requirements.txt`.
pub async fn interpreter() -> PathBuf {
    let lines = include_str!("../python/requirements.txt").lines();
    let packages = Vec::from_iter(lines.filter(|line| !line.starts_with('#')));
    slipway_sandbox::python_with(packages.leak()).await.expect("the packages can be installed")
}

/// The text of a file in `examples/`.
pub fn example(file: &str) -> String {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").expect("cargo runs the tests");
    let path = Path::new(&package).join("../examples").join(file);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The folders of real manifests in `SLIPWAY_TEST_MANIFESTS`, which separates them as `PATH` does.
pub fn manifest_folders() -> Vec<PathBuf> {
    let Some(folders) = std::env::var_os("SLIPWAY_TEST_MANIFESTS") else { return Vec::new() };
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    std::env::split_paths(&folders).map(|folder| root.join(folder)).collect()
}
