//! One tenant stores extreme objects, and every other tenant's work goes on.

mod bystander;
mod checks;
mod generator;
mod node;
mod services;
mod slow;

use slipway_tests::extreme::{ExtremeTenant, name};
use slipway_tests::{Private, RawApi, Shape};

use self::bystander::Bystander;
use self::checks::Checks;
use self::services::Services;

/// Without those that would act on the absence of real nodes.
const CONTROLLERS: &str = "--controllers=namespace,garbagecollector,resourcequota";

/// `SLIPWAY_TEST_SEEDS` is a count of seeds, or a range such as `7..8`.
fn seeds(default: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(wanted) = std::env::var("SLIPWAY_TEST_SEEDS") else { return default };
    let (from, to) = wanted.split_once("..").unwrap_or(("0", &wanted));
    from.parse().unwrap()..to.parse().unwrap()
}

/// Prints the seed and the mutations if the test fails.
struct Witness(ExtremeTenant);

impl Drop for Witness {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}

/// Each round stores one specimen of every kind.
async fn survives(seed: u64, rounds: usize) {
    let started = std::time::Instant::now();
    let step = |what: &str| println!("seed {seed}, {:.0?}: {what}", started.elapsed());
    let cluster = Private::start(Shape::ApiOnly).await;
    let rate = ["--kube-api-qps=500", "--kube-api-burst=1000"];
    cluster.sandbox.controller_manager(&[CONTROLLERS, rate[0], rate[1]]).unwrap();
    let mut services = Services::start(&cluster, &[]).await;
    let _node = node::start(&cluster);
    let mut bystander = Bystander::move_in(&cluster).await;

    step("the objects arrive by the services' watches, with no webhook in their way");
    let api = RawApi(cluster.client.clone());
    let mut witness = Witness(ExtremeTenant::new(&api, seed, "extreme").await.unwrap());
    witness.0.create_known().await.unwrap();
    for _ in 0..rounds {
        witness.0.create_one_of_each().await.unwrap();
    }
    let extremes = &witness.0;
    let checks = Checks::new(&cluster, extremes);
    checks.most_were_stored(rounds);
    bystander.works().await;
    checks.succeeds(name::HEAVY_LABELS).await;

    step("every service starts again, and meets them in its lists");
    services.restart_with_webhook(&cluster).await;
    bystander.works().await;

    step("each says what became of it");
    checks.each_speaks().await;
    checks.history_has_each().await;
    checks.the_deep_are_set_aside(&services).await;
    checks.labels_are_cut_with_a_mark().await;
    step("the lists and the webhook work");
    checks.lists_work().await;
    checks.the_webhook_answers().await;

    step("they are deleted");
    checks.all_can_be_deleted().await;
    bystander.works().await;
    bystander.the_stream_is_whole(&checks.cluster.server()).await;
    services.are_sound(&[&extremes.tenant.canary, bystander::CANARY]).await;
    step("done");
}

#[tokio::test]
async fn extreme_objects_stop_no_other_work_say_what_became_of_them_and_can_be_deleted() {
    for seed in seeds(0..1) {
        survives(seed, 1).await;
    }
}
