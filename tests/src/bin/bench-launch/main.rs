//! How fast jobs start, and at what cost, beside a bare client and Kubernetes' Job controller.

mod compare;
mod floor;
mod latency;
mod report;
mod stage;
mod throughput;
mod upkeep;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use slipway_tests::bench::Scorecard;

use crate::stage::Stage;

#[derive(Parser)]
struct Args {
    /// Exit 1 if a target is missed
    #[arg(long)]
    check: bool,
    /// Use a twentieth of each size
    #[arg(long)]
    quick: bool,
    /// Measure the operator of Kubeflow's JAXJobs in this kubeconfig context, and nothing else
    #[arg(long)]
    context: Option<String>,
    /// Measure only these parts
    #[arg(long, value_delimiter = ',', conflicts_with = "context")]
    only: Vec<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Large,
    Shared,
    Many,
    Small,
    Shipped,
    Running,
    Clutter,
}

/// The sizes that the targets name, or a part of them.
#[derive(Clone, Copy)]
pub struct Scale(usize);

impl Scale {
    pub fn of(self, size: usize) -> usize {
        (size / self.0).max(1)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    let (scale, mut card) = (Scale(if args.quick { 20 } else { 1 }), Scorecard::default());
    if let Some(context) = args.context {
        compare::foreign(Stage::in_context(&context).await, scale, &mut card).await;
        return card.finish();
    }
    for part in if args.only.is_empty() { Part::value_variants() } else { &args.only } {
        match part {
            Part::Large => compare::large_with_services(scale, &mut card).await,
            Part::Shared => compare::large_on_a_shared_network(scale, &mut card).await,
            Part::Many => compare::many_jobs(scale, &mut card).await,
            Part::Small => compare::small_jobs(scale, &mut card).await,
            Part::Shipped => compare::peer_as_shipped(scale, &mut card).await,
            Part::Running => upkeep::with_running_jobs(scale, &mut card).await,
            Part::Clutter => upkeep::with_clutter(scale, &mut card).await,
        }
    }
    card.finish()
}
