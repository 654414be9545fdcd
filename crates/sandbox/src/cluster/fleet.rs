//! All the nodes of a sandbox, and the thread that looks after them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use tokio::sync::{Mutex, oneshot};

use super::control_plane::Api;
use super::node::{self, Node};
use super::{Site, dns, proxy};
use crate::control::{self, NodeAction, Request};
use crate::host::daemon::Daemon;
use crate::host::network::Slot;
use crate::{Options, sudo};

const ROUND: Duration = Duration::from_millis(250);

pub struct Fleet {
    nodes: Vec<(String, Mutex<Node>)>,
    /// DNS and a kube-proxy, which run beside the control plane so that they need no node.
    daemons: Mutex<Vec<Daemon>>,
}

impl Fleet {
    /// Boots every node as far as its container runtime, which needs no API server.
    pub async fn boot(site: &Site, options: &Options) -> Result<Self> {
        node::prepare(site).await?;
        let boot = async |slot: Slot| {
            let mut node = Node::new(slot, options.gpus);
            node.boot(site).await.map(|()| (slot.name(), Mutex::new(node)))
        };
        let nodes = try_join_all(Slot::all(options.nodes).map(boot)).await?;
        Ok(Self { nodes, daemons: Mutex::default() })
    }

    /// Starts the kubelets, and waits until pods can be scheduled to every node.
    pub async fn join(&self, site: &Site, api: &Api) -> Result<()> {
        let daemons = vec![dns::start(site)?, proxy::start_for_control_plane(site)?];
        try_join_all(self.nodes.iter().map(async |(_, node)| {
            let mut node = node.lock().await;
            node.join(site)?;
            let needed = node.daemons().chain(&daemons).map(|daemon| &daemon.process);
            node.expectation()?.is_well(api, &Vec::from_iter(needed)).await
        }))
        .await?;
        *self.daemons.lock().await = daemons;
        Ok(())
    }

    async fn carry_out(&self, site: &Site, request: Request) -> Result<()> {
        let found = self.nodes.iter().find(|(name, _)| *name == request.node);
        let (_, node) = found.with_context(|| {
            let names = site.access.nodes().join(", ");
            format!("there is no node {:?}; the sandbox has {names}", request.node)
        })?;
        let mut node = node.lock().await;
        match request.action {
            NodeAction::PowerOff => node.power_off(site).await,
            NodeAction::CutOff => node.cut_off(site).await,
            NodeAction::Pressure => {
                node.put_under_pressure()?;
                let expectation = node.expectation()?;
                drop(node);
                expectation.is_under_pressure(&Api::new(site)?).await
            }
            NodeAction::KillKubelet => node.kill_kubelet().await,
            NodeAction::Restore => {
                node.restore(site).await?;
                let expectation = node.expectation()?;
                drop(node);
                expectation.is_well(&Api::new(site)?, &[]).await
            }
        }
    }

    async fn tend(&self, site: &Site) {
        self.daemons.lock().await.iter_mut().for_each(|daemon| daemon.tend(&site.launcher));
        for mut node in self.nodes.iter().filter_map(|(_, node)| node.try_lock().ok()) {
            node.tend(site);
        }
    }

    async fn serve(&self, site: &Site, listener: tokio::net::UnixListener) {
        let mut answers = FuturesUnordered::new();
        let mut rounds = tokio::time::interval(ROUND);
        loop {
            tokio::select! {
                _ = rounds.tick() => self.tend(site).await,
                Ok((stream, _)) = listener.accept() => {
                    answers.push(control::answer(stream, async |it| self.carry_out(site, it).await));
                }
                // A failure means that whoever asked has gone.
                Some(_) = answers.next() => {}
            }
        }
    }
}

/// Restarts the fleet's programs and answers requests, until it is dropped. It has a thread of
/// its own, so that it works whatever the sandbox's owner is busy with.
pub struct Keeper {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub fn start(site: Arc<Site>, fleet: Fleet) -> Result<Self> {
        let listener = listen(&site)?;
        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        let thread = std::thread::spawn(move || {
            let keep = async {
                let listener = tokio::net::UnixListener::from_std(listener)?;
                let _ = report.send(Ok(()));
                tokio::select! {
                    () = fleet.serve(&site, listener) => {}
                    _ = stopped => {}
                }
                Ok(())
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let _ = report.send(runtime.and_then(|runtime| runtime.block_on(keep)));
        });
        started.recv()??;
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.stop.take();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Only root can connect, or else the user who started the sandbox through sudo.
fn listen(site: &Site) -> Result<UnixListener> {
    let draft = site.path(control::SOCKET);
    let listener = UnixListener::bind(&draft)?;
    listener.set_nonblocking(true)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
    chown(&draft, sudo::caller(), None)?;
    fs::rename(draft, site.access.dir.join(control::SOCKET))?;
    Ok(listener)
}
