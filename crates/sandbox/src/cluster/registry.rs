//! The registry that every node pulls from.

use anyhow::Result;
use serde_json::json;

use super::SandboxContext;
use crate::{images, wait};

/// Starts it, with the images that every node needs.
pub async fn start(ctx: &SandboxContext, port: u16) -> Result<()> {
    // On every address of the sandbox's network, so that nodes and pods can reach it too.
    let config = json!({
        "version": "0.1",
        "log": {"level": "warn", "accesslog": {"disabled": true}},
        "storage": {
            "filesystem": {"rootdirectory": ctx.path("registry")},
            "delete": {"enabled": true},
        },
        "http": {"addr": format!(":{port}")},
    });
    let config = ctx.write("registry.json", config.to_string())?;
    let process = ctx.spawn("docker-registry", &["serve", &config])?;
    let registry = format!("127.0.0.1:{port}");
    wait::for_http(&process, &format!("http://{registry}/v2/")).await?;
    images::push_basics(&registry).await
}
