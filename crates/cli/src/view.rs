//! A job as the commands show it, whether it comes from the cluster or from history.

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use slipway_client::{Attempt, Cause, Error, Event, Job, Phase, Server, Transition};
use slipway_messages::run_time::RunTime;

use crate::kinds::Kind;

#[derive(Default)]
pub struct View {
    pub job: Job,
    pub timeline: Vec<Transition>,
    pub attempts: Vec<Attempt>,
    pub warnings: Vec<String>,
}

impl View {
    /// What an object's metadata tells. [`Kind::view`] adds its status.
    pub fn new(kind: Kind, object: &DynamicObject) -> Self {
        let resource = kind.resource();
        let job = Job {
            uid: object.uid().unwrap_or_default(),
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            api_version: resource.api_version,
            kind: resource.kind,
            labels: object.labels().clone(),
            created_at: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            ..Job::default()
        };
        Self { job, ..Self::default() }
    }

    pub async fn from_history(server: &Server, job: Job) -> Result<Self, Error> {
        let (events, attempts) =
            tokio::try_join!(server.job_events(&job.uid), server.attempts(&job.uid))?;
        let timeline = events.into_iter().filter_map(transition).collect();
        Ok(Self { job, timeline, attempts, warnings: Vec::new() })
    }

    /// As far as the object's status tells.
    pub fn run_seconds(&self, now: Timestamp) -> Option<f64> {
        let Job { phase, started_at, finished_at, .. } = self.job;
        if self.timeline.is_empty() {
            // Another controller runs it, and keeps no more than its start and its end.
            let end = finished_at.or((phase == Phase::Running).then_some(now))?;
            return Some(end.duration_since(started_at?).as_secs_f64().max(0.0));
        }
        let seconds = RunTime::of(&self.timeline).seconds_at(now);
        // A resume takes the start time away for a while.
        (started_at.is_some() || seconds > 0.0).then_some(seconds)
    }

    pub fn likely_cause(&self) -> Option<Cause> {
        let Job { phase, reason, message, cause, .. } = &self.job;
        cause.clone().or_else(|| Cause::of(*phase, reason, message, &self.timeline, &self.attempts))
    }
}

fn transition(event: Event) -> Option<Transition> {
    Some(Transition {
        number: event.data.sequence,
        event: event.name().parse().ok()?,
        phase: event.data.phase,
        reason: event.data.reason,
        message: event.data.message,
        time: event.time,
    })
}

/// Such as `Failed (BackoffLimitExceeded): worker 1 exited with code 3`.
pub fn headline(state: impl std::fmt::Display, reason: &str, message: &str) -> String {
    let mut line = state.to_string();
    if !reason.is_empty() && !reason.eq_ignore_ascii_case(&line) {
        line += &format!(" ({reason})");
    }
    if !message.is_empty() {
        line += &format!(": {message}");
    }
    line
}

/// The cause in a sentence, with its pod and the container's last words on the lines below.
pub fn account(cause: &Cause) -> String {
    let mut text = cause.summary.clone();
    let Some(attempt) = &cause.attempt else { return text };
    text += &format!("\npod {}, {}", attempt.pod, attempt.outcome.as_str().to_lowercase());
    if let Some(code) = attempt.exit_code {
        text += &format!(" with exit code {code}");
    }
    if !attempt.reason.is_empty() {
        text += &format!(" ({})", attempt.reason);
    }
    text + &quoted(&attempt.message)
}

/// Output, to follow a line.
pub fn quoted(output: &str) -> String {
    output.lines().fold(String::new(), |text, line| format!("{text}\n  | {line}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_cause_is_the_first_to_fall_unless_the_job_succeeded() {
        let attempt = |pod: &str, outcome: &str, second: u8| {
            json!({
                "role": "Worker", "index": 0, "number": 1, "pod": pod, "outcome": outcome,
                "exitCode": 3, "message": "no data", "finishedAt": format!("2030-01-01T00:00:0{second}Z"),
            })
        };
        let attempts = json!([
            attempt("echo", "Failed", 3),
            attempt("evicted", "Disrupted", 1),
            attempt("root", "Failed", 2)
        ]);
        let mut view =
            View { attempts: serde_json::from_value(attempts).unwrap(), ..View::default() };
        let cause = account(&view.likely_cause().unwrap());
        assert_eq!(
            cause,
            "Replica worker-0 exited with code 3, in attempt 1.\n\
             pod root, failed with exit code 3\n  | no data"
        );
        view.job.phase = Phase::Succeeded;
        assert!(view.likely_cause().is_none());
    }
}
