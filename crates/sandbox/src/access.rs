//! How to reach a running sandbox.

use std::ffi::OsString;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::control::{self, NodeAction, NodeRequest};
use crate::host::network::{CONTROL_PLANE_IP, NodeIndex};
use crate::host::state;

/// The addresses and credentials of a running sandbox. They work inside it and from the host.
#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    pub name: String,
    pub dir: PathBuf,
    pub kubeconfig: PathBuf,
    /// A cluster administrator's bearer token.
    pub token: String,
    /// Where Slipway's server listens, once one is started.
    pub url: String,
    /// The URL of each NATS server, separated by commas.
    pub nats_url: String,
    pub database_url: String,
    /// `host:port` of the registry. Only a sandbox with a node has one.
    pub registry: Option<String>,
    /// The minor version that was asked for, or else the newest.
    pub kubernetes: String,
    pub(crate) nodes: u8,
    pub(crate) network_namespace: Option<PathBuf>,
}

impl Access {
    pub(crate) const FILE: &str = "access.json";

    /// Finds the running sandbox called `name`: this user's, or one started through sudo.
    pub fn find(name: &str) -> Result<Self> {
        let Some(dir) = state::running(name)? else {
            bail!("sandbox {name:?} is not running; start it with `slipway sandbox up`");
        };
        let text = std::fs::read(dir.join(Self::FILE))
            .with_context(|| format!("sandbox {name:?} is still starting, or is another user's"))?;
        Ok(serde_json::from_slice(&text)?)
    }

    pub fn kubectl(&self) -> PathBuf {
        self.dir.join("bin/kubectl")
    }

    /// The directory with one log for each program.
    pub fn logs(&self) -> PathBuf {
        self.dir.join("logs")
    }

    /// The names of its nodes: `node`, `node-2` and so on.
    pub fn nodes(&self) -> Vec<String> {
        NodeIndex::all(self.nodes).map(NodeIndex::name).collect()
    }

    /// One URL for each server, as `async_nats::connect` takes them.
    pub fn nats_urls(&self) -> Vec<String> {
        self.nats_url.split(',').map(str::to_owned).collect()
    }

    /// A directory that anyone can write to, and that is the same as a `hostPath` on every node.
    pub fn shared_dir(&self) -> PathBuf {
        self.dir.join("shared")
    }

    /// Causes a fault on a node or ends its faults, and returns when that is done.
    pub async fn act_on_node(&self, node: &str, action: NodeAction) -> Result<()> {
        ensure!(self.nodes > 0, "sandbox {:?} has no nodes", self.name);
        control::ask(&self.dir, &NodeRequest { node: node.to_owned(), action }).await
    }

    /// A command that runs on the host, with `kubectl` and the sandbox's variables.
    pub fn command(&self, program: impl Into<OsString>) -> Command {
        let mut path = self.dir.join("bin").into_os_string();
        if let Some(inherited) = std::env::var_os("PATH") {
            path.extend([":".into(), inherited]);
        }
        let mut command = Command::new(program.into());
        command
            .env("PATH", path)
            .env("KUBECONFIG", &self.kubeconfig)
            .env("SLIPWAY_SANDBOX", &self.name)
            .env("SLIPWAY_URL", &self.url)
            .env("SLIPWAY_TOKEN", &self.token)
            .env("SLIPWAY_NATS_URL", &self.nats_url)
            .env("SLIPWAY_NATS_REPLICAS", self.nats_urls().len().to_string())
            .env("SLIPWAY_DATABASE_URL", &self.database_url);
        match &self.registry {
            Some(registry) => command.env("SLIPWAY_SANDBOX_REGISTRY", registry),
            None => command.env_remove("SLIPWAY_SANDBOX_REGISTRY"),
        };
        command
    }

    /// A free port on the control plane's address, which both pods and Slipway's services can reach.
    pub fn listen_inside(&self) -> Result<TcpListener> {
        let namespace = self.network_namespace.as_ref().context("the sandbox has no node")?;
        let namespace = std::fs::File::open(namespace)?;
        // A socket stays in the namespace of the thread that made it.
        let bind = std::thread::spawn(move || {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?;
            TcpListener::bind((CONTROL_PLANE_IP, 0))
        });
        Ok(bind.join().ok().context("cannot enter the sandbox's network")??)
    }

    /// Like [`Self::command`], but on the sandbox's network, from which pods can be reached.
    pub fn command_inside(&self, program: impl Into<OsString>) -> Command {
        let Some(namespace) = &self.network_namespace else { return self.command(program) };
        let mut command = self.command("nsenter");
        command.arg(format!("--net={}", namespace.display())).arg(program.into());
        command
    }
}
