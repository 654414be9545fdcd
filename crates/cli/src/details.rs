//! Describes a job in words, and reads its details from history.

use slipway_client::{Cause, Error, Event, Job, Server, Transition};
use slipway_kinds::JobDetails;

pub async fn from_history(server: &Server, job: Job) -> Result<JobDetails, Error> {
    let (events, attempts) =
        tokio::try_join!(server.job_events(&job.uid), server.attempts(&job.uid))?;
    let timeline = events.into_iter().filter_map(transition).collect();
    Ok(JobDetails { job, timeline, attempts, warnings: Vec::new() })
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

/// The cause in a sentence, with its pod and the container's last output on the lines below.
pub fn describe_cause(cause: &Cause) -> String {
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

/// Indents output, to be appended to a line.
pub fn quoted(output: &str) -> String {
    output.lines().fold(String::new(), |text, line| format!("{text}\n  | {line}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use slipway_client::Phase;

    use super::*;

    #[test]
    fn the_cause_is_the_first_failure_unless_the_job_succeeded() {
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
        let mut details = JobDetails {
            attempts: serde_json::from_value(attempts).unwrap(),
            ..JobDetails::default()
        };
        let cause = describe_cause(&details.likely_cause().unwrap());
        assert_eq!(
            cause,
            "Replica worker-0 exited with code 3, in attempt 1.\n\
             pod root, failed with exit code 3\n  | no data"
        );
        details.job.phase = Phase::Succeeded;
        assert!(details.likely_cause().is_none());
    }
}
