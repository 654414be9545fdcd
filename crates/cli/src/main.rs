//! The `slipway` binary: parses the command line and hands over to one module per command.

mod code;
mod completions;
mod compose;
mod connection;
mod crds;
mod details;
mod doctor;
mod erase;
mod events;
mod helper;
mod history;
mod import;
mod jobs;
mod kinds;
mod manifests;
mod migrate;
mod nodes;
mod output;
mod queues;
mod release_pods;
mod rerun;
mod run;
mod schema;
mod serve;
mod target;
mod terminal;
mod usage;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    /// Run a script under torchrun, from a snapshot of its folder
    Run(Box<run::Args>),
    /// Check manifests, and apply them all or not at all
    Submit(jobs::submit::Args),
    /// List the jobs in the cluster
    List(jobs::list::Args),
    /// Show where a job stands, why, and how it got there
    Describe(jobs::describe::Args),
    /// Print the logs of a job's replicas
    Logs(jobs::logs::Args),
    /// Run a command or a shell in one of a job's replicas
    Exec(jobs::exec::Args),
    /// Wait for jobs to end, and fail if one does not succeed
    Wait(jobs::wait::Args),
    /// Delete jobs' pods, and make no more until they are resumed
    Suspend(jobs::change::Args),
    /// Start suspended jobs again
    Resume(jobs::change::Args),
    /// Delete jobs and their pods; history keeps their record
    Delete(jobs::change::DeleteArgs),
    /// List jobs past and present, newest first
    History(history::Args),
    /// Run a job from history again
    Rerun(rerun::Args),
    /// Unpack the code that a job from `slipway run` ran
    Code(code::Args),
    /// Erase a deleted job from history, with its logs; usage and totals stay
    Erase(erase::Args),
    /// Print what has happened to jobs, or follow it live
    Events(events::Args),
    /// Show quotas and budgets, and who waits, why and for how long
    Queues(queues::Args),
    /// List the nodes on which jobs have had hardware faults, or clear them
    Nodes(nodes::Args),
    /// Report the resource-hours that jobs have held
    Usage(usage::Args),
    /// Check manifests, with no cluster
    Validate(manifests::input::Files),
    /// Print the objects that jobs would get, with no cluster
    Render(manifests::RenderArgs),
    /// Convert another queue system's objects, with no cluster
    #[command(subcommand)]
    Import(import::Source),
    /// Run Slipway's services
    Serve(Box<serve::Args>),
    /// Bring the database's schema up to date; `serve` also does so when it starts
    Migrate(migrate::Args),
    /// Print the CustomResourceDefinitions, for `kubectl apply -f -`
    Crds(crds::Args),
    /// Print the OpenAPI document of the server, or the JSON Schema of the events
    Schema(schema::Args),
    /// Check the cluster and the install, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Take Slipway's finalizer off pods, for when Slipway is down or gone
    ReleasePods(release_pods::Args),
    #[command(hide = true, subcommand)]
    Helper(helper::Helper),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    /// An error is printed with its causes, and ends the process with status 1.
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            // These choose their own exit status.
            #[cfg(feature = "sandbox")]
            Self::Demo(args) => return args.run().await,
            #[cfg(feature = "sandbox")]
            Self::Sandbox(args) => return args.run().await,
            Self::Run(args) => return run::run(&args).await,
            Self::Exec(args) => return jobs::exec::run(&args).await,
            Self::Submit(args) => return jobs::submit::run(&args).await,
            Self::Wait(args) => return jobs::wait::run(&args).await,
            Self::Rerun(args) => return rerun::run(&args).await,
            Self::Doctor(args) => return doctor::run(&args).await,
            Self::ReleasePods(args) => return release_pods::run(&args).await,

            Self::List(args) => jobs::list::run(&args).await?,
            Self::Describe(args) => jobs::describe::run(&args).await?,
            Self::Logs(args) => jobs::logs::run(&args).await?,
            Self::Suspend(args) => jobs::change::set_suspended(&args, true).await?,
            Self::Resume(args) => jobs::change::set_suspended(&args, false).await?,
            Self::Delete(args) => jobs::change::delete(&args).await?,
            Self::History(args) => history::run(&args).await?,
            Self::Code(args) => code::run(&args).await?,
            Self::Erase(args) => erase::run(&args).await?,
            Self::Events(args) => events::run(&args).await?,
            Self::Queues(args) => queues::run(&args).await?,
            Self::Nodes(args) => nodes::run(&args).await?,
            Self::Usage(args) => usage::run(&args).await?,
            Self::Validate(args) => manifests::validate(&args)?,
            Self::Render(args) => manifests::render(&args)?,
            Self::Import(source) => import::run(&source)?,
            Self::Serve(args) => serve::run(*args).await?,
            Self::Migrate(args) => migrate::run(&args).await?,
            Self::Crds(args) => crds::run(&args)?,
            Self::Schema(args) => schema::run(&args)?,
            Self::Helper(helper) => helper::run(helper).await?,
            Self::Completions(args) => completions::run(&args)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(connection::command_first(std::env::args_os().collect()));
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
