//! The programs that containerd, the kubelet and kube-proxy look for on `PATH`.

use std::ffi::OsString;

use anyhow::Result;

use crate::cluster::Site;
use crate::host::{quoted, write_file};
use crate::images;

pub fn search_path(site: &Site) -> OsString {
    let mut path = OsString::from(site.path("node-bin"));
    path.push(format!(":{}", images::PATH));
    path
}

/// Sets each up to find its unpacked libraries.
pub fn write(site: &Site) -> Result<()> {
    let libraries = &site.tools.libraries;
    let mut header = String::from("#!/bin/sh\n");
    if !libraries.is_empty() {
        header += &format!("export LD_LIBRARY_PATH={}\n", quoted(std::env::join_paths(libraries)?));
    }
    if let Some(dir) = libraries.iter().map(|dir| dir.join("xtables")).find(|dir| dir.is_dir()) {
        header += &format!("export XTABLES_LIBDIR={}\n", quoted(dir));
    }
    let wrap = |name: &str, program: &str, subcommand: &str| {
        let program = quoted(site.tools.path(program));
        let script = format!("{header}exec {program} {subcommand} \"$@\"\n");
        write_file(&site.path("node-bin").join(name), 0o700, script)
    };
    wrap("runc", "runc", "")?;
    for family in ["iptables", "ip6tables"] {
        for name in ["", "-save", "-restore"].map(|suffix| format!("{family}{suffix}")) {
            wrap(&name, "xtables-nft-multi", &name)?;
        }
    }
    let shim = "containerd-shim-runc-v2";
    Ok(std::os::unix::fs::symlink(site.tools.path(shim), site.path("node-bin").join(shim))?)
}
