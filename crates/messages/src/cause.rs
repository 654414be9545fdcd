//! Why a job failed, as far as its attempts and its reason tell.

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use slipway_resources::lifecycle::{Attempt, Outcome, Phase};
use utoipa::ToSchema;

/// Kubernetes gives times in whole seconds, each by its own node's clock, so failures this close
/// together have no known order.
const SAME_MOMENT: SignedDuration = SignedDuration::from_secs(2);

/// The likely cause of a job's failure, or of its trouble so far.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Cause {
    pub category: CauseCategory,
    /// The cause in plain words.
    pub summary: String,
    /// The attempt that went wrong first, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<Attempt>,
}

/// What is to blame. `Other` covers deadlines, storage limits and manifests that are not valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub enum CauseCategory {
    Memory,
    Image,
    Node,
    Program,
    Other,
}

impl Cause {
    /// `None` for a job that has succeeded, or to which nothing has happened.
    pub fn of<'a>(
        phase: Phase,
        reason: &str,
        message: &str,
        attempts: impl IntoIterator<Item = &'a Attempt>,
    ) -> Option<Self> {
        let stated = |category| Self { category, summary: message.to_owned(), attempt: None };
        let blamed = attempts.into_iter().filter_map(|attempt| Some((blame(attempt)?, attempt)));
        let (failures, disruptions): (Vec<_>, Vec<_>) =
            blamed.partition(|(_, attempt)| attempt.outcome != Outcome::Disrupted);
        match reason {
            _ if phase == Phase::Succeeded => None,
            "ImagePullFailed" => Some(stated(CauseCategory::Image)),
            "Stalled" => Some(stated(CauseCategory::Program)),
            "NodeUnreachable" => Some(stated(CauseCategory::Node)),
            // A disruption never fails a job, so it is the cause only when there is no other.
            _ => first(&failures)
                .or_else(|| (phase == Phase::Failed).then(|| stated(CauseCategory::Other)))
                .map(|cause| cause.unless_out_of_time(reason, message, &disruptions))
                .or_else(|| first(&disruptions)),
        }
    }

    /// A job that never failed by itself and then passed its deadline lost that time to its nodes.
    fn unless_out_of_time(self, reason: &str, message: &str, disruptions: &[Blamed]) -> Self {
        if reason != "DeadlineExceeded" {
            return self;
        }
        match if self.attempt.is_some() { Some(self.clone()) } else { first(disruptions) } {
            Some(earlier) => Self { summary: format!("{} {message}", earlier.summary), ..earlier },
            None => self,
        }
    }
}

type Blamed<'a> = (CauseCategory, &'a Attempt);

fn blame(attempt: &Attempt) -> Option<CauseCategory> {
    Some(match (attempt.outcome, attempt.reason.as_str()) {
        (Outcome::Succeeded, _) | (_, "PeerDisrupted") => return None,
        (_, reason) if reason.contains("Image") => CauseCategory::Image,
        (_, "OOMKilled") => CauseCategory::Memory,
        (Outcome::Disrupted, _) => CauseCategory::Node,
        (Outcome::Failed, "Evicted" | "DeadlineExceeded") => CauseCategory::Other,
        (Outcome::Failed, _) | (_, "Stalled") => CauseCategory::Program,
        _ => return None,
    })
}

/// Of those that ended at the same moment, one that was killed brought down the rest.
fn first(blamed: &[Blamed]) -> Option<Cause> {
    let earliest = blamed.iter().map(|(_, attempt)| attempt.finished_at).min()?;
    let is_early =
        |(_, attempt): &&Blamed| attempt.finished_at.duration_since(earliest) <= SAME_MOMENT;
    let &(category, attempt) =
        blamed.iter().filter(is_early).min_by_key(|(category, attempt)| {
            // Peers that lose their connection exit by themselves, or abort with 134.
            let was_killed = attempt.exit_code.is_some_and(|code| code > 128 && code != 134);
            let is_explained = *category != CauseCategory::Program;
            let place = (&attempt.role, attempt.index, attempt.number);
            (!is_explained, attempt.exit_code.is_none(), !was_killed, attempt.finished_at, place)
        })?;
    Some(Cause { category, summary: summary(category, attempt), attempt: Some(attempt.clone()) })
}

