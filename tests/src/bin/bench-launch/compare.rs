//! Runs the same work on each contender. Each has a fresh sandbox, and they alternate, so that a
//! machine whose speed drifts affects them alike.

use slipway_tests::bench::Scorecard;

use crate::Scale;
use crate::bare_client::BareClient;
use crate::cluster::{Contender, Network, TestCluster};
use crate::latency::Latency;
use crate::report::show;
use crate::throughput::{complete, launch};

const LARGE_ROUNDS: usize = 9;
const MANY_ROUNDS: usize = 3;

async fn start_both() -> (TestCluster, TestCluster) {
    (
        TestCluster::start(Contender::Slipway).await,
        TestCluster::start(Contender::JobControllerUnthrottled).await,
    )
}

pub async fn large_with_services(scale: Scale, card: &mut Scorecard) {
    let replicas = scale.of(1000);
    let network = Network::PerReplica;
    let bare_client =
        BareClient::tuned(&TestCluster::start(Contender::Bare).await, replicas, network).await;
    let targets =
        (TestCluster::start(Contender::Slipway).await, TestCluster::start(Contender::Bare).await);
    let (mut ours, mut bare) = Default::default();
    for _ in 0..LARGE_ROUNDS {
        launch(&targets.0, replicas, network, &mut ours).await;
        bare_client.launch(&targets.1, &mut bare).await;
    }
    show(card, "A large job, with a Service for each pod", &[("Slipway", &ours), ("floor", &bare)]);
    ours.at_most(card, "times the floor", &bare, 1.2);
}

pub async fn large_on_a_shared_network(scale: Scale, card: &mut Scorecard) {
    let replicas = scale.of(1000);
    let network = Network::Shared;
    let bare_client =
        BareClient::tuned(&TestCluster::start(Contender::Bare).await, replicas, network).await;
    let targets = start_both().await;
    let empty = TestCluster::start(Contender::Bare).await;
    let [mut ours, mut peer, mut bare, mut huge] = Default::default();
    for _ in 0..LARGE_ROUNDS {
        launch(&targets.0, replicas, network, &mut ours).await;
        launch(&targets.1, replicas, network, &mut peer).await;
        bare_client.launch(&empty, &mut bare).await;
    }
    launch(&targets.0, 10 * replicas, network, &mut huge).await;
    let contenders = [("Slipway", &ours), ("floor", &bare), ("peer, lifted", &peer)];
    show(card, "A large job, on a shared network", &contenders);
    card.note(format!("Slipway, ten times the replicas: {huge}"));
    ours.at_most(card, "times the floor, shared", &bare, 1.2);
    ours.at_most(card, "times the lifted peer, shared", &peer, 0.67);
    card.at_most("CPU time for ten times the replicas", huge.cpu() / ours.cpu(), 12.0);
}

pub async fn many_jobs(scale: Scale, card: &mut Scorecard) {
    let targets = start_both().await;
    let [mut ours, mut peer, mut few, mut tenth] = Default::default();
    for _ in 0..MANY_ROUNDS {
        complete(&targets.0, scale.of(100), &mut few).await;
        complete(&targets.1, scale.of(100), &mut tenth).await;
        complete(&targets.0, scale.of(1000), &mut ours).await;
        complete(&targets.1, scale.of(1000), &mut peer).await;
    }
    let tenths = [("Slipway, a tenth", &few), ("peer, lifted, a tenth", &tenth)];
    let contenders = [("Slipway", &ours), ("peer, lifted", &peer), tenths[0], tenths[1]];
    show(card, "Many jobs of two replicas, to their success", &contenders);
    ours.at_most(card, "times the lifted peer, many jobs", &peer, 1.0);
    card.at_most("CPU time for ten times the jobs", ours.cpu() / few.cpu(), 12.0);
}

pub async fn small_jobs(scale: Scale, card: &mut Scorecard) {
    let targets = start_both().await;
    let [ours, peer] = Latency::to_first_pod([&targets.0, &targets.1], scale.of(400)).await;
    card.note(format!("\nA small job, to its first pod: {ours}; peer, lifted: {peer}"));
    for percent in [50, 99] {
        let ratio = ours.at(percent) / peer.at(percent);
        card.at_most(&format!("times the lifted peer, first pod at p{percent}"), ratio, 1.2);
    }
    let lag = Latency::of_events(&targets.0, scale.of(200)).await;
    card.note(format!("From a watch seeing success to its event: {lag}"));
    card.at_most("milliseconds that the event lags, at p99", lag.at(99) * 1e3, 50.0);
    let beside = Latency::beside_a_large_job(&targets.0, scale.of(1000), scale.of(400)).await;
    card.at_most("seconds to a first pod beside a large job, at p99", beside.at(99), 5.0);
}

/// This measures only the controller's rate limit, so small sizes are enough.
pub async fn job_controller_with_defaults(scale: Scale, card: &mut Scorecard) {
    let target = TestCluster::start(Contender::JobControllerDefault).await;
    let [first] = Latency::to_first_pod([&target], scale.of(40)).await;
    let (mut large, mut few) = Default::default();
    launch(&target, scale.of(1000), Network::Shared, &mut large).await;
    complete(&target, scale.of(100), &mut few).await;
    show(card, "The peer as shipped", &[("a large job", &large), ("a tenth of many jobs", &few)]);
    card.note(format!("to a first pod: {first}"));
}

/// For an operator in an existing cluster. Measures only what needs neither its process nor a fake
/// kubelet.
pub async fn other_operator(target: TestCluster, scale: Scale, card: &mut Scorecard) {
    let [first] = Latency::to_first_pod([&target], scale.of(200)).await;
    let replicas = scale.of(1000);
    let network = Network::PerReplica;
    let bare_client = BareClient::tuned(&target, replicas, network).await;
    let (mut theirs, mut bare) = Default::default();
    for _ in 0..3 {
        launch(&target, replicas, network, &mut theirs).await;
        bare_client.launch(&target, &mut bare).await;
    }
    target.remove_namespaces().await;
    card.note(format!("A small job, to its first pod: {first}"));
    show(card, "A large job", &[("the operator", &theirs), ("floor", &bare)]);
    theirs.at_most(card, "times the floor", &bare, 1.2);
}
