//! How fast jobs start, and at what cost. The report compares Slipway with a bare client that
//! creates the same objects ("floor"), and with Kubernetes' Job controller ("peer"), with its
//! default rate limit ("as shipped") or without ("lifted").

mod bare_client;
mod cluster;
mod compare;
mod latency;
mod report;
mod steady_state;
mod throughput;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use slipway_tests::bench::Scorecard;

use crate::cluster::TestCluster;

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

/// Divides the sizes that the targets name.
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
    let scale = Scale(if args.quick { 20 } else { 1 });
    let mut card = Scorecard::default();
    if let Some(context) = args.context {
        compare::other_operator(TestCluster::in_context(&context).await, scale, &mut card).await;
        return card.finish();
    }
    for part in if args.only.is_empty() { Part::value_variants() } else { &args.only } {
        match part {
            Part::Large => compare::large_with_services(scale, &mut card).await,
            Part::Shared => compare::large_on_a_shared_network(scale, &mut card).await,
            Part::Many => compare::many_jobs(scale, &mut card).await,
            Part::Small => compare::small_jobs(scale, &mut card).await,
            Part::Shipped => compare::job_controller_with_defaults(scale, &mut card).await,
            Part::Running => steady_state::with_running_jobs(scale, &mut card).await,
            Part::Clutter => steady_state::with_unrelated_objects(scale, &mut card).await,
        }
    }
    card.finish()
}
