use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use slipway_messages::internal::{Identity, Scope};
use slipway_messages::lineage::BuildRun;

use super::*;
use EventName::{Created, Failed, Restarting, Running, Succeeded};

/// One job's history, as the store would keep it.
#[derive(Clone, Debug, Default, PartialEq)]
struct History {
    record: Option<Record>,
    events: Vec<Event>,
}

impl History {
    fn of<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut history = Self::default();
        reports.into_iter().for_each(|report| history.take(report));
        history
    }

    fn take(&mut self, next: &Report) {
        let known = self.events.iter().map(|event| event.id.clone()).collect();
        if let Some(step) = report(self.record.as_ref(), &known, next) {
            self.record = Some(step.record);
            self.events.extend(step.events);
        }
    }

    fn names(&self) -> Vec<&str> {
        self.events.iter().map(Event::name).collect()
    }

    fn gaps(&self) -> Vec<u32> {
        self.events.iter().map(|event| event.data.missed_transitions.unwrap_or(0)).collect()
    }

    fn job(&self) -> &Job {
        &self.record.as_ref().unwrap().job
    }
}

fn at(second: u32) -> Timestamp {
    Timestamp::from_second(second.into()).unwrap()
}

/// A log numbered from 1, whose steps are a second apart.
fn log(start: u32, events: &[EventName]) -> Vec<Transition> {
    let step = |(number, &event): (u32, &EventName)| {
        let phase = event.as_str().parse().unwrap_or(Phase::Pending);
        Transition { number, ..synthetic_transition(event, phase, at(start + number)) }
    };
    (1..).zip(events).map(step).collect()
}

fn state(version: u64, transitions: &[Transition]) -> Report {
    let object = Identity {
        uid: "u".into(),
        namespace_uid: "first".into(),
        api_version: "kubeflow.org/v1".into(),
        kind: "PyTorchJob".into(),
        ..Identity::default()
    };
    let phase = transitions.last().map(|last| last.phase).unwrap_or_default();
    Report { object, version, phase, transitions: transitions.to_vec(), ..Report::default() }
}

fn gone(report: Report) -> Report {
    Report { deleted_at: Some(at(9999)), ..report }
}

/// The reports of a job that restarts some times and then ends, with a log of `cap` steps.
fn life(restarts: usize, outcome: EventName, cap: usize) -> Vec<Report> {
    let events = [vec![Created, Running], [Restarting, Running].repeat(restarts), vec![outcome]];
    let log = log(0, &events.concat());
    (1..=log.len()).map(|end| state(end as u64, &log[end.saturating_sub(cap)..end])).collect()
}

fn outcomes() -> impl Strategy<Value = EventName> {
    prop::sample::select(&[Succeeded, Failed][..])
}