fn summary(category: CauseCategory, attempt: &Attempt) -> String {
    let Attempt { reason, message, number, .. } = attempt;
    let what = match (category, attempt.exit_code) {
        (CauseCategory::Memory, _) => "ran out of memory".to_owned(),
        (CauseCategory::Image, _) => format!("could not pull its image ({message})"),
        (CauseCategory::Node, _) => format!("was taken away ({reason})"),
        (CauseCategory::Other, _) => format!("passed a limit of its own ({message})"),
        _ if reason == "Stalled" => "printed nothing for too long, like every other".to_owned(),
        (_, Some(code)) => format!("exited with code {code}"),
        (_, None) => "failed".to_owned(),
    };
    let node = attempt.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
    format!(
        "Replica {} {what}{node}, in attempt {number}.",
        replica_name(&attempt.role, attempt.index)
    )
}

/// A replica as people name it: `worker-2`.
pub fn replica_name(role: &str, index: u32) -> String {
    format!("{}-{index}", role.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn ended(index: u32, second: i64, outcome: Outcome, code: i32, reason: &str) -> Attempt {
        Attempt {
            role: "Worker".into(),
            index,
            number: 1,
            pod: format!("job-worker-{index}"),
            container: None,
            node: Some(format!("n{index}")),
            outcome,
            exit_code: Some(code),
            reason: reason.into(),
            message: String::new(),
            started_at: None,
            finished_at: Timestamp::from_second(second).unwrap(),
        }
    }

    fn blamed(reason: &str, attempts: &[Attempt]) -> (CauseCategory, Option<u32>) {
        let cause = Cause::of(Phase::Failed, reason, "Why.", attempts).unwrap();
        (cause.category, cause.attempt.map(|attempt| attempt.index))
    }

    #[test]
    fn memory_wins_over_the_peers_that_died_with_it_in_any_order() {
        let mut attempts = [
            ended(0, 9, Outcome::Failed, 1, "Error"),
            ended(1, 10, Outcome::Failed, 134, "Error"),
            ended(2, 10, Outcome::Failed, 137, "OOMKilled"),
            ended(3, 8, Outcome::Stopped, 143, "JobEnded"),
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            random.shuffle(&mut attempts);
            let cause = Cause::of(Phase::Failed, "ReplicaFailed", "", &attempts).unwrap();
            assert_eq!(
                cause.summary,
                "Replica worker-2 ran out of memory on node n2, in attempt 1."
            );
        }
    }

    #[test]
    fn a_kill_wins_over_an_exit_that_is_stamped_a_second_sooner() {
        let attempts =
            [ended(0, 9, Outcome::Failed, 1, "Error"), ended(1, 10, Outcome::Failed, 137, "Error")];
        assert_eq!(blamed("ReplicaFailed", &attempts), (CauseCategory::Program, Some(1)));
    }

    #[test]
    fn a_clearly_earlier_crash_wins_over_memory() {
        let attempts =
            [ended(0, 20, Outcome::Failed, 137, "OOMKilled"), ended(1, 9, Outcome::Failed, 3, "")];
        assert_eq!(blamed("ReplicaFailed", &attempts), (CauseCategory::Program, Some(1)));
    }

    #[test]
    fn a_node_is_blamed_only_when_nothing_failed() {
        let lost = ended(1, 1, Outcome::Disrupted, 137, "DeletionByTaintManager");
        let peer = ended(0, 0, Outcome::Disrupted, 1, "PeerDisrupted");
        let both = [peer, lost.clone()];
        assert_eq!(blamed("DeadlineExceeded", &both), (CauseCategory::Node, Some(1)));
        let crash = ended(2, 500, Outcome::Failed, 1, "Error");
        assert_eq!(blamed("ReplicaFailed", &[lost, crash]), (CauseCategory::Program, Some(2)));
    }

    #[test]
    fn images_and_reasons_without_attempts_are_told_apart() {
        let stuck = ended(0, 1, Outcome::Stopped, 0, "ImagePullBackOff");
        assert_eq!(blamed("DeadlineExceeded", &[stuck]), (CauseCategory::Image, Some(0)));
        assert_eq!(blamed("InvalidSpec", &[]), (CauseCategory::Other, None));
        assert_eq!(Cause::of(Phase::Running, "Running", "", []), None);
        let retried = [ended(0, 1, Outcome::Failed, 1, "Error")];
        assert_eq!(Cause::of(Phase::Succeeded, "", "", &retried), None);
    }
}
