//! A Docker engine for the tests of the image and the compose file. It has namespaces of its own
//! inside the sandbox's, so its bridges, firewall rules and containers go with the sandbox.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::{SandboxContext, node};
use crate::host::machine::Machine;
use crate::tools::{self, docker, program_in};
use crate::wait;

/// The engine writes a key under `/etc`, so it gets a copy of that to write to.
const WITH_OWN_ETC: &str = r#"mkdir /run/etc /run/etc-work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
exec "$0" "$@""#;
/// `opt` would write to the host's `/opt`.
const CONTAINERD: &str = r#"version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"#;

pub struct Docker {
    machine: Machine,
    client: PathBuf,
    client_config: PathBuf,
}

impl Docker {
    pub(crate) async fn start(ctx: &SandboxContext) -> Result<Self> {
        let engine = docker::ENGINE.unpacked().await?;
        let client = docker::CLIENT.unpacked().await?;
        let registry = ctx.registry()?;
        let machine =
            Machine::boot(&ctx.launcher, "workstation".into(), None, &ctx.path("docker/var"))
                .await?;
        let mut path = node::search_path(ctx);
        path.extend([OsString::from(":"), engine.join("usr/sbin").into()]);

        let mut containerd = machine.command(ctx.tools.path("containerd"));
        let config = ctx.write("docker/containerd.toml", CONTAINERD)?;
        containerd.env("PATH", &path).args(["--config", &config]);
        let containerd = ctx.launcher.spawn("docker-containerd", &containerd)?;

        let config = json!({
            "containerd": "/run/containerd/containerd.sock",
            "registry-mirrors": [format!("http://{registry}")],
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
        });
        let config = ctx.write("docker/daemon.json", config.to_string())?;
        let mut dockerd = machine.command(Path::new("sh"));
        dockerd.args(["-ec", WITH_OWN_ETC]).arg(program_in(&engine, "dockerd")?);
        dockerd.args(["--config-file", &config]).env("PATH", &path);
        dockerd.env("LD_LIBRARY_PATH", std::env::join_paths(tools::library_dirs(&engine))?);
        // Without this variable, dockerd would load an AppArmor profile into the host's kernel.
        dockerd.env("container", "sandbox");
        let dockerd = ctx.launcher.spawn("dockerd", &dockerd)?;

        let buildx = docker::BUILDX.unpacked().await?.join("usr/libexec/docker/cli-plugins");
        let plugins = json!({"cliPluginsExtraDirs": [buildx, client.join("bin")]});
        ctx.write("docker/client/config.json", plugins.to_string())?;
        let client = program_in(&client, "docker")?;
        let client_config = ctx.path("docker/client");
        let docker = Self { machine, client, client_config };
        wait::until("Docker", &[&containerd, &dockerd], || async {
            tools::output(&mut docker.command(&["version"]).into()).await.map(drop)
        })
        .await?;
        Ok(docker)
    }

    /// `docker`, with `compose` and `buildx`, and none of the caller's variables.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.client);
        let socket = self.machine.path("run/docker.sock");
        command.args(args).env_clear().env("DOCKER_CONFIG", &self.client_config);
        command.env("DOCKER_HOST", format!("unix://{}", socket.display()));
        command.env("PATH", crate::images::PATH);
        command
    }
}
