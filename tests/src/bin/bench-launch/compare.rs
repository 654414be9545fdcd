//! The same work on every side. Each side has a fresh sandbox, and they take turns, so that a
//! machine whose pace drifts slows them all alike.

use slipway_tests::bench::Scorecard;

use crate::Scale;
use crate::floor::Floor;
use crate::latency::Latency;
use crate::report::show;
use crate::stage::{Network, Side, Stage};
use crate::throughput::{complete, launch};

const LARGE_ROUNDS: usize = 9;
const MANY_ROUNDS: usize = 3;

async fn rivals() -> (Stage, Stage) {
    (Stage::start(Side::Slipway).await, Stage::start(Side::PeerLifted).await)
}

pub async fn large_with_services(scale: Scale, card: &mut Scorecard) {
    let (replicas, network) = (scale.of(1000), Network::PerReplica);
    let floor = Floor::tuned(&Stage::start(Side::Bare).await, replicas, network).await;
    let stages = (Stage::start(Side::Slipway).await, Stage::start(Side::Bare).await);
    let (mut ours, mut bare) = Default::default();
    for _ in 0..LARGE_ROUNDS {
        launch(&stages.0, replicas, network, &mut ours).await;
        floor.launch(&stages.1, &mut bare).await;
    }
    show(card, "A large job, with a Service for each pod", &[("Slipway", &ours), ("floor", &bare)]);
    ours.at_most(card, "times the floor", &bare, 1.2);
}

pub async fn large_on_a_shared_network(scale: Scale, card: &mut Scorecard) {
    let (replicas, network) = (scale.of(1000), Network::Shared);
    let floor = Floor::tuned(&Stage::start(Side::Bare).await, replicas, network).await;
    let (stages, empty) = (rivals().await, Stage::start(Side::Bare).await);
    let [mut ours, mut peer, mut bare, mut huge] = Default::default();
    for _ in 0..LARGE_ROUNDS {
        launch(&stages.0, replicas, network, &mut ours).await;
        launch(&stages.1, replicas, network, &mut peer).await;
        floor.launch(&empty, &mut bare).await;
    }
    launch(&stages.0, 10 * replicas, network, &mut huge).await;
    let sides = [("Slipway", &ours), ("floor", &bare), ("peer, lifted", &peer)];
    show(card, "A large job, on a shared network", &sides);
    card.note(format!("Slipway, ten times the replicas: {huge}"));
    ours.at_most(card, "times the floor, shared", &bare, 1.2);
    ours.at_most(card, "times the lifted peer, shared", &peer, 0.67);
    card.at_most("CPU time for ten times the replicas", huge.cpu() / ours.cpu(), 12.0);
}

pub async fn many_jobs(scale: Scale, card: &mut Scorecard) {
    let stages = rivals().await;
    let [mut ours, mut peer, mut few, mut tenth] = Default::default();
    for _ in 0..MANY_ROUNDS {
        complete(&stages.0, scale.of(100), &mut few).await;
        complete(&stages.1, scale.of(100), &mut tenth).await;
        complete(&stages.0, scale.of(1000), &mut ours).await;
        complete(&stages.1, scale.of(1000), &mut peer).await;
    }
    let tenths = [("Slipway, a tenth", &few), ("peer, lifted, a tenth", &tenth)];
    let sides = [("Slipway", &ours), ("peer, lifted", &peer), tenths[0], tenths[1]];
    show(card, "Many jobs of two replicas, to their success", &sides);
    ours.at_most(card, "times the lifted peer, many jobs", &peer, 1.0);
    card.at_most("CPU time for ten times the jobs", ours.cpu() / few.cpu(), 12.0);
}

pub async fn small_jobs(scale: Scale, card: &mut Scorecard) {
    let stages = rivals().await;
    let [ours, peer] = Latency::to_first_pod([&stages.0, &stages.1], scale.of(400)).await;
    card.note(format!("\nA small job, to its first pod: {ours}; peer, lifted: {peer}"));
    for percent in [50, 99] {
        let ratio = ours.at(percent) / peer.at(percent);
        card.at_most(&format!("times the lifted peer, first pod at p{percent}"), ratio, 1.2);
    }
    let lag = Latency::of_events(&stages.0, scale.of(200)).await;
    card.note(format!("From a watch seeing success to its event: {lag}"));
    card.at_most("milliseconds that the event lags, at p99", lag.at(99) * 1e3, 50.0);
    let beside = Latency::beside_a_large_job(&stages.0, scale.of(1000), scale.of(400)).await;
    card.at_most("seconds to a first pod beside a large job, at p99", beside.at(99), 5.0);
}

/// Its rate limit is all that this measures, so a little of each work is enough.
pub async fn peer_as_shipped(scale: Scale, card: &mut Scorecard) {
    let stage = Stage::start(Side::PeerShipped).await;
    let [first] = Latency::to_first_pod([&stage], scale.of(40)).await;
    let (mut large, mut few) = Default::default();
    launch(&stage, scale.of(1000), Network::Shared, &mut large).await;
    complete(&stage, scale.of(100), &mut few).await;
    show(card, "The peer as shipped", &[("a large job", &large), ("a tenth of many jobs", &few)]);
    card.note(format!("to a first pod: {first}"));
}

/// Only what needs neither the operator's process nor a stand-in for the kubelet.
pub async fn foreign(stage: Stage, scale: Scale, card: &mut Scorecard) {
    let [first] = Latency::to_first_pod([&stage], scale.of(200)).await;
    let (replicas, network) = (scale.of(1000), Network::PerReplica);
    let floor = Floor::tuned(&stage, replicas, network).await;
    let (mut theirs, mut bare) = Default::default();
    for _ in 0..3 {
        launch(&stage, replicas, network, &mut theirs).await;
        floor.launch(&stage, &mut bare).await;
    }
    stage.remove_namespaces().await;
    card.note(format!("A small job, to its first pod: {first}"));
    show(card, "A large job", &[("the operator", &theirs), ("floor", &bare)]);
    theirs.at_most(card, "times the floor", &bare, 1.2);
}
