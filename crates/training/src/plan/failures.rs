//! What a failed or disrupted attempt means for its job: run again, go on without it, or fail.

use jiff::{SignedDuration, Timestamp};
use slipway_frameworks::{OnFailure, RestartPolicy};
use slipway_resources::lifecycle::{EventName, Outcome, Phase};
use slipway_resources::status::Backoff;

use super::judge::{DELETED, Stop};
use super::outcomes::{Ended, never_started};
use super::stall::STALLED;
use super::{Pass, Slot};
use crate::observe::{PodPhase, PodView};

pub(super) const BACKOFF_LIMIT_EXCEEDED: &str = "BackoffLimitExceeded";

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(2);
const LONGEST_PAUSE_AFTER_FAILURE: SignedDuration = SignedDuration::from_mins(5);
const LONGEST_PAUSE_AFTER_DISRUPTION: SignedDuration = SignedDuration::from_secs(10);
/// After this long without a restart, the pause starts again from the first.
const STEADY: SignedDuration = SignedDuration::from_mins(10);
/// How far two machines' clocks are taken to differ.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(2);
/// How long a node is silent before Kubernetes says so.
const NODE_GRACE: SignedDuration = SignedDuration::from_secs(60);

/// The spans of time in which a peer was being taken away, and so a failure may be its doing.
pub(super) struct Shock(Option<(Timestamp, Timestamp)>);

impl Shock {
    pub fn of(pass: &Pass, ended: &[Ended], stopping: &[(Slot, &PodView, Stop)]) -> Self {
        let now = pass.seen.now;
        let stopping = stopping.iter().filter(|(_, pod, _)| pod.phase == PodPhase::Running);
        let stopping = stopping.map(|(_, _, stop)| (stop.since, now));
        let taken =
            ended.iter().filter(|ended| ended.hurts_peers()).map(|Ended { ending, .. }| {
                (ending.stopped_at.unwrap_or(ending.finished_at), ending.finished_at)
            });
        let lost = pass.live_pods().into_iter().filter_map(|(_, pod)| pod.unreachable_since);
        let spans = stopping.chain(taken).chain(lost.map(|since| (since - NODE_GRACE, now)));
        Self(spans.reduce(|(from, to), (start, end)| (from.min(start), to.max(end))))
    }

    /// Whether the attempt failed because a peer was taken away.
    pub fn explains(&self, pass: &Pass, Ended { pod, ending, .. }: &Ended) -> bool {
        let window = pass.seen.rules.disruption_window;
        let earlier = pass.draft.record.disrupted_at.map(|at| (at - window, at));
        let covers = |(from, to): (Timestamp, Timestamp)| {
            // A pod made since then never had that peer.
            pod.created <= to && (from - CLOCK_SKEW..=to + window).contains(&ending.finished_at)
        };
        ending.outcome == Outcome::Failed
            && !ending.passed_limit
            && self.0.into_iter().chain(earlier).any(covers)
    }
}

impl Ended<'_> {
    fn hurts_peers(&self) -> bool {
        let has_run = self.ending.started_at.is_some() || self.ending.exit_code.is_some();
        self.ending.outcome == Outcome::Disrupted
            && (has_run || self.pod.phase == PodPhase::Running)
    }

    fn describe(&self) -> String {
        let node =
            self.pod.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
        format!("Pod {}{node} {}", self.pod.meta.name, self.ending.describe())
    }
}

