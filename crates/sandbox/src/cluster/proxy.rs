//! kube-proxy, which makes Services' addresses work.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{Site, node};
use crate::host::daemon::Daemon;
use crate::host::machine::Machine;
use crate::host::network::{POD_RANGE, Slot};

const PROGRAM: &str = "kube-proxy";

pub fn start_on_node(site: &Site, machine: &Machine, slot: Slot) -> Result<Daemon> {
    let command = machine.command(site.tools.path(PROGRAM));
    start(site, &format!("{}-{PROGRAM}", slot.name()), command, slot)
}

/// For the API server, which calls webhooks through Services, and for Slipway's services.
pub fn start_for_control_plane(site: &Site) -> Result<Daemon> {
    let command = site.launcher.namespaces()?.command(site.tools.path(PROGRAM));
    // It is slow to start without a Node of its name, but does not care whether that one is up.
    start(site, PROGRAM, command, Slot::FIRST)
}

fn start(site: &Site, log: &str, mut command: Command, slot: Slot) -> Result<Daemon> {
    // Without the bridge's netfilter hooks, replies between pods would skip address translation.
    let masquerade = !Path::new("/proc/sys/net/bridge").exists();
    command.env("PATH", node::search_path(site)).args([
        &*site.node_kubeconfig_flag(),
        &format!("--cluster-cidr={POD_RANGE}"),
        &format!("--masquerade-all={masquerade}"),
        &format!("--hostname-override={}", slot.name()),
        // The size of the connection table is machine-wide.
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
    ]);
    Daemon::start(&site.launcher, log, command)
}
