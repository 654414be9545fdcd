//! Whether the program caused an exit, or the loss of a peer did.
//!
//! Ranks crash, or save and exit 0, within moments of losing a peer. Kubernetes reports that loss
//! much later: a kubelet's kill once the pod has stopped, and a dead node after most of a minute.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::Outcome;
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::attempts::EndedAttempt;
use super::effects::Effects;
use super::kills;
use super::nodes::{self, NODE_GRACE};
use super::snapshot::{ReplicaPod, Snapshot};
use super::verdict::StopRequest;
use crate::observe::PodPhase;

/// How long a live kubelet is given to report on its pods.
const KUBELET_REPORT_TIME: SignedDuration = SignedDuration::from_secs(3);
/// After this long, an exit is classified without the reports that are still missing.
pub(super) const MAX_EVIDENCE_WAIT: SignedDuration = SignedDuration::from_mins(2);
/// How far two machines' clocks are assumed to differ.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(2);

/// The time during which some pod was being disrupted, which may explain its peers' failures.
pub(super) struct DisruptionWindow {
    span: Option<(Timestamp, Timestamp)>,
    /// Some pod's node does not answer, so that pod cannot be stopped.
    pub has_unreachable_node: bool,
}

impl DisruptionWindow {
    pub fn of(
        job: &Snapshot,
        ended: &[EndedAttempt],
        stopping: &[(ReplicaPod, StopRequest)],
    ) -> Self {
        let crash_seen_at = job.record().settling_since;
        // Pods that the job deleted after a crash did not cause the crash.
        let is_ours = |reason: &String| {
            *reason == Reason::PodDeleted && job.record().draining && crash_seen_at.is_some()
        };
        let stopping = stopping
            .iter()
            .filter(|(pod, it)| pod.phase == PodPhase::Running && !is_ours(&it.reason));
        let stopping = stopping.map(|(_, stop)| (stop.since, job.now));
        let disrupted = ended.iter().filter(|it| it.affects_peers() && !is_ours(&it.end.reason));
        // A container that was lost with its node has the time of the reboot as its end.
        let disrupted = disrupted.map(|EndedAttempt { end, .. }| {
            (end.stopped_at.unwrap_or(end.finished_at.minus(NODE_GRACE)), end.finished_at)
        });
        let unfinished = job.live_pods().filter(|pod| !pod.is_terminal());
        let outages = unfinished.filter_map(|pod| job.observed.unreachable_since(&pod));
        let missed = crash_seen_at.filter(|since| nodes::has_missed_heartbeat(job, *since));
        let outages =
            Vec::from_iter(outages.chain(missed).map(|at| (at.minus(NODE_GRACE), job.now)));
        let has_unreachable_node = !outages.is_empty();
        let spans = stopping.chain(disrupted).chain(outages);
        let span = spans.reduce(|(from, to), (start, end)| (from.min(start), to.max(end)));
        // A disruption that is reported while a crash waits may have begun long before the report.
        let earliest = crash_seen_at.map_or(Timestamp::MAX, |since| since.minus(NODE_GRACE));
        Self { span: span.map(|(from, to)| (from.min(earliest), to)), has_unreachable_node }
    }

    /// Whether the attempt failed because a peer was disrupted.
    pub fn explains(&self, job: &Snapshot, EndedAttempt { pod, end, .. }: &EndedAttempt) -> bool {
        let margin = job.observed.rules.disruption_window;
        let recorded = job.record().disrupted_at.map(|at| (at.minus(margin), at));
        // A pod that was created after the disruption never had that peer.
        let covers = |(from, to): (Timestamp, Timestamp)| {
            pod.created <= to
                && (from.minus(CLOCK_SKEW)..=to.plus(margin)).contains(&end.finished_at)
        };
        end.outcome == Outcome::Failed
            && !end.exceeded_limit
            && self.span.into_iter().chain(recorded).any(covers)
    }
}

