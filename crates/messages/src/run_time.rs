//! A job's run time, which is the time that it has spent in a running phase.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_resources::lifecycle::{Phase, Transition};

/// A stopwatch that a job's transitions start and stop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunTime {
    /// The total of the running periods that have ended.
    pub seconds: f64,
    /// When the current running period began.
    pub since: Option<Timestamp>,
}

impl RunTime {
    pub fn of(timeline: &[Transition]) -> Self {
        timeline.iter().fold(Self::default(), Self::after)
    }

    #[must_use]
    pub fn after(self, step: &Transition) -> Self {
        let runs = matches!(step.phase, Phase::Running | Phase::Upgrading | Phase::Degraded);
        let time = self.since.map_or(step.time, |since| since.max(step.time));
        Self { seconds: self.seconds_at(time), since: runs.then_some(time) }
    }

    pub fn seconds_at(self, now: Timestamp) -> f64 {
        let current = self.since.map_or(0.0, |since| now.duration_since(since).as_secs_f64());
        self.seconds + current.max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use slipway_resources::lifecycle::EventName;

    use super::*;

    fn seconds_at(now: i64, steps: &[(i64, Phase)]) -> f64 {
        let at = |second| Timestamp::from_second(second).unwrap();
        let step = |&(second, phase): &(i64, Phase)| Transition {
            number: 0,
            event: EventName::Running,
            phase,
            reason: String::new(),
            message: String::new(),
            time: at(second),
        };
        RunTime::of(&Vec::from_iter(steps.iter().map(step))).seconds_at(at(now))
    }

    #[test]
    fn it_grows_only_while_the_work_runs() {
        use Phase::{Queued, Restarting, Running, Starting, Succeeded, Suspended};
        let life = [
            (0, Starting),
            (100, Running),
            (110, Queued),
            (200, Running),
            (220, Suspended),
            (300, Running),
            (330, Restarting),
            (400, Running),
            (440, Succeeded),
        ];
        let by_step = Vec::from_iter((1..=9).map(|steps| seconds_at(1000, &life[..steps])));
        assert_eq!(by_step, [0.0, 900.0, 10.0, 810.0, 30.0, 730.0, 60.0, 660.0, 100.0]);
    }

    #[test]
    fn a_clock_that_steps_back_takes_nothing_away() {
        let life = [(10, Phase::Running), (5, Phase::Degraded), (12, Phase::Deleted)];
        assert_eq!((seconds_at(0, &life[..1]), seconds_at(99, &life)), (0.0, 2.0));
    }
}
