//! What a failed or disrupted attempt means for its job: run again, go on without it, or fail.

use jiff::SignedDuration;
use slipway_frameworks::{OnFailure, RestartPolicy};
use slipway_messages::output::is_from_kubernetes;
use slipway_resources::lifecycle::{EventName, Outcome, Phase};
use slipway_resources::status::Rejection;

use super::Pass;
use super::blame::{DisruptionWindow, PEER_DISRUPTED};
use super::outcomes::Ended;
use super::restart::{LONGEST_PAUSE, LONGEST_PAUSE_AFTER_DISRUPTION};
use super::stall::STALLED;
use super::verdict::DELETED;
use crate::observe::{ContainerKind, ContainerView, PodPhase};

pub(super) const BACKOFF_LIMIT_EXCEEDED: &str = "BackoffLimitExceeded";
pub(super) const POD_REJECTED: &str = "PodRejected";
pub(super) const DISRUPTED: &str = "Disrupted";
const REPLICA_FAILED: &str = "ReplicaFailed";

impl Ended<'_> {
    pub(super) fn hurts_peers(&self) -> bool {
        // A container that an eviction has removed keeps only a last state to show that it ran.
        let has_run = self.ending.started_at.is_some()
            || self.ending.exit_code.is_some()
            || self.container().is_some_and(|it| it.last_exit.is_some());
        self.ending.outcome == Outcome::Disrupted
            && (has_run || self.pod.phase == PodPhase::Running)
    }

    pub(super) fn blame_peer(&mut self) {
        (self.ending.outcome, self.ending.reason) = (Outcome::Disrupted, PEER_DISRUPTED.into());
    }

    /// Its kubelet would not start it.
    fn was_rejected(&self) -> bool {
        !self.hurts_peers() && !self.pod.reason.is_empty()
    }

    fn container(&self) -> Option<&ContainerView> {
        self.pod.containers.iter().find(|it| Some(&it.name) == self.ending.container.as_ref())
    }

    fn describe(&self) -> String {
        let node =
            self.pod.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
        let container = self.container();
        let (pod, what) = (&self.pod.meta.name, self.ending.describe());
        match container
            .filter(|it| it.kind == ContainerKind::Init && self.ending.outcome == Outcome::Failed)
        {
            Some(init) => format!("Init container {} of pod {pod}{node} {what}", init.name),
            None => format!("Pod {pod}{node} {what}"),
        }
    }

    /// What Kubernetes said of it. The program's own words need `pods/log`, so no status has them.
    fn explanation(&self) -> String {
        let ending = &self.ending;
        if ending.message.is_empty() || !is_from_kubernetes(ending.outcome, &ending.reason) {
            return ".".to_owned();
        }
        format!(": {}", ending.message)
    }
}

