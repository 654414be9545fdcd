//! `cargo xtask bench ray`: listing services beside KubeRay's API server, and reconciling with and
//! without dashboards that hang.

mod hanging;
mod listing;

use std::process::ExitCode;

use clap::Parser;
use slipway_tests::bench::{Flags, Scorecard, is_quick};

/// Requests in flight while a benchmark makes or edits its services.
const WRITERS: usize = 16;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Make the services in this sandbox, which has --api-only --no-serve and holds no others
    #[arg(long)]
    sandbox: Option<String>,
    /// The URL of a KubeRay API server for that sandbox. Give it once for each
    #[arg(long, value_name = "URL", requires = "sandbox")]
    peer: Vec<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    let (listed, healthy, hung) = if is_quick() { (50, 20, 2) } else { (1000, 200, 20) };
    let mut scorecard = Scorecard::default();
    listing::measure(&mut scorecard, listed, args.sandbox.as_deref(), &args.peer).await?;
    hanging::measure(&mut scorecard, healthy, hung).await?;
    Ok(scorecard.finish())
}
