//! Stalls, and the log tails that are kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use slipway_resources::kinds::{JobKind, annotation};
use slipway_resources::lifecycle::{EventName, Phase, last_step};

use slipway_resources::training::trainer::TrainerStatus;

use super::world::{World, manifest};
use crate::tails::{self, Run, TailRequest};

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
        self.follow_timers(seconds);
        last_step(&self.record().transitions).unwrap().event
    }

    /// A progress bar is redrawn, which only a listener hears.
    fn redraw(&mut self) {
        if self.memory.listening_since.take().is_some() {
            self.memory.heard_at = Some(self.now);
        }
    }

    /// The pod, attempt and run of each tail that the next pass reads.
    fn tails(&mut self, taken: &mut BTreeMap<String, u32>) -> Vec<(String, u32, Run)> {
        self.requests(taken).into_iter().map(|it| (it.log.pod, it.log.attempt, it.run)).collect()
    }

    fn requests(&mut self, taken: &mut BTreeMap<String, u32>) -> Vec<TailRequest> {
        let plan = self.plan_from(&self.view, &self.pods);
        let pods = Vec::from_iter(self.pods.values().cloned().map(Arc::new));
        tails::wanted(self.job(), &self.record().attempts, &plan.actions, &plan.ended, &pods, taken)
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
    assert_eq!(world.last_event_after(750), EventName::Restarting);
    world.terminate_all();
    world.start_all();
    assert_eq!(Vec::from_iter(world.attempts.iter().map(|it| &*it.reason)), ["Stalled"; 3]);
    assert_eq!(world.last_event_after(599), EventName::Running);
    assert_eq!(world.last_event_after(160), EventName::Failed);
    assert_eq!((&*world.record().reason, world.record().retries), ("Stalled", 1));
    assert!(world.pods.values().all(|pod| pod.halted));
}

#[test]
fn redraws_and_reports_of_progress_are_signs_of_life() {
    let report = |world: &mut World| {
        let seconds = Some(world.now.as_second() as i32);
        let report = TrainerStatus { estimated_remaining_seconds: seconds, ..Default::default() };
        world.memory.record_progress(&report, world.now);
    };
    for (sign, interval) in
        [(World::redraw as fn(&mut World), 590), (World::redraw, 7), (report, 290)]
    {
        let mut world = running("Never", Some("report"));
        for _ in 0..4000 / interval {
            world.follow_timers(interval);
            sign(&mut world);
        }
        assert_eq!(world.record().transitions.len(), 2, "{:#?}", world.record());
        assert_eq!(world.last_event_after(750), EventName::Stalled);
        world.pass_time(1);
        sign(&mut world);
        assert_eq!(world.last_event_after(0), EventName::Running);
    }
}

#[test]
fn time_in_which_a_bar_could_not_be_heard_is_no_silence() {
    let mut world = running("Never", Some("restart"));
    world.follow_timers(700);
    for _ in 0..100 {
        world.memory.record_listening(Err("no".into()), world.now);
        assert_eq!(world.last_event_after(15), EventName::Running);
        assert_eq!(world.record().reason, "LogsUnreadable");
    }
    assert_eq!(world.last_event_after(599), EventName::Running);
    assert_eq!(world.record().reason, "Running");
    assert_eq!(world.last_event_after(1), EventName::Restarting);
}

#[test]
fn of_a_large_job_that_succeeds_only_the_leader_and_eight_workers_are_read() {
    let kind = JobKind::find("kubeflow.org/v1", "JAXJob").unwrap();
    let mut job = manifest(kind, "Never");
    job["spec"]["jaxReplicaSpecs"]["Worker"]["replicas"] = 40.into();
    let mut world = World::new(kind, job);
    world.start_all();
    let (mut taken, mut read) = (BTreeMap::new(), Vec::new());
    for index in (0..40).rev() {
        world.exit(&format!("j-worker-{index}"), 0);
        for _ in 0..3 {
            world.pass_time(3);
            read.extend(world.requests(&mut taken).iter().map(|it| (it.log.index, it.succeeded)));
            world.reconcile();
        }
    }
    assert_eq!(read, Vec::from_iter((0..=8).rev().map(|index| (index, index > 0))));
}

#[test]
fn the_leader_is_followed_to_its_end_whoever_stops_it() {
    let suspend =
        |world: &mut World| world.edit(|job| job["spec"]["runPolicy"]["suspend"] = true.into());
    let stops: [fn(&mut World); 3] =
        [suspend, |world| world.evict("j-worker-0"), |world| world.evict("j-worker-1")];
    for stop in stops {
        let mut world = running("Never", None);
        let mut taken = BTreeMap::new();
        stop(&mut world);
        let followed = world.requests(&mut taken).into_iter();
        let followed = Vec::from_iter(followed.map(|it| (it.log.index, it.grace.is_some())));
        assert_eq!(followed, [(0, true)]);
        world.settle();
        world.terminate_all();
        assert!(world.requests(&mut taken).iter().all(|it| !it.leader));
    }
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
