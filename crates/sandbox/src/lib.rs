//! A throwaway real cluster: Kubernetes, a registry, NATS, Postgres and Slipway's services.
//!
//! A [`Sandbox`] belongs to the process that started it and never outlives it. With nodes, its
//! programs run in network, process and mount namespaces of their own, so the kernel itself takes
//! down processes, mounts and devices. That leaves a directory and some cgroups, which the owner
//! removes, or else the next sandbox to start or stop.

mod access;
mod cluster;
pub mod commands;
mod control;
pub mod demo;
mod existing_cluster;
mod host;
pub mod images;
mod progress;
mod sandbox;
mod sudo;
mod tools;
mod wait;

pub use access::Access;
pub use cluster::docker::Docker;
pub use cluster::services::Service;
pub use control::NodeAction;
pub use host::process::{Process, log_tail};
pub use rustix::process::Signal;
pub use sandbox::{Options, Sandbox, Shape, Store};
pub use tools::cache::dir as cache_dir;
pub use tools::deploying;
pub use tools::environments::Environment;
pub use tools::for_tests::{Chromium, python_with};
pub use tools::grpc_clients;
pub use tools::kubernetes::Kubernetes;
pub use tools::nats::Nats;
pub use tools::roots::Root;

fn http_client() -> reqwest::ClientBuilder {
    slipway_runtime::install_crypto();
    reqwest::Client::builder().no_proxy().tls_certs_only([])
}
