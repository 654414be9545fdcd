//! `cargo xtask bench NAME` and `chaos`: the programs in `tests/src/bin`, built for release.

use anyhow::Result;

use crate::shell::{self, cargo, step};

pub fn names() -> Vec<String> {
    let programs = std::fs::read_dir(shell::root().join("tests/src/bin"));
    let mut names: Vec<String> = (programs.into_iter().flatten().flatten())
        .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix("bench-")?.to_owned()))
        .collect();
    names.sort();
    names
}

pub fn run(program: &str, flags: &[&str]) -> Result<()> {
    // One build for both programs, so that they share their dependencies.
    let build =
        format!("build --release -p slipway -p slipway-tests --bin slipway --bin {program}");
    step("build", &mut cargo(&build))?;
    eprintln!("==> {program}");
    let program = shell::build_dir()?.with_file_name("release").join(program);
    let status =
        shell::command("env").args(shell::sudo_prefix()?).arg(program).args(flags).status()?;
    // The worst ratio must be the last line.
    std::process::exit(status.code().unwrap_or(1));
}
