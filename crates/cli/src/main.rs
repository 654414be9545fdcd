//! The `slipway` binary: parses the command line and hands over to one module per command.

mod completions;
mod crds;
mod migrate;
mod serve;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs machine-learning work on Kubernetes.
#[derive(Parser)]
#[command(name = "slipway", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "sandbox")]
    Demo(slipway_sandbox::demo::DemoArgs),
    #[cfg(feature = "sandbox")]
    Sandbox(slipway_sandbox::commands::SandboxArgs),
    /// Run Slipway's services
    Serve(Box<serve::Args>),
    /// Bring the database's schema up to date; `serve` also does so when it starts
    Migrate(migrate::Args),
    /// Print the CustomResourceDefinitions, for `kubectl apply -f -`
    Crds(crds::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    /// An error is printed with its causes, and ends the process with status 1.
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            #[cfg(feature = "sandbox")]
            Self::Demo(args) => args.run().await,
            #[cfg(feature = "sandbox")]
            Self::Sandbox(args) => args.run().await,
            Self::Serve(args) => serve::run(*args).await,
            Self::Migrate(args) => migrate::run(&args).await,
            Self::Crds(args) => crds::run(&args),
            Self::Completions(args) => completions::run(&args),
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    slipway_runtime::install_crypto();
    run(cli.command).unwrap_or_else(|error| terminal::report(&error))
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(command.run());
    // A blocked read of standard input must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
