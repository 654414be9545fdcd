//! The namespaces of a sandbox with a node.
//!
//! Their first process only reads a pipe from the sandbox's owner. However the owner ends, the
//! pipe closes and that process exits; the kernel then kills all others in the process namespace,
//! and the mounts and the network go with them.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cgroups::Cgroups;
use super::quoted;
use crate::tools::{STATIC_PROGRAMS, program_in};

pub const NODE_IP: &str = "10.200.0.2";
/// Directories that the node sees empty.
pub const HIDDEN: [&str; 3] = ["/run", "/var/lib", "/var/log"];

pub struct Namespaces {
    holder: Child,
    cgroups: Cgroups,
}

impl Namespaces {
    pub async fn create(dir: &Path, name: &str) -> Result<Self> {
        let programs = STATIC_PROGRAMS.unpacked().await?;
        let cgroups = Cgroups::create(dir, name)?;
        // Hosts often lack iproute2.
        let inner = format!(
            "ip() {{ {busybox} ip \"$@\"; }}\nnode_ip={NODE_IP}\n{remount}{isolate}\
             exec {init} -- sh -c 'echo ready; read -r _'",
            busybox = quoted(program_in(&programs, "busybox")?),
            remount = cgroups.remount_script(),
            isolate = include_str!("isolate.sh"),
            init = quoted(program_in(&programs, "catatonit")?),
        );
        let outer = cgroups.join_script()
            + "exec unshare --net --ipc --cgroup --mount --propagation private \
               --pid --fork --kill-child --mount-proc sh -ec \"$0\"";
        let log = dir.join("logs/namespaces.log");
        let holder = Command::new("sh")
            .args(["-ec", &outer, &inner])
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
        namespaces.cgroups.delegate()?;
        Ok(namespaces)
    }

    /// The file that stands for one of the namespaces, by its name under `/proc/PID/ns`.
    pub fn file(&self, kind: &str) -> PathBuf {
        format!("/proc/{}/ns/{kind}", self.holder.id()).into()
    }

    /// A command that also sees the node's mounts and cgroups, as the kubelet and containerd must.
    pub fn node_command(&self, program: &Path) -> Command {
        let enter = format!(
            "{}exec nsenter --target {} --mount --cgroup \"$0\" \"$@\"",
            self.cgroups.join_script(),
            self.holder.id()
        );
        let mut command = Command::new("sh");
        command.args(["-ec", &enter]).arg(program);
        command
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.holder.wait();
    }
}
