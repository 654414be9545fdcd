//! How fast jobs start, and at what cost. The report compares Slipway with a bare client that
//! creates the same objects ("floor"), with Kubernetes' Job controller, and with other operators of
//! Kubeflow's JAXJobs, which have their default rate limits ("as shipped") or none ("lifted").

mod bare_client;
mod cluster;
mod compare;
mod latency;
mod queue;
mod report;
mod steady_state;
mod throughput;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use futures::future::OptionFuture;
use slipway_tests::bench::{Flags, Scorecard, is_quick};

use crate::cluster::{Peer, TestCluster};

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    flags: Flags,
    /// A sandbox in which other operators run with their limits lifted, and their process ids
    #[arg(long, value_name = "SANDBOX=PID,…")]
    peer: Option<Peer>,
    /// The same, with their default limits
    #[arg(long, value_name = "SANDBOX=PID,…")]
    shipped_peer: Option<Peer>,
    /// Measure the operator of Kubeflow's JAXJobs in this kubeconfig context, and nothing else
    #[arg(long, conflicts_with_all = ["peer", "shipped_peer", "only"])]
    context: Option<String>,
    /// Measure only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Large,
    Shared,
    /// A peer needs Kueue
    Queued,
    Many,
    Small,
    /// A peer needs Kueue
    Running,
    Clutter,
}

pub struct Peers {
    pub lifted: Option<TestCluster>,
    pub shipped: Option<TestCluster>,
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
    let scale = Scale(if is_quick() { 20 } else { 1 });
    let mut card = Scorecard::default();
    if let Some(context) = args.context {
        compare::other_operator(TestCluster::in_context(&context).await, scale, &mut card).await;
        return card.finish();
    }
    let peers = &Peers {
        lifted: OptionFuture::from(args.peer.as_ref().map(TestCluster::join)).await,
        shipped: OptionFuture::from(args.shipped_peer.as_ref().map(TestCluster::join)).await,
    };
    for part in if args.only.is_empty() { Part::value_variants() } else { &args.only } {
        match part {
            Part::Large => compare::large_job(scale, peers, &mut card).await,
            Part::Shared => compare::large_on_a_shared_network(scale, &mut card).await,
            Part::Queued => compare::queued_jobs(scale, peers, &mut card).await,
            Part::Many => compare::unqueued_jobs(scale, &mut card).await,
            Part::Small => compare::small_jobs(scale, peers, &mut card).await,
            Part::Running => steady_state::with_running_jobs(scale, peers, &mut card).await,
            Part::Clutter => steady_state::with_unrelated_objects(scale, &mut card).await,
        }
    }
    card.finish()
}
