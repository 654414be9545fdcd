//! A node's container runtime.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::search_path;
use crate::cluster::SandboxContext;
use crate::host::daemon::Daemon;
use crate::host::machine::Machine;
use crate::host::network::{CONTROL_PLANE_IP, NodeIndex};
use crate::tools::{self, CNI, environments};
use crate::{images, wait};

/// On the node, relative to its root.
pub const SOCKET: &str = "run/containerd/containerd.sock";
/// Registries whose images come from the sandbox's own. `_default` needs containerd 1.7.
const MIRRORED: &[&str] = &[
    "docker.io",
    "ghcr.io",
    "quay.io",
    "gcr.io",
    "nvcr.io",
    "registry.k8s.io",
    "registry.example.com",
    "_default",
];

/// Writes the files that all nodes share.
pub async fn prepare(ctx: &SandboxContext) -> Result<()> {
    let on_host = ctx.registry()?;
    let inside = on_host.replace("127.0.0.1", CONTROL_PLANE_IP);
    // containerd 1.6 ignores a file without a `host` table.
    let mirror = format!("server = \"http://{inside}\"\n[host]\n");
    for host in MIRRORED.iter().copied().chain([on_host, &inside]) {
        ctx.write(&format!("hosts/{host}/hosts.toml"), &mirror)?;
    }
    ctx.write("container.json", base_container_spec(ctx).await?.to_string()).map(drop)
}

/// Starts it, and waits until a kubelet can connect.
pub async fn start(ctx: &SandboxContext, machine: &Machine, index: NodeIndex) -> Result<Daemon> {
    let mut command = machine.command(ctx.tools.path("containerd"));
    command.env("PATH", search_path(ctx)).args(["--config", &write_config(ctx, index).await?]);
    let daemon = Daemon::start(&ctx.launcher, &format!("{}-containerd", index.name()), command)?;
    wait::until("containerd", &[&daemon.process], || async {
        ensure!(machine.path(SOCKET).exists(), "it has no socket yet");
        Ok(())
    })
    .await?;
    Ok(daemon)
}

async fn write_config(ctx: &SandboxContext, index: NodeIndex) -> Result<String> {
    let node = index.name();
    let registry = ctx.registry()?;
    let network = json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{
            "type": "bridge",
            "bridge": "cni0",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {"type": "host-local", "subnet": index.pod_range()},
        }],
    });
    ctx.write(&format!("{node}/cni/10-pods.conflist"), network.to_string())?;
    let plugins = json!(CNI.unpacked().await?.join("usr/lib/cni"));
    let dir = ctx.path("");
    let dir = dir.display();
    let config = format!(
        r#"version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.zfs",
]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{registry}/pause:latest"
# Lowering an OOM score takes CAP_SYS_RESOURCE, which root may lack.
restrict_oom_score_adj = true
# Loading a profile would change the host's kernel.
disable_apparmor = true
cni = {{bin_dir = {plugins}, conf_dir = "{dir}{node}/cni"}}
registry = {{config_path = "{dir}hosts"}}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{dir}container.json"
"#
    );
    ctx.write(&format!("{node}/containerd.toml"), config)
}

/// containerd's defaults for a container, plus the Python environments and kubectl, read-only.
async fn base_container_spec(ctx: &SandboxContext) -> Result<Value> {
    let mut ctr = tokio::process::Command::new(ctx.tools.path("ctr"));
    let mut spec: Value = serde_json::from_str(&tools::output(ctr.args(["oci", "spec"])).await?)?;
    // These would cap open files at 1,024, which no cluster does.
    spec["process"]["rlimits"] = json!([]);
    let python = environments::dir()?;
    std::fs::create_dir_all(&python)?;
    let options = ["rbind", "ro", "nosuid", "nodev"];
    let mounts =
        spec["mounts"].as_array_mut().context("containerd's default spec has no mounts")?;
    for (from, to) in [(&*python, &*python), (ctx.tools.path("kubectl"), images::KUBECTL.as_ref())]
    {
        mounts.push(json!({"type": "bind", "source": from, "destination": to, "options": options}));
    }
    Ok(spec)
}
