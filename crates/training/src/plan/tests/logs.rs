//! Stalls, and the log tails that are kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use slipway_resources::kinds::{JobKind, annotation};
use slipway_resources::lifecycle::{EventName, Phase};

use super::world::{World, manifest};
use crate::tails::{self, Run};

fn running(restart: &str, on_stall: Option<&str>) -> World {
    let kind = JobKind::find("kubeflow.org/v1", "JAXJob").unwrap();
    let mut job = manifest(kind, restart);
    job["spec"]["runPolicy"]["backoffLimit"] = 1.into();
    if let Some(action) = on_stall {
        job["metadata"]["annotations"] =
            json!({annotation::STALL_TIMEOUT: "10m", annotation::ON_STALL: action});
    }
    let mut world = World::new(kind, job);
    world.start_all();
    world
}

impl World {
    fn last_event_after(&mut self, seconds: i64) -> EventName {
        self.pass_time(seconds);
        self.settle();
        self.record().transitions.last().unwrap().event
    }

    /// The pod, attempt and run of each tail that the next pass reads.
    fn tails(&mut self, taken: &mut BTreeMap<String, u32>) -> Vec<(String, u32, Run)> {
        let plan = self.plan_from(&self.view, &self.pods);
        let pods = Vec::from_iter(self.pods.values().cloned().map(Arc::new));
        let wanted = tails::wanted(
            self.job(),
            &self.record().attempts,
            &plan.actions,
            &plan.ended,
            &pods,
            taken,
        );
        wanted.into_iter().map(|it| (it.log.pod, it.log.attempt, it.run)).collect()
    }
}

#[test]
fn a_stall_is_reported_once_and_ends_with_the_next_line() {
    let mut world = running("Never", Some("report"));
    assert_eq!(world.last_event_after(500), EventName::Running);
    world.last_output = Ok(world.now);
    assert_eq!(world.last_event_after(599), EventName::Running);
    assert_eq!(world.last_event_after(1), EventName::Stalled);
    let steps = world.record().transitions.len();
    world.last_event_after(6000);
    assert_eq!((world.record().transitions.len(), world.phase()), (steps, Phase::Running));
    world.last_output = Ok(world.now);
    assert_eq!(world.last_event_after(60), EventName::Running);
}

#[test]
fn a_stall_restarts_the_whole_job_until_its_retries_are_used() {
    let mut world = running("Never", Some("restart"));
    assert_eq!(world.last_event_after(600), EventName::Restarting);
    world.terminate_all();
    world.start_all();
    assert_eq!(Vec::from_iter(world.attempts.iter().map(|it| &*it.reason)), ["Stalled"; 3]);
    assert_eq!(world.last_event_after(599), EventName::Running);
    assert_eq!(world.last_event_after(1), EventName::Failed);
    assert_eq!((&*world.record().reason, world.record().retries), ("Stalled", 1));
    assert!(world.pods.values().all(|pod| pod.halted));
}

#[test]
fn logs_that_cannot_be_read_restart_nothing() {
    let mut world = running("Never", Some("restart"));
    world.last_output = Err("no".into());
    assert_eq!(world.last_event_after(6000), EventName::Running);
    assert_eq!(world.record().reason, "LogsUnreadable");
}

#[test]
fn a_failure_and_the_leader_are_read_once_and_again_after_a_failover() {
    let mut world = running("Never", None);
    let mut taken = BTreeMap::new();
    world.edit(|job| job["spec"]["runPolicy"]["cleanPodPolicy"] = "All".into());
    assert_eq!(world.tails(&mut taken), []);
    world.exit("j-worker-2", 1);
    world.now = world.settle().unwrap();
    // The peers' Events are read first.
    world.reconcile();
    let wanted = ["j-worker-0", "j-worker-2"].map(|pod| (pod.to_owned(), 1, Run::Latest));
    assert_eq!(world.tails(&mut taken), wanted);
    assert_eq!(world.tails(&mut taken), []);
    // The status is written, and then the process dies.
    world.reconcile_from(world.view.clone(), &world.pods.clone(), Vec::clear);
    assert_eq!(world.tails(&mut BTreeMap::new()), wanted);
}