impl Pass<'_> {
    /// Records an attempt that did not succeed, in a job whose outcome is still open.
    pub(super) fn record_setback(&mut self, mut ended: Ended, shock: &Shock) {
        if never_started(ended.pod) {
            return;
        }
        let is_ours = self.draft.record.draining || self.is_excess(ended.slot);
        let is_collateral = shock.explains(self, &ended);
        if is_collateral {
            (ended.ending.outcome, ended.ending.reason) =
                (Outcome::Disrupted, "PeerDisrupted".into());
        }
        if is_ours {
            if ended.ending.reason == DELETED && !self.was_taken(&ended) {
                let last = self.draft.record.transitions.last();
                ended.ending.outcome = Outcome::Stopped;
                ended.ending.reason = match self.draft.record.phase {
                    Phase::Suspended => "Suspended".into(),
                    Phase::Queued => "Requeued".into(),
                    _ if last.is_some_and(|step| step.reason == STALLED) => STALLED.into(),
                    _ => "JobRestarted".into(),
                };
            }
            self.spend(ended);
        } else if ended.ending.outcome == Outcome::Disrupted {
            self.record_disruption(ended, is_collateral);
        } else {
            self.record_failure(ended);
        }
    }

    /// Whether this is the deletion that the job is restarting from, and not one of its own.
    fn was_taken(&self, ended: &Ended) -> bool {
        let cause = self.draft.record.transitions.last();
        let opening = format!("Pod {} was told to stop", ended.pod.meta.name);
        cause.is_some_and(|cause| cause.message.starts_with(&opening))
    }

    fn record_disruption(&mut self, ended: Ended, is_collateral: bool) {
        self.restart("Disrupted", format!("{}.", ended.describe()));
        if is_collateral || (self.job.policy.restart_whole && ended.hurts_peers()) {
            self.drain();
        } else if ended.hurts_peers() {
            let at = &mut self.draft.record.disrupted_at;
            *at = (*at).max(Some(ended.ending.finished_at));
        }
        self.back_off(LONGEST_PAUSE_AFTER_DISRUPTION);
        self.spend(ended);
    }

    fn record_failure(&mut self, ended: Ended) {
        let (job, role) = (self.job, &self.job.roles[ended.slot.0]);
        let may_retry = match role.restart {
            _ if ended.in_place => true,
            _ if job.on_failure(role) == OnFailure::Fail => false,
            RestartPolicy::Always | RestartPolicy::OnFailure => true,
            RestartPolicy::Never => job.policy.restart_whole,
            RestartPolicy::ExitCode => {
                job.is_retryable(ended.ending.exit_code, &ended.ending.reason)
            }
        };
        let (what, used) = (ended.describe(), self.draft.record.retries);
        let last_words = match ended.ending.message.as_str() {
            "" => ".".to_owned(),
            message => format!(": {message}"),
        };
        if may_retry && job.policy.backoff_limit.is_none_or(|limit| used < limit) {
            self.draft.record.retries += 1;
            self.restart("ReplicaFailed", format!("{what}."));
            if job.policy.restart_whole {
                self.drain();
            }
            if !ended.in_place || job.policy.restart_whole {
                self.back_off(LONGEST_PAUSE_AFTER_FAILURE);
            }
            return self.spend(ended);
        }
        self.finish_replica(ended);
        if may_retry {
            let limit = format!("The job has reached its backoff limit of {used} retries.");
            self.draft.fail(BACKOFF_LIMIT_EXCEEDED, format!("{limit} {what}{last_words}"));
        } else if job.on_failure(role) != OnFailure::RetryOrContinue || !self.can_succeed() {
            self.draft.fail("ReplicaFailed", format!("{what}{last_words}"));
        }
    }

    pub(super) fn restart(&mut self, reason: &str, message: String) {
        if matches!(self.draft.record.phase, Phase::Starting | Phase::Running) {
            self.draft.transition(EventName::Restarting, Phase::Restarting, reason, message);
        }
    }

    /// Stops every pod whose outcome is open, and starts none until they have all gone.
    pub(super) fn drain(&mut self) {
        (self.draft.record.draining, self.draft.record.launched) = (true, false);
    }

    fn back_off(&mut self, longest: SignedDuration) {
        let (now, last) = (self.draft.time().0, self.draft.record.backoff);
        // Whatever ends during a pause shares it.
        if last.is_some_and(|last| now < last.until) {
            return;
        }
        let streak = last.filter(|last| now < last.until + STEADY).map_or(0, |last| last.streak);
        let pause = (FIRST_PAUSE * (1 << streak.min(10))).min(longest);
        self.draft.record.backoff =
            Some(Backoff { streak: streak.saturating_add(1), until: now + pause });
    }
}
