//! A node: a machine that runs containerd, a kubelet and kube-proxy.

mod containerd;
mod expectation;
mod kubelet;
mod wrappers;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

pub use wrappers::search_path;

use self::expectation::Expectation;
use super::{Site, proxy};
use crate::host::daemon::Daemon;
use crate::host::machine::Machine;
use crate::host::network::Slot;

/// Writes the files that all nodes share.
pub async fn prepare(site: &Site) -> Result<()> {
    wrappers::write(site)?;
    containerd::prepare(site).await
}

pub struct Node {
    slot: Slot,
    gpus: u8,
    /// `None` while it is powered off, as are its programs.
    machine: Option<Machine>,
    containerd: Option<Daemon>,
    kubelet: Option<Daemon>,
    proxy: Option<Daemon>,
}

impl Node {
    pub fn new(slot: Slot, gpus: u8) -> Self {
        Self { slot, gpus, machine: None, containerd: None, kubelet: None, proxy: None }
    }

    fn machine(&self) -> Result<&Machine> {
        let machine = self.machine.as_ref().filter(|machine| machine.is_on());
        machine.with_context(|| format!("{} is powered off; restore it first", self.slot.name()))
    }

    pub fn daemons(&self) -> impl Iterator<Item = &Daemon> {
        [&self.containerd, &self.kubelet, &self.proxy].into_iter().flatten()
    }

    /// Powers it on, and starts its container runtime.
    pub async fn boot(&mut self, site: &Site) -> Result<()> {
        let disk = site.path(&self.slot.name()).join("var");
        let machine = Machine::boot(&site.launcher, self.slot, site.access.nodes, &disk).await?;
        let machine = self.machine.insert(machine);
        self.containerd = Some(containerd::start(site, machine, self.slot).await?);
        Ok(())
    }

    /// Starts the programs that talk to the API server.
    pub fn join(&mut self, site: &Site) -> Result<()> {
        self.kubelet = Some(kubelet::start(site, self.machine()?, self.slot)?);
        self.proxy = Some(proxy::start_on_node(site, self.machine()?, self.slot)?);
        Ok(())
    }

    /// Starts again whatever has crashed.
    pub fn tend(&mut self, site: &Site) {
        if self.machine().is_ok() {
            let daemons = [&mut self.containerd, &mut self.kubelet, &mut self.proxy];
            daemons.into_iter().flatten().for_each(|daemon| daemon.tend(&site.launcher));
        }
    }

    pub async fn power_off(&mut self, site: &Site) -> Result<()> {
        match std::mem::replace(self, Self::new(self.slot, self.gpus)).machine {
            Some(machine) => machine.power_off(&site.launcher).await,
            None => Ok(()),
        }
    }

    pub async fn cut_off(&mut self, site: &Site) -> Result<()> {
        self.set_connected(site, false).await
    }

    async fn set_connected(&mut self, site: &Site, connected: bool) -> Result<()> {
        self.machine()?;
        let machine = self.machine.as_mut().context("the node has no machine")?;
        machine.set_connected(&site.launcher, connected).await
    }

    pub fn put_under_pressure(&self) -> Result<()> {
        let machine = self.machine()?;
        ensure!(machine.is_connected, "{} is cut off; restore it first", self.slot.name());
        machine.set_out_of_pids(true)
    }

    pub async fn kill_kubelet(&self) -> Result<()> {
        self.machine()?;
        let kubelet = self.kubelet.as_ref().context("the node did not boot; restore it")?;
        kubelet.process.stop(Signal::KILL).await;
        Ok(())
    }

    /// Ends every fault. Kubernetes takes a while to notice: see [`Self::expectation`].
    pub async fn restore(&mut self, site: &Site) -> Result<()> {
        if let (Ok(machine), Some(_)) = (self.machine(), &self.proxy) {
            machine.set_out_of_pids(false)?;
            return self.set_connected(site, true).await;
        }
        // Clears up after a boot that failed halfway.
        self.power_off(site).await?;
        self.boot(site).await?;
        self.join(site)
    }

    pub fn expectation(&self) -> Result<Expectation> {
        let kubelet = self.kubelet.as_ref().context("the node has no kubelet")?;
        Ok(Expectation {
            name: self.slot.name(),
            boot_id: self.machine()?.boot_id.clone(),
            gpus: self.gpus,
            kubelet_log: kubelet.process.log().into(),
        })
    }
}