impl Pass<'_> {
    /// Records an attempt that ended while we were stopping its pod anyway.
    pub(super) fn record_stop(&mut self, mut ended: Ended) {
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
    }

    /// Whether this is the deletion that the job is restarting from, and not one of its own.
    fn was_taken(&self, ended: &Ended) -> bool {
        let cause = self.draft.record.transitions.last();
        let opening = format!("Pod {} was told to stop", ended.pod.meta.name);
        cause.is_some_and(|cause| cause.message.starts_with(&opening))
    }

    pub(super) fn record_disruption(&mut self, ended: Ended, shock: &DisruptionWindow) {
        let message = format!("{}.", ended.describe());
        if self.draft.record.draining {
            self.withdraw_blame(message);
        } else {
            self.restart(DISRUPTED, message);
        }
        if !ended.was_rejected() {
            self.back_off(LONGEST_PAUSE_AFTER_DISRUPTION);
        } else if self.back_off(LONGEST_PAUSE) {
            self.count_rejection(&ended);
        }
        // Replicas that fall with a peer are not so independent. But a drain would never end
        // while one of them is on a dead node.
        let fell_with_peer = ended.ending.reason == PEER_DISRUPTED && !shock.is_node_out;
        if self.is_rank(ended.slot) || fell_with_peer {
            self.interrupt(ended.ending.stopped_at.unwrap_or(ended.ending.finished_at));
            self.drain();
        } else if ended.hurts_peers() && ended.ending.reason != PEER_DISRUPTED {
            let at = &mut self.draft.record.disrupted_at;
            *at = (*at).max(Some(ended.ending.finished_at));
        }
        self.spend(ended);
    }

    /// The job began to restart for a crash, which has turned out not to be its own.
    fn withdraw_blame(&mut self, message: String) {
        let soon = self.draft.time().0 + LONGEST_PAUSE_AFTER_DISRUPTION;
        self.draft.record.backoff.iter_mut().for_each(|it| it.until = it.until.min(soon));
        if self.draft.record.phase == Phase::Restarting {
            self.draft.transition(EventName::Restarting, Phase::Restarting, DISRUPTED, message);
        }
    }

    fn count_rejection(&mut self, Ended { pod, .. }: &Ended) {
        let (name, node) = (&pod.meta.name, pod.node.as_deref().unwrap_or_default());
        let message = format!("Node {node} rejected pod {name} ({}): {}", pod.reason, pod.message);
        let count = self.draft.record.rejection.as_ref().map_or(0, |it| it.count).saturating_add(1);
        self.draft.record.rejection = Some(Rejection { count, message });
        self.was_rejected = true;
    }

    /// A world that restarts whoever is to blame does not wait to find that out.
    pub(super) fn restart_ahead(&mut self, crash: &Ended) {
        if self.will_retry(crash)
            && self.is_rank(crash.slot)
            && !crash.in_place
            && !self.draft.record.draining
        {
            self.retry(crash);
        }
    }

    pub(super) fn record_failure(&mut self, ended: Ended) {
        let (job, role) = (self.job, &self.job.roles[ended.slot.0]);
        if self.will_retry(&ended) {
            self.draft.record.retries = self.draft.record.retries.saturating_add(1);
            self.retry(&ended);
            return self.spend(ended);
        }
        let what = format!("{}{}", ended.describe(), ended.explanation());
        let may_retry = self.may_retry(&ended);
        self.finish_replica(ended);
        if may_retry {
            let used = self.draft.record.retries;
            let limit = format!("The job has reached its backoff limit of {used} retries.");
            self.draft.fail(BACKOFF_LIMIT_EXCEEDED, format!("{limit} {what}"));
        } else if job.on_failure(role) != OnFailure::RetryOrContinue || !self.can_succeed() {
            self.draft.fail(REPLICA_FAILED, what);
        }
    }

    fn may_retry(&self, Ended { slot, ending, in_place, .. }: &Ended) -> bool {
        let (job, role) = (self.job, &self.job.roles[slot.0]);
        match role.restart {
            _ if *in_place => true,
            _ if job.on_failure(role) == OnFailure::Fail => false,
            RestartPolicy::Always | RestartPolicy::OnFailure => true,
            RestartPolicy::Never => job.policy.retries_under_never(),
            // A failure with code 0 was a kill, and the program only hid the signal.
            RestartPolicy::ExitCode => {
                job.is_retryable(ending.exit_code.filter(|code| *code != 0), &ending.reason)
            }
        }
    }

    pub(super) fn will_retry(&self, ended: &Ended) -> bool {
        let used = self.draft.record.retries;
        self.may_retry(ended) && self.job.policy.backoff_limit.is_none_or(|limit| used < limit)
    }

    fn retry(&mut self, ended: &Ended) {
        self.restart(REPLICA_FAILED, format!("{}.", ended.describe()));
        // Under `Always`, a rank that has done its part must not keep the others from finishing.
        let restarts_whole = self.is_rank(ended.slot) && ended.ending.outcome != Outcome::Succeeded;
        if restarts_whole || !ended.in_place {
            self.back_off(LONGEST_PAUSE);
        }
        if restarts_whole {
            // Within the same second, it is likelier that the rank crashed as its master left.
            self.interrupt(
                ended.ending.finished_at.min(self.seen.now) + SignedDuration::from_secs(1),
            );
            self.drain();
        }
    }
}