/// The wait for evidence about a crash that was first seen at `since`, or `None` if the crash can
/// be classified now. `peers` are the pods that have not ended.
pub(super) fn wait_for_peers(
    job: &Snapshot,
    crash: &EndedAttempt,
    peers: &[ReplicaPod],
    since: Timestamp,
) -> Option<Effects> {
    // The crashed pod's own node is alive, since it has reported the crash.
    let nodes = peers.iter().filter_map(|pod| pod.node.as_ref());
    let nodes = BTreeSet::from_iter(nodes.filter(|node| Some(*node) != crash.pod.node.as_ref()));
    if peers.is_empty() || (crash.in_place && nodes.is_empty()) {
        return None;
    }
    if let Some(effects) = wait_for_killed_peer(job, crash, peers) {
        return Some(effects);
    }
    if since.plus(MAX_EVIDENCE_WAIT) <= job.now {
        return kills::read(job, peers, since);
    }
    let mut effects = Effects::default();
    effects.requeue_at(since.plus(MAX_EVIDENCE_WAIT));
    effects.requeue_at(since.plus(KUBELET_REPORT_TIME));
    if since.plus(KUBELET_REPORT_TIME) <= job.now {
        // A kubelet that has rebooted renews its Lease before it reports on its pods.
        let renewed_at = effects.take_from(nodes::check_leases(job, &nodes, since));
        let reported_at = renewed_at.map(|at| at.plus(KUBELET_REPORT_TIME));
        effects.requeue_at(reported_at);
        match kills::read(job, peers, since) {
            Some(read) => effects.merge(read),
            None if reported_at.is_some_and(|at| at <= job.now) => return None,
            None => {}
        }
    }
    let name = &crash.pod.meta.name;
    let message =
        format!("Pod {name} has failed. Checking that its peers and their nodes are alive.");
    effects.wait(Reason::ConfirmingOutcome, message);
    Some(effects)
}

/// The wait for a peer that was killed before this exit and has not stopped yet. Only its last
/// status will show whether it was killed for its own fault.
fn wait_for_killed_peer(
    job: &Snapshot,
    exit: &EndedAttempt,
    peers: &[ReplicaPod],
) -> Option<Effects> {
    let killed = peers.iter().filter_map(|pod| {
        let at = kills::pod_killed_at(job, *pod).filter(|at| *at <= exit.end.finished_at)?;
        Some((at.plus(pod.termination_grace + MAX_EVIDENCE_WAIT), &pod.meta.name))
    });
    let (until, peer) = killed.max().filter(|(until, _)| job.now < *until)?;
    let name = &exit.pod.meta.name;
    let mut effects = Effects::default();
    let message = format!("Pod {name} has exited. Waiting for its peer {peer} to stop.");
    effects.wait(Reason::ConfirmingOutcome, message);
    effects.requeue_at(until);
    Some(effects)
}

/// What an exit with code 0 means.
pub(super) enum CleanExit {
    Success,
    /// A rank exited after a peer had been told to stop, so its work may be unfinished.
    Interrupted,
    /// These effects find out.
    Unknown(Effects),
}

/// Of the other pods, `not_ended` have not ended, and `killed` did not end by themselves.
pub(super) fn classify_clean_exit<'a>(
    job: &Snapshot,
    exit: &EndedAttempt,
    not_ended: &[ReplicaPod<'a>],
    killed: &[ReplicaPod<'a>],
) -> CleanExit {
    if !job.is_rank(exit.pod.slot) || job.spec.total_replicas() == 1 || job.status.is_finished() {
        return CleanExit::Success;
    }
    let exited_at = exit.end.finished_at;
    if job.record().interrupted_at.is_some_and(|at| at <= exited_at) {
        return CleanExit::Interrupted;
    }
    // The success of a rank that does not complete the job is undone if the job restarts.
    if !job.succeeds_with(exit.pod.slot) {
        return CleanExit::Success;
    }
    let is_draining = job.record().draining;
    if !is_draining && let Some(effects) = wait_for_killed_peer(job, exit, not_ended) {
        return CleanExit::Unknown(effects);
    }
    let peers = not_ended.iter().chain(killed).copied().filter(|pod| job.is_rank(pod.slot));
    let peers = Vec::from_iter(peers);
    let was_lost = |pod: &ReplicaPod| {
        let deleted_at = pod.deletion.and_then(|deletion| deletion.requested_at);
        // `interrupted_at` covers a drain's own deletions, so only a kill before them counts.
        let counts = |at: &Timestamp| !is_draining || deleted_at.is_none_or(|it| *at < it);
        let stops = deleted_at.into_iter().chain(kills::pod_killed_at(job, *pod)).filter(counts);
        stops.chain(job.observed.unreachable_since(pod)).any(|at| at <= exited_at)
    };
    if peers.iter().any(was_lost) {
        return CleanExit::Interrupted;
    }
    kills::read(job, &peers, exited_at).map_or(CleanExit::Success, CleanExit::Unknown)
}
