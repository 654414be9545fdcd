//! All the nodes of a sandbox, and the thread that supervises them.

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
use super::{SandboxContext, dns, proxy};
use crate::control::{self, NodeAction, NodeRequest};
use crate::host::daemon::Daemon;
use crate::host::network::NodeIndex;
use crate::{Options, sudo};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct NodePool {
    nodes: Vec<(String, Mutex<Node>)>,
    /// DNS and a kube-proxy, which run beside the control plane so that they need no node.
    daemons: Mutex<Vec<Daemon>>,
}

impl NodePool {
    /// Boots every node as far as its container runtime, which needs no API server.
    pub async fn boot(ctx: &SandboxContext, options: &Options) -> Result<Self> {
        node::prepare(ctx).await?;
        let boot = async |index: NodeIndex| {
            let mut node = Node::new(index, options.gpus);
            node.boot(ctx).await.map(|()| (index.name(), Mutex::new(node)))
        };
        let nodes = try_join_all(NodeIndex::all(options.nodes).map(boot)).await?;
        Ok(Self { nodes, daemons: Mutex::default() })
    }

    /// Starts the kubelets, and waits until pods can be scheduled to every node.
    pub async fn join(&self, ctx: &SandboxContext, api: &Api) -> Result<()> {
        let daemons = vec![dns::start(ctx)?, proxy::start_for_control_plane(ctx)?];
        try_join_all(self.nodes.iter().map(async |(_, node)| {
            let mut node = node.lock().await;
            node.join(ctx)?;
            let needed = node.daemons().chain(&daemons).map(|daemon| &daemon.process);
            node.waiter()?.until_ready(api, &Vec::from_iter(needed)).await
        }))
        .await?;
        *self.daemons.lock().await = daemons;
        Ok(())
    }

    async fn handle(&self, ctx: &SandboxContext, request: NodeRequest) -> Result<()> {
        let found = self.nodes.iter().find(|(name, _)| *name == request.node);
        let (_, node) = found.with_context(|| {
            let names = ctx.access.nodes().join(", ");
            format!("there is no node {:?}; the sandbox has {names}", request.node)
        })?;
        let mut node = node.lock().await;
        match request.action {
            NodeAction::PowerOff => node.power_off(ctx).await,
            NodeAction::CutOff => node.set_connected(ctx, false).await,
            NodeAction::Pressure => {
                node.put_under_pressure()?;
                let waiter = node.waiter()?;
                drop(node);
                waiter.until_under_pressure(&Api::new(ctx)?).await
            }
            NodeAction::KillKubelet => node.kill_kubelet().await,
            NodeAction::Restore => {
                node.restore(ctx).await?;
                let waiter = node.waiter()?;
                drop(node);
                waiter.until_ready(&Api::new(ctx)?, &[]).await
            }
        }
    }

    async fn restart_if_exited(&self, ctx: &SandboxContext) {
        for daemon in self.daemons.lock().await.iter_mut() {
            daemon.restart_if_exited(&ctx.launcher);
        }
        for mut node in self.nodes.iter().filter_map(|(_, node)| node.try_lock().ok()) {
            node.restart_if_exited(ctx);
        }
    }

    async fn serve(&self, ctx: &SandboxContext, listener: tokio::net::UnixListener) {
        let mut answers = FuturesUnordered::new();
        let mut checks = tokio::time::interval(CHECK_INTERVAL);
        loop {
            tokio::select! {
                _ = checks.tick() => self.restart_if_exited(ctx).await,
                Ok((stream, _)) = listener.accept() => {
                    answers.push(control::answer(stream, async |it| self.handle(ctx, it).await));
                }
                // Answering fails only if the client has gone.
                Some(_) = answers.next() => {}
            }
        }
    }
}

/// Restarts the nodes' programs and serves the control socket, until it is dropped. It has a thread
/// of its own, so that it works even while the sandbox's owner blocks.
pub struct Supervisor {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Supervisor {
    pub fn start(ctx: Arc<SandboxContext>, node_pool: NodePool) -> Result<Self> {
        let listener = listen(&ctx)?;
        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        let thread = std::thread::spawn(move || {
            let supervise = async {
                let listener = tokio::net::UnixListener::from_std(listener)?;
                let _ = report.send(Ok(()));
                tokio::select! {
                    () = node_pool.serve(&ctx, listener) => {}
                    _ = stopped => {}
                }
                Ok(())
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let _ = report.send(runtime.and_then(|runtime| runtime.block_on(supervise)));
        });
        started.recv()??;
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.stop.take();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Only root, or the user who started the sandbox through sudo, can connect.
fn listen(ctx: &SandboxContext) -> Result<UnixListener> {
    let staged = ctx.path(control::SOCKET);
    let listener = UnixListener::bind(&staged)?;
    listener.set_nonblocking(true)?;
    fs::set_permissions(&staged, Permissions::from_mode(0o600))?;
    chown(&staged, sudo::caller(), None)?;
    fs::rename(staged, ctx.access.dir.join(control::SOCKET))?;
    Ok(listener)
}
