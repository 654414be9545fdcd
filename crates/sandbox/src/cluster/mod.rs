//! How each of a sandbox's programs is configured, started and checked for readiness.

pub mod control_plane;
mod dns;
pub mod docker;
pub mod nats;
mod node;
pub mod node_pool;
mod pki;
pub mod postgres;
mod proxy;
pub mod registry;
pub mod services;
pub mod user_roles;
pub mod webhook;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::host::launcher::Launcher;
use crate::host::state::SandboxLock;
use crate::tools::Tools;
use crate::{Access, Process};

/// The tools, addresses and directory that a sandbox's programs are started with.
pub struct SandboxContext {
    pub tools: Tools,
    pub ports: Ports,
    pub access: Access,
    pub database_password: String,
    /// Dropped before the lock, so that nothing runs while the directory is removed.
    pub launcher: Launcher,
    pub lock: SandboxLock,
}

pub struct Ports {
    pub api: u16,
    /// The client port and the peer port.
    pub etcd: [u16; 2],
    pub nats: Vec<u16>,
    /// Empty for a single server.
    pub nats_routes: Vec<u16>,
    pub postgres: u16,
    pub server: u16,
    pub registry: Option<u16>,
}

impl SandboxContext {
    fn has_node(&self) -> bool {
        self.launcher.namespaces.is_some()
    }

    /// The registry's address on the host.
    fn registry(&self) -> Result<&str> {
        self.access.registry.as_deref().context("the sandbox has no node")
    }

    /// A path in the part of the sandbox's directory that only its owner can enter.
    fn path(&self, name: &str) -> PathBuf {
        self.lock.dir.join("private").join(name)
    }

    /// Writes a private file and returns its path.
    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<String> {
        let path = self.path(name);
        crate::host::write_file(&path, 0o600, content)?;
        Ok(path.display().to_string())
    }

    fn spawn(&self, program: &str, args: &[&str]) -> Result<Process> {
        self.launcher.spawn(program, Command::new(self.tools.path(program)).args(args))
    }

    /// For programs on nodes, where 127.0.0.1 is the node itself.
    fn node_kubeconfig_flag(&self) -> String {
        format!("--kubeconfig={}", self.path(control_plane::NODE_KUBECONFIG).display())
    }

    fn kubeconfig_flag(&self) -> String {
        format!("--kubeconfig={}", self.access.kubeconfig.display())
    }
}
