//! Getting root, with the user's consent.

use std::io::{IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::host::{is_root, quoted};

/// Variables that sudo would drop, but that the sandbox needs to find and download programs.
const KEPT: [&str; 9] = [
    "PATH",
    "SLIPWAY_SANDBOX",
    crate::Kubernetes::VARIABLE,
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];

/// The user who ran this process through sudo.
pub fn caller() -> Option<u32> {
    std::env::var("SUDO_UID").ok().filter(|_| is_root())?.parse().ok()
}

/// Returns if this process is root. Otherwise offers to replace it with the same command under
/// sudo, and fails with that command if nobody is there to agree.
pub fn become_root(why: &str) -> Result<()> {
    if is_root() {
        return Ok(());
    }
    if crate::tools::which("sudo").is_none() {
        bail!("{why}. There is no sudo here, so run this command as root");
    }
    let mut words = vec![std::env::current_exe()?.into_os_string()];
    words.extend(std::env::args_os().skip(1));
    if !agrees(why)? {
        let words: Vec<_> = words.iter().map(quoted).collect();
        let name = std::env::var("SLIPWAY_SANDBOX");
        let name =
            name.map(|name| format!("SLIPWAY_SANDBOX={} ", quoted(name))).unwrap_or_default();
        bail!("{why}. Run: sudo env \"PATH=$PATH\" {name}{}", words.join(" "));
    }
    let kept = KEPT.iter().filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
    Err(Command::new("sudo").arg("env").args(kept).args(words).exec()).context("cannot run sudo")
}

fn agrees(why: &str) -> Result<bool> {
    if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Ok(false);
    }
    write!(std::io::stderr(), "{why}. Run this command again under sudo? [Y/n] ")?;
    let mut answer = String::new();
    let answered = std::io::stdin().read_line(&mut answer)? > 0;
    Ok(answered && matches!(answer.trim().to_lowercase().as_str(), "" | "y" | "yes"))
}
