//! `slipway rerun`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use slipway_kinds::Kind;

use crate::connection::{Connection, explain_server};
use crate::jobs::wait::{self, JobWaiter};
use crate::kinds::Kinds;
use crate::target::{self, Target};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// NAME or KIND/NAME: the latest job that has had it, whether or not it is gone
    job: Target,
    /// The new job's name [default: the same, with a random ending if that is taken]
    #[arg(long, value_parser = target::parse_name)]
    name: Option<String>,
    /// Show progress until the job ends, and fail if it does not succeed
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long, such as 90s or 2h [default: never]
    #[arg(long, requires = "wait", value_parser = wait::parse_timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (server, namespace) = args.connection.server().await?;
    let past = args.job.list_in_history(&server, &namespace, 1).await?.pop();
    let past = past.with_context(|| format!("{} in history", args.job.not_found(&namespace)))?;

    let new = server.rerun(&past.uid, args.name.as_deref()).await.map_err(explain_server)?;
    new.warnings.iter().for_each(|warning| terminal::note(&format!("warning: {warning}")));
    let kind =
        Kind::find(&new.api_version, &new.kind).context("the server made an unknown kind")?;
    terminal::print_status(&format!("{kind}/{} created", new.name));
    if !args.wait {
        return Ok(ExitCode::SUCCESS);
    }
    let cluster = args.connection.cluster().await?;
    let waiter = JobWaiter { cluster: &cluster, goal: None };
    let target = Target { kinds: Kinds::one(kind), name: new.name };
    wait::all_within(args.timeout, std::iter::once(waiter.wait_for(&target))).await
}
