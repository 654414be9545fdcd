//! The code snapshot's way to history.

use serde_json::json;
use slipway_resources::code;
use slipway_resources::status::CodeState;

use super::{KUBEFLOW, world};
use crate::plan::tests::world::World;

fn with_code(has_code: bool) -> World {
    let mut world = world(KUBEFLOW, "JAXJob", "Never", json!({"ttlSecondsAfterFinished": 0}));
    let annotations = json!({code::DIGEST: code::digest(b""), code::PARTS: "a,b"});
    world.edit(|job| job["metadata"]["annotations"] = annotations);
    world.has_code = has_code;
    world
}

#[test]
fn a_queued_job_sends_its_code_once_even_across_a_failover() {
    let mut world = with_code(false);
    world.set_queue(Some(json!({})));
    world.follow_timers(3);
    assert!(world.record().warnings.is_empty() && world.pods.is_empty());
    world.has_code = true;
    world.follow_timers(3);
    let reads = world.code_reads;
    world.restart_reconciler();
    world.follow_timers(1000);
    assert_eq!((world.record().code, world.code_reads), (Some(CodeState::Stored), reads));
}

#[test]
fn missing_code_is_sought_seldom_and_delays_a_time_to_live_only_while_the_job_is_new() {
    for (runs_for, waits) in [(3, true), (3600, false)] {
        let mut world = with_code(false);
        world.start_all();
        world.follow_timers(runs_for);
        assert_eq!(world.record().warnings.is_empty(), waits);
        world.pods.clone().keys().for_each(|pod| world.exit(pod, 0));
        world.follow_timers(10);
        assert_eq!(world.is_deleted, !waits);
        world.follow_timers(20);
        assert_eq!((world.is_deleted, world.record().code), (true, Some(CodeState::NotKept)));
        assert!(world.code_reads < 30, "{}", world.code_reads);
    }
}
