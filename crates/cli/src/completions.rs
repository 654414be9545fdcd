//! `slipway completions`.

use clap::CommandFactory;

use crate::{Cli, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// The shell to write the script for
    shell: clap_complete::Shell,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    // clap_complete panics on a failed write, so it never gets the real output.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "slipway", &mut script);
    terminal::print(String::from_utf8_lossy(&script).trim_end())
}
