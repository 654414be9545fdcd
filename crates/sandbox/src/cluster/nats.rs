//! NATS with JetStream: one server, or several in a cluster.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::SandboxContext;
use crate::{Access, Nats, Process, host, wait};

/// The servers, which keep their data and their addresses while they are stopped.
pub struct Servers {
    pub release: Nats,
    running: Vec<Option<Process>>,
}

impl Servers {
    pub async fn start(ctx: &SandboxContext, release: Nats) -> Result<Self> {
        let mut servers = Self { release, running: vec![None; ctx.ports.nats.len()] };
        servers.start_all(ctx).await?;
        Ok(servers)
    }

    /// Starts those that are stopped.
    pub async fn start_all(&mut self, ctx: &SandboxContext) -> Result<()> {
        for index in 0..self.running.len() {
            if self.running[index].is_none() {
                self.start_one(ctx, index).await?;
            }
        }
        Ok(())
    }

    /// Returns once the server accepts clients. A cluster may have no leader yet.
    pub async fn start_one(&mut self, ctx: &SandboxContext, index: usize) -> Result<()> {
        let slot = self.running.get_mut(index).context("there is no such NATS server")?;
        ensure!(slot.is_none(), "{} is already running", name(index));
        let port = ctx.ports.nats[index];
        let mut command = Command::new(self.release.program().await?);
        command.args(["--jetstream", "--addr=127.0.0.1", &format!("--port={port}")]);
        command.arg("--store_dir").arg(data_dir(ctx).join(index.to_string()));
        if let Some(own) = ctx.ports.nats_routes.get(index) {
            let route = |port: &u16| format!("nats://127.0.0.1:{port}");
            let routes = Vec::from_iter(ctx.ports.nats_routes.iter().map(route)).join(",");
            // Clients must use only the addresses that they were given, which may be a test's
            // proxies.
            command.args(["--name", &name(index), "--cluster_name=sandbox", "--no_advertise"]);
            command.args(["--cluster", &route(own), "--routes", &routes]);
            // 2.10 starts its Raft sender before it stores the account that the sender needs. If
            // another thread runs the sender at once, no peer ever hears from this server.
            if self.release == Nats::V2_10 {
                command.env("GOMAXPROCS", "1");
            }
        }
        let server = slot.insert(ctx.launcher.spawn(&name(index), &command)?);
        // A forwarded port accepts connections even while nothing is behind it, so await the greeting.
        wait::until("NATS", &[server], || async {
            let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", port)).await?;
            tokio::time::timeout(wait::PROBE_TIMEOUT, stream.read_u8()).await??;
            Ok(())
        })
        .await
    }

    pub async fn stop_one(&mut self, index: usize, signal: Signal) {
        if let Some(server) = self.running.get_mut(index).and_then(Option::take) {
            server.stop(signal).await;
        }
    }

    pub async fn stop_all(&mut self) {
        let running = Vec::from_iter(self.running.iter_mut().filter_map(Option::take));
        futures::future::join_all(running.iter().map(|server| server.stop(Signal::INT))).await;
    }

    pub async fn wipe(&mut self, ctx: &SandboxContext) -> Result<()> {
        self.stop_all().await;
        host::remove_dir(&data_dir(ctx))?;
        self.start_all(ctx).await
    }
}

/// The name of the server in its cluster, and of its log.
fn name(index: usize) -> String {
    match index {
        0 => "nats-server".to_owned(),
        _ => format!("nats-server-{}", index + 1),
    }
}

fn data_dir(ctx: &SandboxContext) -> PathBuf {
    ctx.path("nats")
}

impl Access {
    /// Which of the clustered servers leads a stream, counted from 0. Fails while none does.
    pub async fn stream_leader(&self, stream: &str) -> Result<usize> {
        let info = self.ask_jetstream(format!("STREAM.INFO.{stream}")).await?;
        let leader = (0..self.nats_urls().len()).find(|it| info["cluster"]["leader"] == name(*it));
        leader.with_context(|| format!("{stream} has no leader"))
    }

    /// Has the leader of a stream, or of one of its consumers, step down. Fails while it has none.
    pub async fn step_down(&self, stream: &str, consumer: Option<&str>) -> Result<()> {
        let request = match consumer {
            Some(consumer) => format!("CONSUMER.LEADER.STEPDOWN.{stream}.{consumer}"),
            None => format!("STREAM.LEADER.STEPDOWN.{stream}"),
        };
        self.ask_jetstream(request).await.map(drop)
    }

    async fn ask_jetstream(&self, request: String) -> Result<Value> {
        let options = async_nats::ConnectOptions::new().request_timeout(Some(wait::PROBE_TIMEOUT));
        let client = options.connect(self.nats_urls()).await?;
        let reply = client.request(format!("$JS.API.{request}"), "".into()).await?;
        let reply: Value = serde_json::from_slice(&reply.payload)?;
        ensure!(reply["error"].is_null(), "{request}: {}", reply["error"]["description"]);
        Ok(reply)
    }
}
