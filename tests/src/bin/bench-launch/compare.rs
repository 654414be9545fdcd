//! Runs the same work on each contender. Each has a sandbox of its own, and they take turns, so that
//! a machine whose speed drifts affects them alike.

use std::time::Duration;

use slipway_tests::bench::Scorecard;

use crate::bare_client::BareClient;
use crate::cluster::{Contender, TestCluster, Variant};
use crate::latency::{GAP, Latency};
use crate::report::{Samples, show};
use crate::throughput::{complete, launch};
use crate::{Peers, Scale};

const LARGE_ROUNDS: usize = 7;
const MANY_ROUNDS: usize = 3;
/// Lets a rate limit refill between small jobs.
const GAP_AS_SHIPPED: Duration = Duration::from_millis(700);

async fn floor(replicas: usize, variant: Variant) -> (BareClient, TestCluster) {
    let tuned =
        BareClient::tuned(&TestCluster::start(Contender::Bare).await, replicas, variant).await;
    (tuned, TestCluster::start(Contender::Bare).await)
}

pub async fn large_job(scale: Scale, peers: &Peers, card: &mut Scorecard) {
    let replicas = scale.of(1000);
    let (bare_client, empty) = floor(replicas, Variant::Plain).await;
    let slipway = TestCluster::start(Contender::Slipway).await;
    let [mut ours, mut bare, mut lifted, mut shipped] = Default::default();
    for _ in 0..LARGE_ROUNDS {
        launch(&slipway, replicas, Variant::Plain, &mut ours).await;
        bare_client.launch(&empty, &mut bare).await;
        if let Some(peer) = &peers.lifted {
            launch(peer, replicas, Variant::Plain, &mut lifted).await;
        }
    }
    if let Some(peer) = &peers.shipped {
        launch(peer, replicas, Variant::Plain, &mut shipped).await;
    }
    let all = [("Slipway", &ours), ("floor", &bare), ("lifted", &lifted), ("as shipped", &shipped)];
    show(card, "A large job, with a Service for each pod", &all);
    ours.compare(card, "times the floor", &bare, Some(1.2));
    ours.compare(card, "times the lifted peer", &lifted, Some(0.5));
}

pub async fn large_on_a_shared_network(scale: Scale, card: &mut Scorecard) {
    let replicas = scale.of(1000);
    let variant = Variant::SharedNetwork;
    let (bare_client, empty) = floor(replicas, variant).await;
    let slipway = TestCluster::start(Contender::Slipway).await;
    let [mut ours, mut bare, mut huge] = Default::default();
    for _ in 0..LARGE_ROUNDS {
        launch(&slipway, replicas, variant, &mut ours).await;
        bare_client.launch(&empty, &mut bare).await;
    }
    launch(&slipway, 10 * replicas, variant, &mut huge).await;
    let all = [("Slipway", &ours), ("floor", &bare), ("Slipway, ten times the replicas", &huge)];
    show(card, "A large job, on a shared network", &all);
    ours.compare(card, "times the floor, shared", &bare, None);
    card.at_most("CPU time for ten times the replicas", huge.cpu() / ours.cpu(), 12.0);
}

pub async fn queued_jobs(scale: Scale, peers: &Peers, card: &mut Scorecard) {
    let slipway = TestCluster::start(Contender::Slipway).await;
    let [mut ours, mut lifted, mut few, mut shipped]: [Samples; 4] = Default::default();
    // As shipped, a peer shows only its rate limit, for which a tenth of the jobs is enough.
    complete(&slipway, scale.of(100), Variant::Queued, &mut few).await;
    if let Some(peer) = &peers.shipped {
        complete(peer, scale.of(100), Variant::Queued, &mut shipped).await;
    }
    for _ in 0..MANY_ROUNDS {
        complete(&slipway, scale.of(1000), Variant::Queued, &mut ours).await;
        if let Some(peer) = &peers.lifted {
            complete(peer, scale.of(1000), Variant::Queued, &mut lifted).await;
        }
    }
    let tenths = [("Slipway, a tenth", &few), ("as shipped, a tenth", &shipped)];
    let all = [("Slipway", &ours), ("lifted", &lifted), tenths[0], tenths[1]];
    show(card, "Many jobs of two replicas, through a queue to their success", &all);
    ours.compare(card, "times the lifted peer, queued", &lifted, Some(0.5));
    card.at_most("CPU time for ten times the jobs", ours.cpu() / few.cpu(), 12.0);
}

pub async fn unqueued_jobs(scale: Scale, card: &mut Scorecard) {
    let slipway = TestCluster::start(Contender::Slipway).await;
    let kubernetes = TestCluster::start(Contender::JobController).await;
    let [mut ours, mut theirs, mut shared] = Default::default();
    for _ in 0..MANY_ROUNDS {
        complete(&slipway, scale.of(1000), Variant::Plain, &mut ours).await;
        complete(&kubernetes, scale.of(1000), Variant::Plain, &mut theirs).await;
    }
    complete(&slipway, scale.of(1000), Variant::SharedNetwork, &mut shared).await;
    let all = [("Slipway", &ours), ("Job controller", &theirs), ("Slipway, shared", &shared)];
    show(card, "Many jobs of two replicas, under no queue", &all);
    ours.compare(card, "times the lifted Job controller", &theirs, Some(1.0));
}

pub async fn small_jobs(scale: Scale, peers: &Peers, card: &mut Scorecard) {
    let slipway = &TestCluster::start(Contender::Slipway).await;
    let targets = Vec::from_iter([slipway].into_iter().chain(&peers.lifted));
    let waits = Latency::to_first_pod(&targets, scale.of(400), GAP).await;
    card.note(format!("\nA small job, to its first pod: {}", waits[0]));
    if let [ours, lifted] = &waits[..] {
        card.note(format!("lifted: {lifted}"));
        for percent in [50, 99] {
            let ratio = ours.at(percent) / lifted.at(percent);
            card.at_most(&format!("times the lifted peer, first pod at p{percent}"), ratio, 1.0);
        }
    }
    if let Some(peer) = &peers.shipped {
        let waits = Latency::to_first_pod(&[slipway, peer], scale.of(40), GAP_AS_SHIPPED).await;
        card.note(format!("With longer gaps: {}; as shipped: {}", waits[0], waits[1]));
    }
    let lag = Latency::of_events(slipway, scale.of(200)).await;
    card.note(format!("From a watch seeing success to its event: {lag}"));
    card.at_most("milliseconds that the event lags, at p99", lag.at(99) * 1e3, 50.0);
    let beside = Latency::beside_a_large_job(slipway, scale.of(1000), scale.of(400)).await;
    card.at_most("seconds to a first pod beside a large job, at p99", beside.at(99), 5.0);
}

/// For an operator in an existing cluster. Measures only what needs neither its process nor a fake
/// kubelet.
pub async fn other_operator(target: TestCluster, scale: Scale, card: &mut Scorecard) {
    let first = Latency::to_first_pod(&[&target], scale.of(200), GAP).await;
    let replicas = scale.of(1000);
    let bare_client = BareClient::tuned(&target, replicas, Variant::Plain).await;
    let (mut theirs, mut bare) = Default::default();
    for _ in 0..3 {
        launch(&target, replicas, Variant::Plain, &mut theirs).await;
        bare_client.launch(&target, &mut bare).await;
    }
    target.remove_namespaces().await;
    card.note(format!("A small job, to its first pod: {}", first[0]));
    show(card, "A large job", &[("the operator", &theirs), ("floor", &bare)]);
    theirs.compare(card, "times the floor", &bare, Some(1.2));
}
