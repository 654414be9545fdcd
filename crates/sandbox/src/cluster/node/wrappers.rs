//! The programs that containerd, the kubelet and kube-proxy look for on `PATH`.

use std::ffi::OsString;

use anyhow::Result;

use crate::cluster::SandboxContext;
use crate::host::{quoted, write_file};
use crate::images;

pub fn search_path(context: &SandboxContext) -> OsString {
    let mut path = OsString::from(context.path("node-bin"));
    path.push(format!(":{}", images::PATH));
    path
}

/// Writes a wrapper script for each, which points it to its unpacked libraries.
pub fn write(context: &SandboxContext) -> Result<()> {
    let libraries = &context.tools.libraries;
    let mut header = String::from("#!/bin/sh\n");
    if !libraries.is_empty() {
        header += &format!("export LD_LIBRARY_PATH={}\n", quoted(std::env::join_paths(libraries)?));
    }
    if let Some(dir) = libraries.iter().map(|dir| dir.join("xtables")).find(|dir| dir.is_dir()) {
        header += &format!("export XTABLES_LIBDIR={}\n", quoted(dir));
    }
    let wrap = |name: &str, program: &str, subcommand: &str| {
        let program = quoted(context.tools.path(program));
        let script = format!("{header}exec {program} {subcommand} \"$@\"\n");
        write_file(&context.path("node-bin").join(name), 0o700, script)
    };
    wrap("runc", "runc", "")?;
    for family in ["iptables", "ip6tables"] {
        for name in ["", "-save", "-restore"].map(|suffix| format!("{family}{suffix}")) {
            wrap(&name, "xtables-nft-multi", &name)?;
        }
    }
    let shim = "containerd-shim-runc-v2";
    Ok(std::os::unix::fs::symlink(context.tools.path(shim), context.path("node-bin").join(shim))?)
}
