//! The nodes under a job's pods: whether they have shown life, and when to leave one behind.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use slipway_frameworks::Job;
use slipway_resources::time::Saturating;

use super::verdict::{Ending, Stop};
use super::{Action, Observed, Pass, Slot};
use crate::memory::LeaseReads;
use crate::observe::{Outage, OutageKind, PodView};

pub(super) const NODE_UNREACHABLE: &str = "NodeUnreachable";
/// How long a node is silent before Kubernetes says so.
pub(super) const NODE_GRACE: SignedDuration = SignedDuration::from_secs(60);
/// A kubelet that kills a container at the end of its grace period needs a moment to say so.
pub(super) const OVERDUE: SignedDuration = SignedDuration::from_secs(10);
/// The least time between two reads of one Lease.
const READ_PAUSE: SignedDuration = SignedDuration::from_secs(2);
/// Between reads of a Lease that is missing, as when its node was deleted.
const MISSING_PAUSE: SignedDuration = SignedDuration::from_secs(10);

/// A rank cannot go on once its peers have been stopped. But ranks that are all cut off together
/// can, and replacing them would run the work twice.
pub(super) fn may_abandon(seen: &Observed, job: &Job, pods: &BTreeMap<Slot, &PodView>) -> bool {
    if seen.children.outages.is_empty() {
        return false;
    }
    let ranks = job.roles.iter().filter(|role| job.is_rank(role)).map(|role| role.replicas);
    let stranded = pods.iter().filter(|((role, _), pod)| {
        job.is_rank(&job.roles[*role]) && !pod.is_terminal() && seen.outage(pod).is_some()
    });
    stranded.count() < ranks.sum::<u32>() as usize
}

impl Observed<'_> {
    pub(super) fn outage(&self, pod: &PodView) -> Option<Outage> {
        self.children.outages.get(pod.node.as_ref()?).copied()
    }

    pub(super) fn node_trouble(&self, pod: &PodView) -> Option<String> {
        let (since, node) = (self.unreachable_since(pod)?, pod.node.as_ref()?);
        let is_sick = self.outage(pod).is_some_and(|it| it.kind == OutageKind::NotReady);
        let state = if is_sick { "not ready" } else { "silent" };
        Some(format!(
            "Node {node}, which runs pod {}, has been {state} since {since}.",
            pod.meta.name
        ))
    }

    /// Since when the pod's node has been out. The pod may show that before the node does.
    pub(super) fn unreachable_since(&self, pod: &PodView) -> Option<Timestamp> {
        self.outage(pod).map(|outage| outage.since).or(pod.unreachable_since)
    }
}

/// What a node's Lease has shown since a crash. No clock is compared with another machine's.
#[derive(PartialEq)]
enum Life {
    /// It renewed the Lease on time, as was found then.
    Shown(Timestamp),
    /// It missed a heartbeat, and so was down or cut off.
    Missed,
    /// To be read again then.
    Unknown(Timestamp),
}

impl LeaseReads {
    fn life(&self) -> Life {
        let (Some((first_read, first)), Some(latest)) = (self.first, self.latest) else {
            return Life::Unknown(self.read_at + MISSING_PAUSE);
        };
        let (gap, interval) = (latest.renewed_at.duration_since(first.renewed_at), first.interval);
        let waited = self.read_at.duration_since(first_read);
        // Reads are half an interval apart, so a longer gap is no renewal that went by unseen.
        if gap > interval * 3 / 2 {
            Life::Missed
        } else if !gap.is_zero() {
            Life::Shown(self.read_at)
        } else if waited >= interval * 2 {
            Life::Missed
        } else {
            let expected =
                latest.renewed_at.plus(interval * 21 / 20).min(self.read_at + interval / 2);
            Life::Unknown(expected.max(self.read_at + READ_PAUSE))
        }
    }
}

impl Pass<'_> {
    /// Whether the pod is on a dead node, and the job goes on without waiting for it.
    pub(super) fn is_abandoned(&self, slot: Slot, pod: &PodView) -> bool {
        // An evaluator needs no peers, but must not keep the ranks from restarting.
        let may_abandon = self.may_abandon && (self.is_rank(slot) || self.draft.record.draining);
        let outage = self.seen.outage(pod).filter(|_| may_abandon && !pod.is_terminal());
        outage.is_some_and(|outage| match (outage.kind, pod.deletion) {
            // A pod that was made since is pinned there, and so would its successor be.
            (OutageKind::Lost, None) => pod.created <= outage.since && !self.draft.is_finished(),
            (_, None) => false,
            (OutageKind::Lost | OutageKind::Silent, Some(_)) => true,
            (OutageKind::NotReady, Some(it)) => {
                self.seen.now.duration_since(it.deadline) >= OVERDUE
            }
        })
    }

    pub(super) fn ending_on_dead_node(&self, (role, _): Slot, pod: &PodView) -> Ending {
        let since = self.seen.unreachable_since(pod).unwrap_or(self.seen.now);
        let ending = Ending::of(pod.main(&self.job.roles[role].main_container), None, since);
        let message = format!("The node has been out since {since}.");
        ending.by_stop(Stop {
            since: since.minus(NODE_GRACE),
            reason: NODE_UNREACHABLE.into(),
            message,
        })
    }

    fn life(&self, node: &str, since: Timestamp) -> Life {
        let leases = Some(&self.seen.memory.leases).filter(|leases| leases.since == Some(since));
        leases
            .and_then(|it| it.nodes.get(node))
            .map_or(Life::Unknown(self.seen.now), LeaseReads::life)
    }

    /// Whether a peer's node has missed a heartbeat since the crash that was first seen then.
    pub(super) fn has_missed_heartbeat(&self, since: Timestamp) -> bool {
        self.seen.memory.leases.nodes.keys().any(|node| self.life(node, since) == Life::Missed)
    }

    /// When the last of the nodes showed life after `since`. Until all have, their Leases are read.
    pub(super) fn life_shown_at(
        &mut self,
        nodes: &BTreeSet<&String>,
        since: Timestamp,
    ) -> Option<Timestamp> {
        let (mut shown_at, mut due) = (Some(since), Vec::new());
        for node in nodes {
            match self.life(node, since) {
                Life::Shown(at) => shown_at = shown_at.map(|others| others.max(at)),
                Life::Missed => shown_at = None,
                Life::Unknown(read_at) => {
                    shown_at = None;
                    due.extend(self.draft.has_come(read_at).then(|| (*node).clone()));
                }
            }
        }
        if !due.is_empty() {
            self.draft.act(Action::ReadHeartbeats { since, nodes: due });
        }
        shown_at
    }
}
