//! The capped logs of transitions and attempts that an object's status keeps.

use jiff::Timestamp;
use serde::Serialize;
use slipway_messages::bounds::json_size;
use slipway_messages::cause;
use slipway_resources::lifecycle::{Attempt, EventName, Outcome, Phase, Transition};
pub use slipway_resources::text::{head, tail};

/// Each log's share of a status, as JSON.
const LOG_BYTES: usize = 32 * 1024;
/// The longest message that a transition or a condition holds.
pub const MAX_MESSAGE_BYTES: usize = 4096;

/// The first transition of every object. It is the same whenever it is made.
pub fn created(time: Timestamp) -> Transition {
    Transition {
        number: 1,
        event: EventName::Created,
        phase: Phase::Pending,
        reason: "Created".into(),
        message: String::new(),
        time,
    }
}

/// Numbers the step and appends it. The oldest steps make room, but never the first.
pub fn append(log: &mut Vec<Transition>, mut step: Transition) {
    step.number = log.last().map_or(1, |last| last.number.saturating_add(1));
    step.time = log.last().map_or(step.time, |last| step.time.max(last.time));
    step.message = head(&step.message, MAX_MESSAGE_BYTES);
    log.push(step);
    trim(log, &[0]);
}

/// Appends attempts. The oldest make room, but never the first that failed, nor the one that is to
/// blame or that the job's `message` names, however many of its peers follow it.
pub fn append_attempts(log: &mut Vec<Attempt>, attempts: &[Attempt], message: &str) {
    if attempts.is_empty() {
        return;
    }
    log.extend_from_slice(attempts);
    let failures = Vec::from_iter(log.iter().filter(|it| it.outcome == Outcome::Failed));
    let named = cause::named_failure(message, &failures);
    let kept = [failures.first().copied(), named, cause::root_failure(message, &failures)];
    let kept = Vec::from_iter((0..log.len()).filter(|&at| kept.contains(&Some(&log[at]))));
    trim(log, &kept);
}

fn trim<T: Serialize>(log: &mut Vec<T>, kept: &[usize]) {
    let mut bytes: usize = kept.iter().map(|&position| json_size(&log[position])).sum();
    let oldest_that_fits = (0..log.len()).rev().take_while(|position| {
        bytes += if kept.contains(position) { 0 } else { json_size(&log[*position]) };
        bytes <= LOG_BYTES || position + 1 == log.len()
    });
    let oldest = oldest_that_fits.last().unwrap_or(0);
    let mut positions = 0..;
    log.retain(|_| positions.next().is_some_and(|p| p >= oldest || kept.contains(&p)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_life_keeps_its_first_and_latest_steps() {
        let mut log = vec![created(Timestamp::UNIX_EPOCH)];
        for _ in 0..200 {
            append(&mut log, Transition { message: "\"".repeat(9000), ..created(Timestamp::MAX) });
        }
        assert!(json_size(&log) <= LOG_BYTES + 2);
        assert_eq!((log[0].number, log[log.len() - 1].number), (1, 201));
        assert!(log[1..].is_sorted_by(|a, b| a.number + 1 == b.number));
    }

    #[test]
    fn the_fatal_failure_outlasts_hundreds_of_peers() {
        let attempt = |index: u32, number: i64, outcome, message: &str| -> Attempt {
            let attempt = serde_json::json!({
                "role": "Worker", "index": index, "number": number, "pod": format!("w-{index}"),
                "outcome": outcome, "exitCode": 1, "message": message,
                "finishedAt": Timestamp::from_second(100 * number).unwrap(),
            });
            serde_json::from_value(attempt).unwrap()
        };
        let (harmless, fatal) =
            (attempt(3, 1, Outcome::Failed, "timeout"), attempt(40, 2, Outcome::Failed, "NaN"));
        let peer = |index| attempt(index, 2, Outcome::Failed, "Connection reset by peer");
        let fall = (0..500).map(|index| if index == 40 { fatal.clone() } else { peer(index) });
        let late = (500..1000).map(|index| Attempt {
            finished_at: Timestamp::from_second(900).unwrap(),
            ..attempt(index, 2, Outcome::Failed, "timed out")
        });
        let mut log = vec![harmless.clone()];
        append_attempts(&mut log, &Vec::from_iter(fall), "");
        append_attempts(&mut log, &Vec::from_iter(late), "Pod w-40 failed.");
        assert!(json_size(&log) <= LOG_BYTES + 2);
        assert_eq!((&log[..2], log[log.len() - 1].index), (&[harmless, fatal][..], 999));
    }
}
