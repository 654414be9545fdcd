//! A node: a machine that runs containerd, a kubelet and kube-proxy.

mod containerd;
mod kubelet;
mod waiter;
mod wrappers;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

pub use wrappers::search_path;

use self::waiter::NodeWaiter;
use super::{SandboxContext, proxy};
use crate::host::daemon::Daemon;
use crate::host::machine::Machine;
use crate::host::network::{NodeIndex, veth_script};

/// Writes the files that all nodes share.
pub async fn prepare(ctx: &SandboxContext) -> Result<()> {
    wrappers::write(ctx)?;
    containerd::prepare(ctx).await
}

pub struct Node {
    index: NodeIndex,
    gpus: u8,
    /// `None` while the node is powered off, as are the daemons below.
    machine: Option<Machine>,
    containerd: Option<Daemon>,
    kubelet: Option<Daemon>,
    proxy: Option<Daemon>,
}

impl Node {
    pub fn new(index: NodeIndex, gpus: u8) -> Self {
        Self { index, gpus, machine: None, containerd: None, kubelet: None, proxy: None }
    }

    fn machine(&self) -> Result<&Machine> {
        let machine = self.machine.as_ref().filter(|machine| machine.is_on());
        machine.with_context(|| format!("{} is powered off; restore it first", self.index.name()))
    }

    pub fn daemons(&self) -> impl Iterator<Item = &Daemon> {
        [&self.containerd, &self.kubelet, &self.proxy].into_iter().flatten()
    }

    /// Powers it on, and starts its container runtime.
    pub async fn boot(&mut self, ctx: &SandboxContext) -> Result<()> {
        let disk = ctx.path(&self.index.name()).join("var");
        let bridge = ctx.launcher.namespaces()?.file("net");
        let veth = veth_script(self.index, ctx.access.nodes, &bridge);
        let machine = Machine::boot(&ctx.launcher, self.index.name(), Some(veth), &disk).await?;
        let machine = self.machine.insert(machine);
        self.containerd = Some(containerd::start(ctx, machine, self.index).await?);
        Ok(())
    }

    /// Starts the programs that talk to the API server.
    pub fn join(&mut self, ctx: &SandboxContext) -> Result<()> {
        self.kubelet = Some(kubelet::start(ctx, self.machine()?, self.index)?);
        self.proxy = Some(proxy::start_on_node(ctx, self.machine()?, self.index)?);
        Ok(())
    }

    /// Restarts the daemons that have crashed.
    pub fn restart_if_exited(&mut self, ctx: &SandboxContext) {
        if self.machine().is_ok() {
            let daemons = [&mut self.containerd, &mut self.kubelet, &mut self.proxy];
            for daemon in daemons.into_iter().flatten() {
                daemon.restart_if_exited(&ctx.launcher);
            }
        }
    }

    pub async fn power_off(&mut self, ctx: &SandboxContext) -> Result<()> {
        match std::mem::replace(self, Self::new(self.index, self.gpus)).machine {
            Some(machine) => machine.power_off(&ctx.launcher).await,
            None => Ok(()),
        }
    }

    pub async fn set_connected(&mut self, ctx: &SandboxContext, connected: bool) -> Result<()> {
        self.machine()?;
        let machine = self.machine.as_mut().context("the node has no machine")?;
        machine.set_connected(&ctx.launcher, connected).await
    }

    pub fn put_under_pressure(&self) -> Result<()> {
        let machine = self.machine()?;
        ensure!(machine.is_connected, "{} is cut off; restore it first", self.index.name());
        machine.set_out_of_pids(true)
    }

    pub async fn kill_kubelet(&self) -> Result<()> {
        self.machine()?;
        let kubelet = self.kubelet.as_ref().context("the node did not boot; restore it")?;
        kubelet.process.stop(Signal::KILL).await;
        Ok(())
    }

    /// Ends every fault. Kubernetes takes a while to notice: see [`Self::waiter`].
    pub async fn restore(&mut self, ctx: &SandboxContext) -> Result<()> {
        if let (Ok(machine), Some(_)) = (self.machine(), &self.proxy) {
            machine.set_out_of_pids(false)?;
            return self.set_connected(ctx, true).await;
        }
        // Also cleans up after a boot that failed halfway.
        self.power_off(ctx).await?;
        self.boot(ctx).await?;
        self.join(ctx)
    }

    pub fn waiter(&self) -> Result<NodeWaiter> {
        let kubelet = self.kubelet.as_ref().context("the node has no kubelet")?;
        Ok(NodeWaiter {
            name: self.index.name(),
            boot_id: self.machine()?.boot_id.clone(),
            gpus: self.gpus,
            kubelet_log: kubelet.process.log().into(),
        })
    }
}
