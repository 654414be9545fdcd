//! Whether an exit is the program's own doing, or a peer's loss brought it about.
//!
//! Ranks crash, or save and exit 0, within moments of losing a peer. Kubernetes reports that loss
//! much later: a kubelet's kill once the pod has stopped, and a dead node after most of a minute.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use slipway_resources::lifecycle::Outcome;
use slipway_resources::time::Saturating;

use super::nodes::NODE_GRACE;
use super::outcomes::Ended;
use super::verdict::{DELETED, Stop};
use super::{Pass, Slot};
use crate::observe::{PodPhase, PodView};

pub(super) const PEER_DISRUPTED: &str = "PeerDisrupted";
/// How long a live kubelet is given to report on its pods.
pub(super) const PEER_SETTLING: SignedDuration = SignedDuration::from_secs(3);
/// A peer that neither shows life nor is called lost for this long is not waited for.
pub(super) const LONGEST_WAIT: SignedDuration = SignedDuration::from_mins(2);
/// How far two machines' clocks are taken to differ.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(2);

/// The span of time in which a peer was being taken away, and so a failure may be its doing.
pub(super) struct DisruptionWindow {
    span: Option<(Timestamp, Timestamp)>,
    /// Some pod's node does not answer, so that pod cannot be stopped.
    pub is_node_out: bool,
}

impl DisruptionWindow {
    pub fn of(pass: &Pass, ended: &[Ended], stopping: &[(Slot, &PodView, Stop)]) -> Self {
        let (now, record) = (pass.seen.now, &pass.draft.record);
        // Pods that we deleted after a crash did not cause it.
        let is_ours =
            |reason: &str| reason == DELETED && record.draining && record.settling_since.is_some();
        let stopping = stopping
            .iter()
            .filter(|(_, pod, stop)| pod.phase == PodPhase::Running && !is_ours(&stop.reason));
        let stopping = stopping.map(|(_, _, stop)| (stop.since, now));
        let taken = ended.iter().filter(|it| it.hurts_peers() && !is_ours(&it.ending.reason));
        let taken = taken.map(|Ended { ending, .. }| {
            let (since, end) = (ending.stopped_at, ending.finished_at);
            // A container that went with its node has the time of the reboot.
            (since.unwrap_or(end.minus(NODE_GRACE)), end)
        });
        let out = pass.live_pods().into_iter().filter(|(_, pod)| !pod.is_terminal());
        let out = out.filter_map(|(_, pod)| pass.seen.unreachable_since(pod));
        let missed = record.settling_since.filter(|since| pass.has_missed_heartbeat(*since));
        let silent = Vec::from_iter(out.chain(missed).map(|since| (since.minus(NODE_GRACE), now)));
        let is_node_out = !silent.is_empty();
        let spans = stopping.chain(taken).chain(silent);
        let span = spans.reduce(|(from, to), (start, end)| (from.min(start), to.max(end)));
        // A loss that comes to light while a crash waits for its peers may have begun long before.
        let earliest =
            record.settling_since.map_or(Timestamp::MAX, |since| since.minus(NODE_GRACE));
        Self { span: span.map(|(from, to)| (from.min(earliest), to)), is_node_out }
    }

    /// Whether the attempt failed because a peer was taken away.
    pub fn explains(&self, pass: &Pass, Ended { pod, ending, .. }: &Ended) -> bool {
        let window = pass.seen.rules.disruption_window;
        let earlier = pass.draft.record.disrupted_at.map(|at| (at.minus(window), at));
        let covers = |(from, to): (Timestamp, Timestamp)| {
            // A pod made since then never had that peer.
            pod.created <= to
                && (from.minus(CLOCK_SKEW)..=to.plus(window)).contains(&ending.finished_at)
        };
        ending.outcome == Outcome::Failed
            && !ending.passed_limit
            && self.span.into_iter().chain(earlier).any(covers)
    }
}

