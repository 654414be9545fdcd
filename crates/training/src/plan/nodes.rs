//! The nodes of a job's pods: whether they are alive, and when to give up a pod on one that is not.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use slipway_resources::reason::Reason;
use slipway_resources::time::Saturating;

use super::effects::{Effects, Wait};
use super::snapshot::{ReplicaPod, Snapshot};
use super::verdict::{StopRequest, Termination};
use super::{Action, Observed};
use crate::observe::{OutageKind, PodView};

/// How long a node may have been unreachable before Kubernetes marks it.
pub(super) const NODE_GRACE: SignedDuration = SignedDuration::from_secs(60);
/// How long a kubelet may take to report a kill at the end of a grace period.
pub(super) const KILL_REPORT_TIME: SignedDuration = SignedDuration::from_secs(10);
const MIN_LEASE_READ_INTERVAL: SignedDuration = SignedDuration::from_secs(2);
/// The time between reads of a Lease that is missing, as when its node was deleted.
const MISSING_LEASE_INTERVAL: SignedDuration = SignedDuration::from_secs(10);

/// The wait for the pod's node, if that is unreachable.
pub(super) fn unreachable_wait(observed: &Observed, pod: &PodView) -> Option<Wait> {
    let since = observed.unreachable_since(pod)?;
    let is_unready = observed.outage(pod).is_some_and(|it| it.kind == OutageKind::NotReady);
    let state = if is_unready { "not ready" } else { "silent" };
    let node = pod.node.as_ref()?;
    let message =
        format!("Node {node}, which runs pod {}, has been {state} since {since}.", pod.meta.name);
    Some(Wait::blocked(Reason::NodeUnreachable, message))
}

/// Whether the pod is on a dead node, and the job goes on without waiting for it.
///
/// A rank cannot run on once its peers have been stopped. But ranks that are all cut off together
/// can, and replacing them would run the work twice.
pub(super) fn is_abandoned(job: &Snapshot, pod: ReplicaPod) -> bool {
    // An evaluator needs no peers, but must not keep the ranks from restarting.
    let blocks_ranks = job.is_rank(pod.slot) || job.record().draining;
    let may_abandon = job.has_reachable_rank && blocks_ranks && !pod.is_terminal();
    let Some(outage) = job.observed.outage(&pod).filter(|_| may_abandon) else { return false };
    match (outage.kind, pod.deletion) {
        // A pod created during the outage is pinned to that node, as its replacement would be.
        (OutageKind::Lost, None) => pod.created <= outage.since && !job.status.is_finished(),
        (_, None) => false,
        (OutageKind::Lost | OutageKind::Silent, Some(_)) => true,
        (OutageKind::NotReady, Some(it)) => job.now.duration_since(it.deadline) >= KILL_REPORT_TIME,
    }
}

/// How the attempt of an abandoned pod is recorded.
pub(super) fn termination(job: &Snapshot, pod: ReplicaPod) -> Termination {
    let since = job.observed.unreachable_since(&pod).unwrap_or(job.now);
    Termination::of(pod.main, None, since).by_stop(StopRequest {
        since: since.minus(NODE_GRACE),
        reason: Reason::NodeUnreachable.into(),
        message: format!("The node has been out since {since}."),
    })
}

/// What a node's Lease has shown since a crash. Clocks of different machines are never compared.
#[derive(PartialEq)]
enum Liveness {
    /// The read at this time showed a punctual renewal.
    Renewed(Timestamp),
    /// The node missed a renewal, so it was down or cut off.
    Missed,
    /// The Lease is to be read again at this time.
    Unknown(Timestamp),
}

/// `since` is when the crash was first seen.
fn liveness(job: &Snapshot, node: &str, since: Timestamp) -> Liveness {
    let leases = Some(&job.observed.memory.leases).filter(|leases| leases.since == Some(since));
    let Some(reads) = leases.and_then(|it| it.nodes.get(node)) else {
        return Liveness::Unknown(job.now);
    };
    let read_at = reads.latest.at;
    let Some((first, latest)) = reads.first.heartbeat.zip(reads.latest.heartbeat) else {
        return Liveness::Unknown(read_at + MISSING_LEASE_INTERVAL);
    };
    let interval = first.interval;
    let gap = latest.renewed_at.duration_since(first.renewed_at);
    // Reads are half an interval apart, so a longer gap cannot hide a renewal between two of them.
    if gap > interval * 3 / 2 {
        Liveness::Missed
    } else if !gap.is_zero() {
        Liveness::Renewed(read_at)
    } else if read_at.duration_since(reads.first.at) >= interval * 2 {
        Liveness::Missed
    } else {
        let expected = latest.renewed_at.plus(interval * 21 / 20).min(read_at + interval / 2);
        Liveness::Unknown(expected.max(read_at + MIN_LEASE_READ_INTERVAL))
    }
}

/// Whether a peer's node has missed a renewal since the crash that was first seen at `since`.
pub(super) fn has_missed_heartbeat(job: &Snapshot, since: Timestamp) -> bool {
    job.observed.memory.leases.nodes.keys().any(|it| liveness(job, it, since) == Liveness::Missed)
}

/// Reads the nodes' Leases until each has been renewed after `since`. Returns when the last was.
pub(super) fn check_leases(
    job: &Snapshot,
    nodes: &BTreeSet<&String>,
    since: Timestamp,
) -> (Option<Timestamp>, Effects) {
    let mut effects = Effects::default();
    let mut all_renewed_at = Some(since);
    let mut due = Vec::new();
    for node in nodes {
        match liveness(job, node, since) {
            Liveness::Renewed(at) => all_renewed_at = all_renewed_at.map(|others| others.max(at)),
            Liveness::Missed => all_renewed_at = None,
            Liveness::Unknown(read_at) => {
                all_renewed_at = None;
                effects.requeue_at(read_at);
                due.extend((read_at <= job.now).then(|| (*node).clone()));
            }
        }
    }
    if !due.is_empty() {
        effects.actions.push(Action::ReadHeartbeats { since, nodes: due });
    }
    (all_renewed_at, effects)
}
