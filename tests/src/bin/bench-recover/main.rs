//! `cargo xtask bench recover`: how long a PyTorch job on three nodes takes from a fault until every
//! rank trains again, beside the same job's cold start and beside another operator.

mod trial;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use slipway_sandbox::Access;
use slipway_tests::bench::{Flags, Scorecard, is_quick, percentile};
use slipway_tests::{Cluster, Options, Private, fleet};

use self::trial::{Fault, GPUS_PER_NODE, PATIENCE, Times};

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    flags: Flags,
    /// A sandbox with --nodes=3 --gpus=2 --with=pytorch, in which another operator runs PyTorchJobs
    #[arg(long, value_name = "SANDBOX")]
    peer: Option<String>,
    /// Cause only these faults
    #[arg(long, value_delimiter = ',')]
    only: Vec<Fault>,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let peer = match &args.peer {
        Some(name) => Some(Cluster::join(Access::find(name)?).await),
        None => None,
    };
    let own = Private::start_with(Options { gpus: GPUS_PER_NODE, ..fleet(3, &["pytorch"]) }).await;
    // Pulls the images, which a cold start should not include.
    for cluster in [&*own].into_iter().chain(&peer) {
        trial::run(cluster, Fault::DeletedPod).await?;
    }

    let mut card = Scorecard::default();
    for &fault in if args.only.is_empty() { Fault::value_variants() } else { &args.only } {
        // A lost node's time is mostly Kubernetes' own timers, so once is enough.
        let rounds = if is_quick() || fault == Fault::LostNode { 1 } else { 3 };
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            ours.push(trial::run(&own, fault).await?);
            if let Some(peer) = &peer {
                theirs.push(trial::run(peer, fault).await?);
            }
        }
        score(&mut card, fault, &ours, &theirs);
    }
    Ok(card.finish())
}

fn score(card: &mut Scorecard, fault: Fault, ours: &[Times], theirs: &[Times]) {
    let median = |trials: &[Times], time: fn(&Times) -> Duration| {
        percentile(&Vec::from_iter(trials.iter().map(time)), 50).as_secs_f64()
    };
    let recovery = |trials| median(trials, |it| it.recovery.unwrap_or(PATIENCE));
    let name = fault.name();
    for (side, trials) in [("Slipway", ours), ("the peer", theirs)] {
        trials.iter().for_each(|times| card.note(format!("{name}, {side}: {times:.1?}")));
    }
    let start = median(ours, |it| it.cold_start);
    if fault == Fault::LostNode {
        let beyond = recovery(ours) - median(ours, |it| it.node_marked) - start;
        card.at_most(&format!("{name}, seconds beyond its marking and a cold start"), beyond, 20.0);
    } else {
        let starts = (recovery(ours) - median(ours, |it| it.stop)) / start;
        card.at_most(&format!("{name}, less the stop, over the cold start"), starts, 1.25);
    }
    if !theirs.is_empty() {
        let (what, ratio) = (format!("{name}, times the peer"), recovery(ours) / recovery(theirs));
        match fault {
            Fault::DeletedPod => card.at_most(&what, ratio, 1.0),
            _ => card.note(format!("{what}: {ratio:.2}")),
        }
    }
}
