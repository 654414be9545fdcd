//! kube-proxy, which makes Services' addresses work.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{SandboxContext, node};
use crate::host::daemon::Daemon;
use crate::host::machine::Machine;
use crate::host::network::{NodeIndex, POD_RANGE};

const PROGRAM: &str = "kube-proxy";

pub fn start_on_node(ctx: &SandboxContext, machine: &Machine, index: NodeIndex) -> Result<Daemon> {
    let command = machine.command(ctx.tools.path(PROGRAM));
    start(ctx, &format!("{}-{PROGRAM}", index.name()), command, index)
}

/// For the API server, which calls webhooks through Services, and for Slipway's services.
pub fn start_for_control_plane(ctx: &SandboxContext) -> Result<Daemon> {
    let command = ctx.launcher.namespaces()?.command(ctx.tools.path(PROGRAM));
    // kube-proxy starts slowly unless a Node has its host name. That Node need not be up.
    start(ctx, PROGRAM, command, NodeIndex::FIRST)
}

fn start(
    ctx: &SandboxContext,
    log: &str,
    mut command: Command,
    index: NodeIndex,
) -> Result<Daemon> {
    // Without the bridge's netfilter hooks, replies between pods would skip address translation.
    let masquerade = !Path::new("/proc/sys/net/bridge").exists();
    command.env("PATH", node::search_path(ctx)).args([
        &*ctx.node_kubeconfig_flag(),
        &format!("--cluster-cidr={POD_RANGE}"),
        &format!("--masquerade-all={masquerade}"),
        &format!("--hostname-override={}", index.name()),
        // The size of the connection table is machine-wide.
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
    ]);
    Daemon::start(&ctx.launcher, log, command)
}
