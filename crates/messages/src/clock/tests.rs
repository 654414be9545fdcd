use EventName::*;
use slipway_resources::failure::CauseCategory;

use super::*;
use crate::run_time::RunTime;

const TIMEOUT: SignedDuration = SignedDuration::from_secs(30);

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn step(second: i64, event: EventName) -> Transition {
    let phase = match event {
        Admitted | Resumed => Phase::Starting,
        Preempted => Phase::Queued,
        Stalled => Phase::Running,
        other => other.as_str().parse().unwrap_or_default(),
    };
    let (reason, message) = Default::default();
    Transition { number: 0, event, phase, reason, message, time: at(second) }
}

fn fold(steps: &[Transition]) -> (Clock, Vec<Span>) {
    let mut clock = Clock::default();
    let spans = steps.iter().filter_map(|step| clock.step(step, None, TIMEOUT)).collect();
    (clock, spans)
}

/// Each span as its start, its end and its cause.
fn told(steps: &[Transition]) -> String {
    let tell = |Span { state, start, end }: &Span| {
        let cause = state.cause.as_deref().unwrap_or("ran");
        format!("{}-{} {cause}", start.as_second(), end.as_second())
    };
    Vec::from_iter(fold(steps).1.iter().map(tell)).join(", ")
}

fn steps(life: &[(i64, EventName)]) -> Vec<Transition> {
    life.iter().map(|&(second, event)| step(second, event)).collect()
}

#[test]
fn waiting_in_a_queue_or_suspended_is_in_no_span() {
    let life = [
        (0, Created),
        (1, Queued),
        (10, Admitted),
        (15, Running),
        (20, Suspended),
        (50, Resumed),
        (52, Running),
        (60, Succeeded),
        (99, Deleted),
    ];
    assert_eq!(told(&steps(&life)), "10-15 Starting, 15-20 ran, 50-52 Starting, 52-60 ran");
}

#[test]
fn a_stall_begins_when_the_job_fell_silent_and_outlasts_a_remark() {
    let mut life = steps(&[(0, Running), (100, Stalled), (110, Found), (120, Running)]);
    life[2].phase = Phase::Running;
    life.extend(steps(&[(140, Stalled), (140, Restarting), (150, Failed)]));
    life[5].reason = "Stalled".into();
    assert_eq!(told(&life), "0-70 ran, 70-120 Stalled, 120-140 Stalled, 140-150 Stalled");
    assert_eq!(fold(&life).0.ended.restarting_seconds, 10.0);
}

#[test]
fn a_start_is_a_restart_only_if_preemption_ended_a_run() {
    let life = [
        (0, Admitted),
        (2, Preempted),
        (10, Admitted),
        (12, Running),
        (20, Preempted),
        (30, Admitted),
        (33, Running),
    ];
    assert_eq!(told(&steps(&life)), "0-2 Starting, 10-12 Starting, 12-20 ran, 30-33 Preempted");
}

#[test]
fn a_restart_is_blamed_on_what_turns_out_to_be_its_cause() {
    let failure = Failure {
        category: CauseCategory::Hardware,
        rule: None,
        replica: "worker-0".into(),
        node: Some("a".into()),
        exit_code: None,
    };
    let mut clock = Clock::default();
    let at_first = Failure { category: CauseCategory::Program, node: None, ..failure.clone() };
    clock.step(&step(0, Restarting), Some(&at_first), TIMEOUT);
    clock.step(&step(4, Restarting), Some(&failure), TIMEOUT);
    let span = clock.step(&step(9, Running), None, TIMEOUT).unwrap();
    assert_eq!((span.start, span.end), (at(0), at(9)));
    let State { cause, node, .. } = span.state;
    assert_eq!((cause.as_deref(), node.as_deref()), (Some("Hardware"), Some("a")));
}

#[test]
fn only_pending_work_starts_without_a_transition() {
    let starting = |life: &[(i64, EventName)], times: &[i64]| {
        let mut clock = fold(&steps(life)).0;
        clock.start(times.iter().copied().map(at), at(50));
        clock.split_at(at(100)).starting_seconds
    };
    assert_eq!(starting(&[(10, Created)], &[5, 30, 20]), 80.0);
    assert_eq!(starting(&[(10, Created)], &[5, 60]), 0.0);
    assert_eq!(starting(&[(10, Created), (11, Queued)], &[20]), 0.0);
}

/// Any events in any order, `gaps` seconds apart.
fn any_life(seed: u64, gaps: std::ops::Range<i64>) -> Vec<Transition> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut now = 10_000;
    let next = |_| {
        now += random.i64(gaps.clone());
        step(now, *random.choice(EventName::ALL).unwrap())
    };
    (0..seed % 40).map(next).collect()
}

fn total(split: TimeSplit) -> f64 {
    split.starting_seconds
        + split.running_seconds
        + split.restarting_seconds
        + split.stalled_seconds
}

#[test]
fn the_parts_add_up_to_the_time_held_and_agree_with_the_run_time() {
    let now = at(20_000);
    for seed in 0..2000 {
        let life = any_life(seed, 0..100);
        let ends = life.iter().skip(1).map(|next| next.time).chain([now]);
        let holds = |it: Phase| !(it.is_held() || it.is_finished() || it == Phase::Pending);
        let held = life.iter().zip(ends).filter(|(step, _)| holds(step.phase));
        let held: f64 = held.map(|(step, end)| end.duration_since(step.time).as_secs_f64()).sum();
        let split = fold(&life).0.split_at(now);
        assert_eq!(total(split), held, "seed {seed}");
        let ran = RunTime::of(&life).seconds_at(now);
        assert_eq!(split.running_seconds + split.stalled_seconds, ran, "seed {seed}");
    }
}

#[test]
fn spans_never_overlap_even_if_clocks_step_back() {
    for seed in 0..2000 {
        let (clock, spans) = fold(&any_life(seed, -60..100));
        assert!(spans.is_sorted_by(|a, b| a.end <= b.start), "seed {seed}");
        let lengths = spans.iter().map(|span| span.end.duration_since(span.start).as_secs_f64());
        assert!(lengths.clone().all(|seconds| seconds > 0.0), "seed {seed}");
        assert_eq!(total(clock.ended), lengths.sum::<f64>(), "seed {seed}");
    }
}
