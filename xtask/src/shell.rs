//! Running commands at the top of the checkout.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Read when the task runs, since one target directory may serve several checkouts.
pub fn root() -> PathBuf {
    let manifest_dir = std::env::var_os("CARGO_MANIFEST_DIR");
    let xtask = manifest_dir.map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from);
    xtask.parent().map(Path::to_owned).unwrap_or_default()
}

/// The directory that holds this program, and `slipway` once that is built.
pub fn build_dir() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.parent().context("this program has no directory")?.to_owned())
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    // `cargo run` sets these for xtask. Build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// The cargo that is running this task.
pub fn cargo_program() -> OsString {
    std::env::var_os("CARGO").unwrap_or("cargo".into())
}

/// A cargo command from its words, which hold no spaces.
pub fn cargo(words: &str) -> Command {
    let mut cargo = command(cargo_program());
    cargo.args(words.split(' '));
    cargo
}

/// What to put before a program to give it root, which a sandbox's node needs. Root needs nothing.
pub fn sudo_prefix() -> Result<Vec<String>> {
    if output(command("id").arg("-u"))?.trim() == "0" {
        return Ok(Vec::new());
    }
    step("A sandbox's node needs root, through sudo", command("sudo").arg("--validate"))?;
    let path = format!("PATH={}", std::env::var("PATH")?);
    Ok(["sudo", "--preserve-env", "env", &path].map(str::to_owned).into())
}

/// Prints a heading, then runs the command with its output shown.
pub fn step(title: &str, command: &mut Command) -> Result<()> {
    eprintln!("==> {title}");
    let status = command.status().with_context(|| cannot_run(command))?;
    ensure!(status.success(), "{title}: failed ({status})");
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output().with_context(|| cannot_run(command))?;
    ensure!(output.status.success(), "{command:?} failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

pub fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

fn cannot_run(command: &Command) -> String {
    format!("cannot run {}", command.get_program().display())
}
