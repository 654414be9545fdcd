//! `cargo xtask bench NAME`: runs the program in `tests/src/bin/bench-NAME`.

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

pub fn is_valid(name: &str, flags: &[&str]) -> bool {
    names().iter().any(|known| known == name)
        && flags.iter().all(|flag| ["--check", "--quick"].contains(flag))
}

pub fn run(name: &str, flags: &[&str]) -> Result<()> {
    // One build for both programs, so that they share their dependencies.
    let build =
        format!("build --release -p slipway -p slipway-tests --bin slipway --bin bench-{name}");
    step("build", &mut cargo(&build))?;
    let program = shell::build_dir()?.with_file_name("release").join(format!("bench-{name}"));
    eprintln!("==> bench {name}");
    let status =
        shell::command("env").args(shell::sudo_prefix()?).arg(program).args(flags).status()?;
    // No word of ours may follow the worst ratio.
    std::process::exit(status.code().unwrap_or(1));
}
