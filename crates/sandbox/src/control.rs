//! The control socket, over which other processes ask a sandbox's owner to act on a node.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub const SOCKET: &str = "control.sock";

/// A fault of a node, or the end of all its faults.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, clap::ValueEnum)]
pub enum NodeAction {
    /// Kill its kubelet, runtime and pods at once, telling nobody
    PowerOff,
    /// Cut its network, while everything on it runs on
    CutOff,
    /// Make its kubelet see no process ids left, and wait until it says so; it evicts its pods
    Pressure,
    /// Kill only its kubelet, which starts again by itself
    KillKubelet,
    /// End its faults, booting it if it is off, and wait until it is Ready
    Restore,
}

#[derive(Serialize, Deserialize)]
pub struct NodeRequest {
    pub node: String,
    pub action: NodeAction,
}

type Reply = Result<(), String>;

/// Sends a request to the owner of the sandbox in `dir`, and waits until it is carried out.
pub async fn ask(dir: &Path, request: &NodeRequest) -> Result<()> {
    let stream = UnixStream::connect(dir.join(SOCKET)).await;
    let mut stream = stream.context("cannot reach the sandbox's owner")?;
    send(&mut stream, request).await?;
    let reply: Reply = receive(&mut stream).await.context("the sandbox has stopped")?;
    reply.map_err(|error_text| anyhow!(error_text))
}

/// Answers the one request of a connection.
pub async fn answer(
    mut stream: UnixStream,
    handle: impl AsyncFnOnce(NodeRequest) -> Result<()>,
) -> Result<()> {
    let request = receive(&mut stream).await?;
    let reply: Reply = handle(request).await.map_err(|error| format!("{error:#}"));
    send(&mut stream, &reply).await
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    stream.write_all(&serde_json::to_vec(message)?).await?;
    Ok(stream.shutdown().await?)
}

async fn receive<T: serde::de::DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let mut message = Vec::new();
    stream.read_to_end(&mut message).await?;
    Ok(serde_json::from_slice(&message)?)
}
