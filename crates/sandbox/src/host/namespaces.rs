//! The Linux namespaces of a sandbox with nodes. Each node has more of its own, inside these.
//!
//! Their PID 1 only reads a pipe from the process that owns the sandbox. However the owner exits,
//! the pipe closes and PID 1 exits. The kernel then kills every other process in the PID namespace,
//! which frees the mounts and the network.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cgroups::{self, Cgroups};
use super::{network, quoted, write_file};
use crate::tools::STATIC_PROGRAMS;

/// Directories that each node mounts over, so that it cannot see the host's.
pub const HIDDEN: [&str; 3] = ["/run", "/var/lib", "/var/log"];

pub(super) const ISOLATE: &str = include_str!("isolate.sh");
/// Flags of `unshare`.
pub(super) const OWN_MOUNTS_AND_PROCESSES: &str =
    "--mount --propagation private --pid --fork --kill-child --mount-proc";

/// The first process of a process namespace, which reaps orphans.
pub(super) const INIT: &str = "catatonit";

/// Only systemd may change the root cgroup, so it is asked to enable any missing controllers for as
/// long as the command runs.
fn unshare() -> Command {
    if cgroups::missing_controllers().is_empty() || !Path::new("/run/systemd/system").exists() {
        return Command::new("unshare");
    }
    let mut command = Command::new("systemd-run");
    let delegate = format!("--property=Delegate={}", cgroups::NEEDED.join(" "));
    command.args(["--scope", "--quiet", "--collect", &delegate, "unshare"]);
    command
}

pub struct Namespaces {
    holder: Child,
    /// The parents of the nodes' cgroups.
    pub(super) cgroups: Cgroups,
}

impl Namespaces {
    pub async fn create(dir: &Path, name: &str, nodes: u8) -> Result<Self> {
        let script = format!(
            "{ip}{ISOLATE}{switch}exec {init} -- sh -c 'echo ready; read -r _'",
            ip = network::define_ip().await?,
            switch = network::bridge_script(nodes),
            init = quoted(STATIC_PROGRAMS.program(INIT).await?),
        );
        // In a file, since systemd-run may expand the variables in its arguments.
        let file = dir.join("private/namespaces.sh");
        write_file(&file, 0o600, script)?;
        let cgroups = Cgroups::create(dir, name)?;
        let log = dir.join("logs/namespaces.log");
        let holder = unshare()
            .args(["--net", "--ipc"])
            .args(OWN_MOUNTS_AND_PROCESSES.split(' '))
            .args(["sh", "-e"])
            .arg(file)
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn()?;

        let mut namespaces = Self { holder, cgroups };
        let mut answer = String::new();
        BufReader::new(namespaces.holder.stdout.take().context("no pipe")?)
            .read_line(&mut answer)?;
        ensure!(answer.trim() == "ready", "{}", std::fs::read_to_string(log)?.trim());
        let missing = cgroups::missing_controllers().join(" and ");
        ensure!(
            missing.is_empty(),
            "containers need the cgroup controllers {missing}, which are not in \
             /sys/fs/cgroup/cgroup.subtree_control"
        );
        Ok(namespaces)
    }

    /// The file of one of the namespaces, by its name under `/proc/PID/ns`.
    pub fn file(&self, kind: &str) -> PathBuf {
        format!("/proc/{}/ns/{kind}", self.holder.id()).into()
    }

    /// A command that also sees the sandbox's mounts, and so cannot change the host's settings.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--mount={}", self.file("mnt").display())).arg(program);
        command
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.holder.wait();
    }
}
