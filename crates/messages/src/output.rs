//! Withholds containers' output from callers who may not read `pods/log`.
//!
//! Statuses and events are written without output. It is in the `message` of history's attempts,
//! and inside messages that earlier releases wrote. Nothing marks it there, so [`split`] finds it
//! by the wording that precedes it.

use std::borrow::Cow;

use slipway_resources::lifecycle::{Attempt, Outcome};

use crate::cause::lost_peer;
use crate::event::Event;
use crate::rest::Job;

/// Replaces output which shows that the rank failed only because a peer had.
pub(crate) const LOST_A_PEER: &str = "It had lost a peer.";
/// Between the cause of a build's failure and the end of its log.
pub const BUILD_LOG: &str = ". Its log ends:\n";

/// Whether Kubernetes, and not the program, wrote the message of an attempt with this outcome and
/// reason.
pub fn is_from_kubernetes(outcome: Outcome, reason: &str) -> bool {
    match reason {
        "Evicted" | "DeadlineExceeded" | "Unhealthy" => outcome == Outcome::Failed,
        "EvictionByEvictionAPI" | "PreemptionByScheduler" | "TerminationByKubelet" => true,
        "DeletionByTaintManager" | "DeletionByPodGC" => true,
        "StartError" | "ContainerCannotRun" => true,
        _ => reason.contains("Image"),
    }
}

/// Splits a message into Slipway's own words and the output that follows them.
pub fn split(message: &str) -> (Cow<'_, str>, &str) {
    let of_build = message.find(BUILD_LOG).map(|at| (at, at + BUILD_LOG.len()));
    let of_container = message
        .find(", which exited with code ")
        .and_then(|start| message[start..].find("). ").map(|at| (start + at + 1, start + at + 3)));
    let of_replica = message.find(": ").filter(|&at| describes_exit(&message[..at]));
    let of_replica = of_replica.map(|at| (at, at + 2));
    let of_application = end_of_serves_status(message).map(|at| (at, at + 2));
    match [of_build, of_container, of_replica, of_application].into_iter().flatten().min() {
        Some((end, start)) => (format!("{}.", &message[..end]).into(), &message[start..]),
        None => (message.into(), ""),
    }
}

/// Where `Application a is DEPLOY_FAILED` ends, if an error or a traceback follows.
fn end_of_serves_status(message: &str) -> Option<usize> {
    let start = message.find(": Application ")?;
    let end = start + message[start..].find(". ")?;
    let has_failed =
        [" is DEPLOY_FAILED", " is UNHEALTHY"].iter().any(|it| message[..end].ends_with(it));
    (has_failed || message[end..].contains('\n')).then_some(end)
}

/// Whether the text ends like `Pod a-0 on node n exited with code 1 (Error)`.
fn describes_exit(prefix: &str) -> bool {
    let sentence = prefix.rsplit(". ").next().unwrap_or_default();
    let with_reason = sentence.strip_suffix(')').and_then(|it| it.rsplit_once(" ("));
    let (what, reason) = with_reason.unwrap_or((sentence, ""));
    let what = what.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-').trim_end();
    ["Pod ", "Init container "].iter().any(|start| what.starts_with(start))
        && [" exited with code", " failed", " by its kubelet"].iter().any(|end| what.ends_with(end))
        && !is_from_kubernetes(Outcome::Failed, reason)
}

/// A value that may hold a container's output.
pub trait MayHoldOutput: Sized {
    fn withhold_output(&mut self);

    #[must_use]
    fn without_output(mut self) -> Self {
        self.withhold_output();
        self
    }
}

impl MayHoldOutput for String {
    fn withhold_output(&mut self) {
        if let (Cow::Owned(prefix), _) = split(self) {
            *self = prefix;
        }
    }
}

impl MayHoldOutput for Attempt {
    fn withhold_output(&mut self) {
        if !is_from_kubernetes(self.outcome, &self.reason) {
            self.message = if lost_peer(self) { LOST_A_PEER } else { "" }.to_owned();
        }
    }
}

impl MayHoldOutput for Job {
    fn withhold_output(&mut self) {
        self.message.withhold_output();
        if let Some(cause) = &mut self.cause {
            cause.summary.withhold_output();
            cause.attempt.iter_mut().for_each(MayHoldOutput::withhold_output);
        }
    }
}

impl MayHoldOutput for Event {
    fn withhold_output(&mut self) {
        self.data.message.withhold_output();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cause::first_failure;

    #[test]
    fn a_quotation_is_cut_whatever_it_holds() {
        let limit = "The job has reached its backoff limit of 2 retries.";
        for (prefix, separator) in [
            ("Pod a.b-0 on node n.x exited with code 3 (Error)".to_owned(), ": "),
            (format!("{limit} Pod a-0 exited with code -1"), ": "),
            (format!("{limit} Init container i of pod a-0 failed (OOMKilled)"), ": "),
            ("Pod a-0 was killed by its kubelet (Completed)".to_owned(), ": "),
            ("Cluster c: Application a is DEPLOY_FAILED".to_owned(), ". "),
            ("the pod b exited with 1 (Error)".to_owned(), BUILD_LOG),
            ("Pod h lost container ray, which exited with code 1 (Error)".to_owned(), ". "),
        ] {
            for quoted in ["key", "a: b. Its log ends:\nc, which exited with code 1 (x). d"] {
                let (message, public) =
                    (format!("{prefix}{separator}{quoted}"), format!("{prefix}."));
                assert_eq!(split(&message), (Cow::from(&public), quoted));
                assert_eq!(public.clone().without_output(), public);
            }
        }
    }

    #[test]
    fn what_kubernetes_and_slipway_say_is_left_whole() {
        for message in [
            "Pod a-0 on node n exited with code 137 (Evicted): Usage of EmptyDir exceeds the limit.",
            "Pod a-0 cannot be scheduled (Unschedulable): 0/1 nodes are available.",
            "Pod h lost container ray: it exited with code 1 (Error). Waiting 10s.",
            "spec.replicas: is not a number",
        ] {
            assert_eq!(message.to_owned().without_output(), message);
        }
    }

    #[test]
    fn blame_falls_on_the_same_attempt_without_the_output() {
        let attempt = |index: u32, message: &str| -> Attempt {
            let attempt = json!({
                "role": "Worker", "index": index, "number": 1, "pod": "", "outcome": "Failed",
                "exitCode": 1, "message": message, "finishedAt": "2030-01-01T00:00:00Z",
            });
            serde_json::from_value::<Attempt>(attempt).unwrap().without_output().without_output()
        };
        let (peer, root) = (attempt(0, "key: Connection reset by peer"), attempt(1, "key: NaN"));
        assert_eq!(first_failure(&[&peer, &root], None), Some(&root));
        assert!(!json!([peer, root]).to_string().contains("key"));
    }
}
