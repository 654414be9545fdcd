//! Folds a job's transitions into spans of starting, running, restarting and stalling.

#[cfg(test)]
mod tests;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use slipway_resources::failure::Failure;
use slipway_resources::lifecycle::{EventName, Phase, Transition};

use crate::time_split::TimeSplit;

const STARTING: &str = "Starting";
const STALLED: &str = "Stalled";
const PREEMPTED: &str = "Preempted";
const OTHER: &str = "Other";

/// What a job does while it holds its resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Activity {
    Starting,
    Running,
    Restarting,
    Stalled,
}

/// An activity, and what is to blame for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub activity: Activity,
    /// `None` only while it runs.
    pub cause: Option<String>,
    pub node: Option<String>,
}

/// A stretch of time in one state. A job's spans never overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Span {
    #[serde(flatten)]
    pub state: State,
    pub start: Timestamp,
    pub end: Timestamp,
}

/// Where a job's time has gone up to its latest step. SQL reads this JSON too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    /// The total of the spans that have ended.
    ended: TimeSplit,
    /// `None` while the job holds nothing.
    state: Option<State>,
    /// When `state` began. It never goes back.
    since: Timestamp,
    phase: Phase,
    /// The job lost a run to preemption, so its next start is a restart.
    preempted: bool,
}

impl State {
    fn lost(activity: Activity, cause: &str) -> Self {
        Self { activity, cause: Some(cause.to_owned()), node: None }
    }
}

impl Clock {
    /// Work under no queue starts without a transition. This takes the earliest of the times that
    /// show it, unless it was not pending then, or took its next step before.
    pub fn start(&mut self, times: impl Iterator<Item = Timestamp>, next_step: Timestamp) {
        // Some times are in whole seconds.
        let pending = |it: &Timestamp| it.as_second() >= self.since.as_second() && *it <= next_step;
        if let Some(time) = times.filter(pending).min().filter(|_| self.phase == Phase::Pending) {
            self.phase = Phase::Starting;
            self.enter(Some(State::lost(Activity::Starting, STARTING)), time);
        }
    }

    /// Takes a step, and returns the span that it ends. A job has been silent for `stall_timeout`
    /// when it stalls.
    pub fn step(
        &mut self,
        step: &Transition,
        failure: Option<&Failure>,
        stall_timeout: SignedDuration,
    ) -> Option<Span> {
        use EventName::{Created, Preempted, Restarting, Running, Stalled};
        // Other events that keep the phase are only remarks on it.
        if step.phase == self.phase
            && !matches!(step.event, Created | Running | Stalled | Restarting)
        {
            return None;
        }
        // A second `restarting` corrects the blame for the first.
        if (self.phase, step.phase) == (Phase::Restarting, Phase::Restarting) && failure.is_some() {
            self.state = Some(restart(step, failure));
            return None;
        }
        let was = self.state.as_ref().map(|state| state.activity);
        let mut time = step.time;
        let state = match step.phase {
            Phase::Starting if self.preempted => Some(State::lost(Activity::Restarting, PREEMPTED)),
            Phase::Starting => Some(State::lost(Activity::Starting, STARTING)),
            Phase::Restarting => Some(restart(step, failure)),
            Phase::Running if step.event == Stalled => {
                if was == Some(Activity::Running) {
                    time = time.checked_sub(stall_timeout.abs()).unwrap_or(Timestamp::MIN);
                }
                Some(State::lost(Activity::Stalled, STALLED))
            }
            Phase::Running | Phase::Upgrading | Phase::Degraded => {
                Some(State { activity: Activity::Running, cause: None, node: None })
            }
            _ => None,
        };
        self.preempted = match step.phase {
            Phase::Queued if step.event == Preempted => {
                self.preempted || was.is_some_and(|it| it != Activity::Starting)
            }
            Phase::Queued | Phase::Starting => self.preempted,
            _ => false,
        };
        self.phase = step.phase;
        self.enter(state, time)
    }

    pub fn split_at(&self, now: Timestamp) -> TimeSplit {
        let mut stopped = self.clone();
        stopped.enter(None, now);
        stopped.ended
    }

    fn enter(&mut self, state: Option<State>, time: Timestamp) -> Option<Span> {
        let (start, end) = (self.since, self.since.max(time));
        self.since = end;
        let state = std::mem::replace(&mut self.state, state).filter(|_| start < end)?;
        *match state.activity {
            Activity::Starting => &mut self.ended.starting_seconds,
            Activity::Running => &mut self.ended.running_seconds,
            Activity::Restarting => &mut self.ended.restarting_seconds,
            Activity::Stalled => &mut self.ended.stalled_seconds,
        } += end.duration_since(start).as_secs_f64();
        Some(Span { state, start, end })
    }
}

fn restart(step: &Transition, failure: Option<&Failure>) -> State {
    match failure {
        Some(Failure { category, node, .. }) => State {
            activity: Activity::Restarting,
            cause: serde_json::json!(category).as_str().map(str::to_owned),
            node: node.clone(),
        },
        None if step.reason == STALLED => State::lost(Activity::Restarting, STALLED),
        None => State::lost(Activity::Restarting, OTHER),
    }
}
