//! A simulated machine, from boot to power-off: namespaces inside the sandbox's, a cgroup, and a
//! port on the sandbox's bridge.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use super::cgroups::Cgroups;
use super::launcher::Launcher;
use super::{namespaces, network, quoted};
use crate::tools::STATIC_PROGRAMS;
use crate::{Process, wait};

const BOOTED: &str = "run/slipway-node-booted";

pub struct Machine {
    /// Also the name of its port on the bridge.
    name: String,
    /// The parent of the machine's PID 1. When that exits, the kernel kills all its other
    /// processes.
    holder: Process,
    cgroups: Cgroups,
    pub boot_id: String,
    pub is_connected: bool,
}

impl Machine {
    /// `disk` keeps the machine's `/var/lib` and `/var/log` from one boot to the next.
    ///
    /// With a `veth` script, the machine has a network of its own, which the script connects.
    /// Without, it shares the control plane's, and has the sandbox's ports on loopback.
    pub async fn boot(
        launcher: &Launcher,
        name: String,
        veth: Option<String>,
        disk: &Path,
    ) -> Result<Self> {
        let cgroups = launcher.namespaces()?.cgroups.child(&name)?;
        let boot_id = uuid::Uuid::new_v4().to_string();
        let ip = network::define_ip().await?;
        let init = format!(
            "{ip}{remount}{isolate}for path in lib log; do
  mkdir -p {disk}/$path
  mount -o bind {disk}/$path /var/$path
done
# Volumes must propagate to containers. The link with the host's mounts is already cut.
mount --make-rshared /
\"$busybox\" hostname {name}
echo {boot_id} >/run/boot_id
: >/{BOOTED}
exec {init} -P",
            remount = cgroups.remount_script(),
            isolate = namespaces::ISOLATE,
            disk = quoted(disk),
            init = quoted(STATIC_PROGRAMS.program(namespaces::INIT).await?),
        );
        let connect = format!(
            "{ip}{join}{veth}exec unshare --ipc --uts --cgroup {} sh -ec \"$0\"",
            namespaces::OWN_MOUNTS_AND_PROCESSES,
            join = cgroups.join_script(),
            veth = veth.as_deref().unwrap_or_default(),
        );
        let mut command = Command::new("unshare");
        command.args(veth.map(|_| "--net")).args(["sh", "-ec", &connect, &init]);
        let holder = launcher.spawn(&format!("{name}-boot"), &command)?;

        let mut machine = Self { name: name.clone(), holder, cgroups, boot_id, is_connected: true };
        let booted = wait::until(&name, &[&machine.holder], || async {
            ensure!(machine.path(BOOTED).exists(), "it has not booted");
            Ok(())
        })
        .await;
        match booted.and_then(|()| machine.cgroups.delegate()) {
            Ok(()) => Ok(machine),
            Err(error) => machine.power_off(launcher).await.and(Err(error)),
        }
    }

    pub fn is_on(&self) -> bool {
        self.holder.status().is_none()
    }

    /// The host's path to a file on the machine, given relative to the machine's root.
    pub fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/root/{file}", self.holder.id()).into()
    }

    /// A command that runs on the machine.
    pub fn command(&self, program: &Path) -> Command {
        let enter = format!(
            "{}exec nsenter --target {holder} --net --ipc --uts --cgroup --mount \
             --pid=/proc/{holder}/ns/pid_for_children \"$0\" \"$@\"",
            self.cgroups.join_script(),
            holder = self.holder.id()
        );
        let mut command = Command::new("sh");
        command.args(["-ec", &enter]).arg(program);
        command
    }

    /// Sets the machine's port on the bridge up or down. Packets are dropped silently while it is
    /// down.
    pub async fn set_connected(&mut self, launcher: &Launcher, connected: bool) -> Result<()> {
        let state = if connected { "up" } else { "down" };
        self.run_on_bridge(launcher, &format!("ip link set $port {state}")).await?;
        self.is_connected = connected;
        Ok(())
    }

    /// Makes the machine's kubelet see no free process IDs, or the real number.
    pub fn set_out_of_pids(&self, is_out: bool) -> Result<()> {
        let limit = if is_out { b"1\n".into() } else { fs::read("/proc/sys/kernel/threads-max")? };
        Ok(fs::write(self.path("run/threads-max"), limit)?)
    }

    /// Returns once all of its processes are dead.
    pub async fn power_off(self, launcher: &Launcher) -> Result<()> {
        // Disconnect first, or the kernel would send peers a FIN for each killed process's
        // connections.
        self.run_on_bridge(launcher, "! ip link show $port >/dev/null || ip link set $port down")
            .await?;
        self.holder.stop(Signal::KILL).await;
        wait::until("the node's processes to die", &[], || async { self.cgroups.remove() }).await?;
        // Sockets that are still trying to close keep a namespace alive, and its port with it.
        self.run_on_bridge(launcher, "ip link delete $port || ! ip link show $port").await
    }

    async fn run_on_bridge(&self, launcher: &Launcher, line: &str) -> Result<()> {
        let script = format!("{}port={}\n{line}", network::define_ip().await?, self.name);
        let process = launcher.spawn("switch", Command::new("sh").args(["-ec", &script]))?;
        process.wait_for_success().await
    }
}