impl<'a> Pass<'a> {
    /// Whether a crash, first seen at `since`, must wait to be judged. `peers` have not ended.
    pub(super) fn awaits_peers(
        &mut self,
        crash: &Ended,
        peers: &[(Slot, &'a PodView)],
        since: Timestamp,
    ) -> bool {
        // The crashed pod's own node has just shown life, by reporting it.
        let nodes = peers.iter().filter_map(|(_, pod)| pod.node.as_ref());
        let nodes: BTreeSet<&String> =
            nodes.filter(|node| Some(*node) != crash.pod.node.as_ref()).collect();
        let has_none = if crash.in_place { nodes.is_empty() } else { peers.is_empty() };
        if has_none {
            return false;
        }
        let name = &crash.pod.meta.name;
        if self.awaits_killed_peer(crash, peers) {
            return true;
        }
        if self.draft.has_come(since.plus(LONGEST_WAIT)) {
            return !self.knows_kills(peers, since);
        }
        if self.draft.has_come(since.plus(PEER_SETTLING)) {
            let shown_at = self.life_shown_at(&nodes, since);
            // A kubelet that has rebooted renews its Lease before it reports on its pods.
            let has_settled =
                shown_at.is_some_and(|at| self.draft.has_come(at.plus(PEER_SETTLING)));
            if self.knows_kills(peers, since) && has_settled {
                return false;
            }
        }
        let message =
            format!("Pod {name} has failed. Checking that its peers and their nodes are alive.");
        self.draft.wait("ConfirmingOutcome", message);
        true
    }

    /// Whether a peer that was killed before this exit has yet to stop. Only its last status will
    /// say whether that was for its own fault.
    fn awaits_killed_peer(&mut self, exit: &Ended, peers: &[(Slot, &'a PodView)]) -> bool {
        let killed = peers.iter().filter_map(|&(slot, pod)| {
            let kill =
                self.stop_under_way(slot, pod).filter(|kill| kill.at <= exit.ending.finished_at)?;
            Some((kill.at.plus(pod.termination_grace + LONGEST_WAIT), &pod.meta.name))
        });
        let Some((_, peer)) = killed.max().filter(|(until, _)| !self.draft.has_come(*until)) else {
            return false;
        };
        let message =
            format!("Pod {} has exited. Waiting for its peer {peer} to stop.", exit.pod.meta.name);
        self.draft.wait("ConfirmingOutcome", message);
        true
    }

    /// Whether a rank exited 0 after its world had begun to break up. `None` until that is known.
    /// Of its peers, `open` have not ended, and `killed` did not end by themselves.
    pub(super) fn was_cut_short(
        &mut self,
        rank: &Ended,
        open: &[(Slot, &'a PodView)],
        killed: &[(Slot, &'a PodView)],
    ) -> Option<bool> {
        if !self.is_rank(rank.slot) || self.job.total_replicas() == 1 || self.draft.is_finished() {
            return Some(false);
        }
        let ended = rank.ending.finished_at;
        if self.draft.record.interrupted_at.is_some_and(|at| at <= ended) {
            return Some(true);
        }
        // Any other rank's success is undone if the job restarts.
        if !self.completes_job(rank.slot) {
            return Some(false);
        }
        if !self.draft.record.draining && self.awaits_killed_peer(rank, open) {
            return None;
        }
        let peers = open.iter().chain(killed).copied();
        let peers = Vec::from_iter(peers.filter(|(slot, _)| self.is_rank(*slot)));
        let was_lost = |(slot, pod): &(Slot, &'a PodView)| {
            let deleted = pod.deletion.and_then(|deletion| deletion.requested_at);
            let killed = self.stop_under_way(*slot, pod).map(|kill| kill.at);
            // When a drain began is on record, and only a kill that came before it adds anything.
            let is_news =
                |at: &Timestamp| !self.draft.record.draining || deleted.is_none_or(|it| *at < it);
            let times =
                [deleted.filter(is_news), killed.filter(is_news), self.seen.unreachable_since(pod)];
            times.into_iter().flatten().any(|at| at <= ended)
        };
        if peers.iter().any(was_lost) {
            return Some(true);
        }
        self.knows_kills(&peers, ended).then_some(false)
    }

    /// Whether the job succeeds if this one replica now does, as with a master or a launcher.
    pub(super) fn completes_job(&self, (role, index): Slot) -> bool {
        let mut progress = self.outcomes();
        let own = progress.0.entry(&self.job.roles[role].name).or_default();
        own.succeeded += 1;
        own.first_succeeded |= index == 0;
        self.job.has_succeeded(&progress)
    }
}
