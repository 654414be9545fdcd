//! The programs that containerd, the kubelet and kube-proxy look for on `PATH`.

use std::ffi::OsString;

use anyhow::Result;

use crate::cluster::SandboxContext;
use crate::host::{quoted, write_file};
use crate::images;

pub fn search_path(ctx: &SandboxContext) -> OsString {
    let mut path = OsString::from(ctx.path("node-bin"));
    path.push(format!(":{}", images::PATH));
    path
}

/// Writes a wrapper script for each, which points it to its unpacked libraries.
pub fn write(ctx: &SandboxContext) -> Result<()> {
    let libraries = &ctx.tools.libraries;
    let mut header = String::from("#!/bin/sh\n");
    if !libraries.is_empty() {
        header += &format!("export LD_LIBRARY_PATH={}\n", quoted(std::env::join_paths(libraries)?));
    }
    if let Some(dir) = libraries.iter().map(|dir| dir.join("xtables")).find(|dir| dir.is_dir()) {
        header += &format!("export XTABLES_LIBDIR={}\n", quoted(dir));
    }
    let wrap = |name: &str, program: &str, subcommand: &str| {
        let program = quoted(ctx.tools.path(program));
        let script = format!("{header}exec {program} {subcommand} \"$@\"\n");
        write_file(&ctx.path("node-bin").join(name), 0o700, script)
    };
    wrap("runc", "runc", "")?;
    for family in ["iptables", "ip6tables"] {
        for name in ["", "-save", "-restore"].map(|suffix| format!("{family}{suffix}")) {
            wrap(&name, "xtables-nft-multi", &name)?;
        }
    }
    let shim = "containerd-shim-runc-v2";
    Ok(std::os::unix::fs::symlink(ctx.tools.path(shim), ctx.path("node-bin").join(shim))?)
}
