//! How fast jobs start, and at what cost, beside a bare client and Kubernetes' Job controller.

mod floor;
mod latency;
mod report;
mod stage;
mod throughput;
mod upkeep;

use std::process::ExitCode;

use clap::Parser;
use slipway_tests::bench::Scorecard;

use crate::latency::Latency;
use crate::report::Samples;
use crate::stage::{Network, Side, Stage};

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
    match args.context {
        Some(context) => foreign(Stage::in_context(&context).await, scale, &mut card).await,
        None => compare(scale, &mut card).await,
    }
    card.finish()
}

/// Each side has the machine to itself, on a sandbox of its own, and does the same work in turn.
async fn compare(scale: Scale, card: &mut Scorecard) {
    let (large, rounds) = (scale.of(1000), 3);
    let peer = Stage::start(Side::PeerLifted).await;
    let peer_idle = upkeep::settled_memory(&peer).await;
    let peer_first = Latency::to_first_pod(&peer, scale.of(200)).await;
    let peer_large = throughput::launches(&peer, large, Network::Shared, rounds).await;
    let peer_many = throughput::completions(&peer, scale.of(1000)).await;
    drop(peer);

    // Its rate limit is all that this measures, so a tenth of the many jobs is enough.
    let shipped = Stage::start(Side::PeerShipped).await;
    let shipped_first = Latency::to_first_pod(&shipped, scale.of(40)).await;
    let shipped_large = throughput::launches(&shipped, large, Network::Shared, 1).await;
    let shipped_few = throughput::completions(&shipped, scale.of(100)).await;
    drop(shipped);

    let bare = Stage::start(Side::Nobody).await;
    let floor_own = floor::launches(&bare, large, Network::PerReplica, rounds).await;
    let floor_shared = floor::launches(&bare, large, Network::Shared, rounds).await;
    drop(bare);

    let ours = Stage::start(Side::Slipway).await;
    let idle = upkeep::settled_memory(&ours).await;
    let first = Latency::to_first_pod(&ours, scale.of(200)).await;
    let shared = throughput::launches(&ours, large, Network::Shared, rounds).await;
    let many = throughput::completions(&ours, scale.of(1000)).await;
    let few = throughput::completions(&ours, scale.of(100)).await;
    let own = throughput::launches(&ours, large, Network::PerReplica, rounds).await;
    let event_lag = Latency::of_events(&ours, scale.of(200)).await;
    let beside = Latency::beside_a_large_job(&ours, large, scale.of(400)).await;
    drop(ours);

    let show = |card: &Scorecard, title: &str, sides: &[(&str, &Samples)]| {
        card.note(format!("\n{title}"));
        sides.iter().for_each(|(side, samples)| card.note(format!("{side}: {samples}")));
    };
    show(
        card,
        "A large job, with a Service for each pod",
        &[("Slipway", &own), ("floor", &floor_own)],
    );
    own.at_most(card, "times the floor", &floor_own, 1.2);
    let peers = [("peer, lifted", &peer_large), ("peer, as shipped", &shipped_large)];
    let sides = [("Slipway", &shared), ("floor", &floor_shared), peers[0], peers[1]];
    show(card, "A large job, on a shared network", &sides);
    shared.at_most(card, "times the floor, shared", &floor_shared, 1.2);
    shared.at_most(card, "times the lifted peer, shared", &peer_large, 0.67);
    let tenths = [("Slipway, a tenth", &few), ("peer as shipped, a tenth", &shipped_few)];
    let sides = [("Slipway", &many), ("peer, lifted", &peer_many), tenths[0], tenths[1]];
    show(card, "Many jobs of two replicas, to their success", &sides);
    many.at_most(card, "times the lifted peer, many jobs", &peer_many, 1.0);
    card.at_most("CPU time for ten times the jobs", many.cpu() / few.cpu(), 12.0);

    card.note("\nA small job, to its first pod");
    card.note(format!("Slipway: {first}; peer, lifted: {peer_first}; as shipped: {shipped_first}"));
    for percent in [50, 99] {
        let ratio = first.at(percent) / peer_first.at(percent);
        card.at_most(&format!("times the lifted peer, first pod at p{percent}"), ratio, 1.2);
    }
    card.at_most("seconds to a first pod beside a large job, at p99", beside.at(99), 5.0);
    card.note(format!("\nFrom a watch seeing success to its event: {event_lag}"));
    card.at_most("milliseconds that the event lags, at p99", event_lag.at(99) * 1e3, 50.0);

    card.note(format!("\nIdle memory: Slipway {idle:.0} MiB, peer {peer_idle:.0} MiB"));
    card.at_most("times the peer's idle memory", idle / peer_idle, 0.67);
    upkeep::with_running_jobs(scale, card).await;
    upkeep::with_a_huge_job(scale, shared.cpu(), card).await;
    upkeep::with_clutter(scale, card).await;
}

/// Only what needs neither the operator's process nor a stand-in for the kubelet.
async fn foreign(stage: Stage, scale: Scale, card: &mut Scorecard) {
    let first = Latency::to_first_pod(&stage, scale.of(200)).await;
    let theirs = throughput::launches(&stage, scale.of(1000), Network::PerReplica, 3).await;
    let floor = floor::launches(&stage, scale.of(1000), Network::PerReplica, 3).await;
    stage.remove_namespaces().await;
    card.note(format!("A small job, to its first pod: {first}"));
    card.note(format!("A large job: {theirs}; floor: {floor}"));
    theirs.at_most(card, "times the floor", &floor, 1.2);
}