/// Inconsistent reports: any version, and any log, which may be rebuilt or truncated.
fn arbitrary_report() -> impl Strategy<Value = Report> {
    let events = prop::collection::vec(prop::sample::select(EventName::ALL), 0..6);
    (0..12u64, 0..3u32, events, 0..3usize, prop::bool::weighted(0.1)).prop_map(
        |(version, rebuilt, mut events, cut, deleted)| {
            events.retain(|&event| event != EventName::Deleted);
            let log = log(rebuilt * 100, &events);
            let report = state(version, &log[cut.min(log.len())..]);
            if deleted { gone(report) } else { report }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn order_and_repeats_change_nothing(
        (reports, shuffled) in (0..5usize, outcomes()).prop_flat_map(|(restarts, outcome)| {
            let reports = life(restarts, outcome, usize::MAX);
            (Just(reports.clone()), Just([reports.clone(), reports].concat()).prop_shuffle())
        })
    ) {
        prop_assert_eq!(History::of(&shuffled), History::of(&reports));
    }

    #[test]
    fn every_transition_is_an_event_or_is_counted_as_missed(
        outcome in outcomes(),
        cap in 1..5usize,
        arrives in prop::collection::vec(any::<bool>(), 12),
    ) {
        let reports = life(5, outcome, cap);
        let arrived = reports.iter().zip(arrives.into_iter().chain([true]));
        let history = History::of(arrived.filter_map(|(report, arrives)| arrives.then_some(report)));
        let missed: u32 = history.gaps().iter().sum();
        prop_assert_eq!(history.events.len() + missed as usize, reports.len());
        prop_assert_eq!(history.names().pop(), Some(outcome.as_str()));
    }

    #[test]
    fn the_guarantees_hold_for_any_reports(reports in prop::collection::vec(arbitrary_report(), 1..12)) {
        let history = History::of(&reports);
        let names = history.names();
        let count = |wanted: &[&str]| names.iter().filter(|name| wanted.contains(name)).count();
        let sequences: Vec<_> = history.events.iter().map(|event| event.data.sequence).collect();
        let ids: HashSet<_> = history.events.iter().map(|event| &event.id).collect();
        let phase = history.job().phase;

        prop_assert_eq!(sequences, Vec::from_iter(1..=names.len() as u32));
        prop_assert_eq!(ids.len(), names.len());
        prop_assert_eq!((names[0], count(&["created"])), ("created", 1));
        prop_assert_eq!(count(&["succeeded"]), usize::from(phase == Phase::Succeeded));
        prop_assert_eq!(count(&["failed"]), usize::from(phase == Phase::Failed));
        let deleted = reports.iter().any(|report| report.deleted_at.is_some());
        let place = names.iter().position(|&name| name == "deleted");
        prop_assert_eq!(place, deleted.then_some(names.len() - 1));
        prop_assert_eq!(&History::of(reports.iter().chain(&reports)), &history);
    }
}

#[test]
fn a_gap_is_marked_on_the_event_after_it() {
    let reports = life(3, Succeeded, 2);
    let history = History::of([&reports[1], &reports[8]]);
    assert_eq!(history.names(), ["created", "running", "running", "succeeded"]);
    assert_eq!(history.gaps(), [0, 0, 5, 0]);
}

#[test]
fn an_old_step_that_the_log_keeps_is_no_gap() {
    let log = log(0, &[Created, Running, Restarting, Running, Restarting, Running]);
    let kept = [log[2].clone(), log[5].clone()];
    assert_eq!(History::of(&[state(1, &log[..5]), state(2, &kept)]).gaps(), [0; 6]);
}

#[test]
fn a_rebuilt_log_goes_on_with_no_second_created() {
    let before = state(1, &log(0, &[Created, Running, Restarting]));
    let after = state(2, &log(100, &[Created, Running, Succeeded]));
    let history = History::of([&before, &after]);
    assert_eq!(history.names(), ["created", "running", "restarting", "running", "succeeded"]);
    assert_eq!(history.gaps(), [0; 5]);
}

#[test]
fn only_training_jobs_end_once() {
    let log = log(0, &[Created, Failed, Running, Succeeded]);
    let mut reports = [state(1, &log[..2]), state(2, &log)];
    assert_eq!(History::of(&reports).names(), ["created", "failed"]);
    reports.iter_mut().for_each(|report| report.object.kind = "BentoRequest".into());
    assert_eq!(History::of(&reports).names(), ["created", "failed", "running", "succeeded"]);
}

#[test]
fn each_success_of_a_build_carries_the_image_of_its_own_run() {
    let log = log(0, &[Created, Running, Succeeded, Running, Failed, Running, Succeeded]);
    let run = |step: usize, image: Option<&str>| BuildRun {
        phase: log[step].phase,
        finished_at: log[step].time,
        image: image.map(Into::into),
        ..BuildRun::default()
    };
    let mut report = state(1, &log);
    report.object.kind = "BentoRequest".into();
    report.runs = vec![run(2, Some("one")), run(4, None), run(6, Some("two"))];
    let events = History::of([&report]).events;
    let images = events.iter().filter_map(|it| Some((it.data.sequence, it.data.image.as_deref()?)));
    assert_eq!(Vec::from_iter(images), [(3, "one"), (7, "two")]);
}

#[test]
fn work_under_no_queue_is_starting_from_its_grant_however_many_reports_arrive() {
    let mut log = log(0, &[Created, Running, Succeeded]);
    (log[1].time, log[2].time) = (at(30), at(100));
    let grant = json!({"grant": {"number": 1, "pods": {}, "since": at(10)}});
    let granted =
        |report| Report { claim: serde_json::from_value(grant.clone()).unwrap(), ..report };
    let starting = Report { phase: Phase::Starting, ..granted(state(1, &log[..1])) };
    let ended = granted(state(2, &log));
    let split = |reports: &[&Report]| {
        let clock = History::of(reports.iter().copied()).record.unwrap().clock.unwrap();
        let split = clock.split_at(at(500));
        (split.starting_seconds, split.running_seconds)
    };
    assert_eq!(split(&[&starting]), (490.0, 0.0));
    assert_eq!([split(&[&starting, &ended]), split(&[&ended])], [(20.0, 70.0); 2]);
}

#[test]
fn a_job_that_an_earlier_release_stored_gets_no_split_of_its_time() {
    let reports = life(1, Succeeded, 9);
    let mut history = History::of(&reports[..2]);
    history.record.as_mut().unwrap().clock = None;
    history.take(&reports[4]);
    assert_eq!(history.record.unwrap().clock, None);
}

#[test]
fn an_outcome_that_the_log_lost_is_still_announced() {
    let history = History::of(&[Report { phase: Phase::Failed, ..state(1, &[]) }]);
    assert_eq!(history.names(), ["created", "failed"]);
}

#[test]
fn deletion_counts_at_any_version_and_keeps_an_outcome() {
    let reports = life(0, Succeeded, 9);
    let stale = gone(reports[0].clone());
    assert_eq!(History::of([&reports[1], &stale]).job().phase, Phase::Deleted);
    assert_eq!(History::of([&reports[2], &stale]).job().phase, Phase::Succeeded);
}

#[test]
fn history_stays_with_the_first_namespace() {
    let mut later = state(2, &[]);
    later.object.namespace_uid = "second".into();
    assert_eq!(History::of([&state(1, &[]), &later]).record.unwrap().namespace_uid, "first");
}

fn inventory(version: u64) -> Inventory {
    Inventory {
        cluster: String::new(),
        api_version: "kubeflow.org/v1".into(),
        kind: "PyTorchJob".into(),
        scope: Some(Scope::Cluster),
        version,
        time: at(50),
        after: None,
        through: None,
        uids: Vec::new(),
    }
}

#[test]
fn an_inventory_proves_nothing_about_a_newer_job() {
    let record = History::of(&[state(10, &[])]).record.unwrap();
    assert_eq!(missing_from_inventory(&record, &inventory(9)), None);
    let step = missing_from_inventory(&record, &inventory(10)).unwrap();
    assert_eq!((step.record.job.deleted_at, step.events[0].name()), (Some(at(50)), "deleted"));
    assert_eq!(missing_from_inventory(&step.record, &inventory(11)), None);
}

/// The history of a job that an inventory lacked after this report.
fn lost(last: &Report, version: Option<u64>) -> History {
    let mut history = History::of([last]);
    let step = missing_from_inventory(history.record.as_ref().unwrap(), &inventory(100)).unwrap();
    history.record = Some(Record { missing: Some(Missing { version }), ..step.record });
    history.events.extend(step.events);
    history
}

#[test]
fn a_job_that_is_found_again_goes_on_to_its_outcome() {
    let mut log = log(0, &[Created, Running, Succeeded]);
    log[2].time = at(72);
    for (inventory, proof) in [(None, 2), (Some(100), 101)] {
        let mut history = lost(&state(2, &log[..2]), inventory);
        history.take(&state(proof - 1, &log[..2]));
        assert_eq!(history.job().phase, Phase::Deleted, "a late report is no sign of life");
        history.take(&state(proof, &log[..2]));
        assert_eq!((history.job().phase, history.job().deleted_at), (Phase::Running, None));
        history.take(&gone(state(200, &log)));
        history.take(&state(300, &log));
        let expected = ["created", "running", "deleted", "found", "succeeded", "deleted"];
        assert_eq!(history.names(), expected);
        assert_eq!(HashSet::<_>::from_iter(history.events.iter().map(|it| &it.id)).len(), 6);
        assert_eq!(history.record.unwrap().run_time.seconds, 70.0);
    }
}

#[test]
fn a_finished_job_that_is_found_again_has_no_second_outcome() {
    let ended = state(2, &log(0, &[Created, Failed]));
    let mut history = lost(&ended, None);
    history.take(&ended);
    assert_eq!(history.names(), ["created", "failed", "deleted", "found"]);
    assert_eq!((history.job().phase, history.job().deleted_at), (Phase::Failed, None));
}

#[test]
fn the_deletion_of_a_row_of_any_size_is_a_small_event_with_a_mark() {
    let mut record = History::of(&[state(1, &[])]).record.unwrap();
    record.job.labels = (0..4000).map(|n| (format!("key-{n}"), "v".repeat(110))).collect();
    let event = missing_from_inventory(&record, &inventory(1)).unwrap().events.remove(0);
    assert!(serde_json::to_vec(&event).unwrap().len() < 64 * 1024);
    assert!(event.data.labels.contains_key(slipway_messages::bounds::TRUNCATED));
}

#[test]
fn a_damaged_report_is_unreadable_or_leaves_the_sequence_whole() {
    let log = log(0, &[Created, Running, Restarting, Running, Failed]);
    let (first, last) = (state(1, &log[..2]), state(3, &log));
    let between = [state(2, &log[..4]), gone(last.clone())].map(|it| json!(it));
    slipway_fuzz::values(&between, |message| {
        let Ok(damaged) = serde_json::from_value::<Report>(message.clone()) else { return false };
        let history = History::of([&first, &damaged, &last]);
        assert!(history.events.iter().zip(1..).all(|(event, n)| event.data.sequence == n));
        let names = history.names();
        assert!(names.iter().rev().skip(1).all(|name| *name != "deleted"), "{names:?}");
        true
    });
}
