//! Whether nodes are alive, by the Leases that their kubelets renew.
//!
//! Ray fails a job for a dead worker well before Kubernetes marks the worker's node. So a failure
//! is the job's own only once each node has renewed its Lease since.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::core::ApiResource;
use slipway_reconcile::Kube;

use crate::observe::NodeLiveness;

const NAMESPACE: &str = "kube-node-lease";
const CONCURRENT_READS: usize = 8;
/// A kubelet renews its Lease this many times within the Lease's duration.
const RENEWALS: i32 = 4;
const MIN_READ_INTERVAL: SignedDuration = SignedDuration::from_secs(2);
/// By then Kubernetes has marked the pods of a dead node, so one with no Lease counts as alive.
const NODE_GRACE: SignedDuration = SignedDuration::from_secs(60);

/// What has been read since one failure, by node.
#[derive(Clone, Default)]
pub struct Heartbeats(BTreeMap<String, Node>);

#[derive(Clone)]
struct Node {
    first: Read,
    last_read_at: Timestamp,
    /// `None` until it is known.
    is_alive: Option<bool>,
}

#[derive(Clone, Copy)]
struct Read {
    at: Timestamp,
    /// The last renewal, by the node's clock, and the time between renewals.
    renewal: Option<(Timestamp, SignedDuration)>,
}

impl Heartbeats {
    /// Reads the Leases that are due. Call it again for as long as a node is awaited.
    pub async fn check(&mut self, kube: &Kube, nodes: BTreeSet<&str>) -> NodeLiveness {
        let resource = ApiResource::erase::<Lease>(&());
        let leases = &kube.objects(&resource, NAMESPACE);
        let now = Timestamp::now();
        let is_due = |node: &Node| {
            node.is_alive.is_none() && now.duration_since(node.last_read_at) >= MIN_READ_INTERVAL
        };
        let due = nodes.iter().filter(|name| self.0.get(**name).is_none_or(is_due));
        let read = |name: String| async move {
            let lease = leases.get::<Lease>(&name).await;
            // An API server that does not answer says nothing about the node.
            let lease = match lease {
                Err(error) if error.code() != Some(403) => return None,
                lease => lease.ok().flatten(),
            };
            Some((name, Read { at: Timestamp::now(), renewal: lease.and_then(renewal) }))
        };
        let due = Vec::from_iter(due.map(|name| (*name).to_owned()));
        let reads: Vec<_> = stream::iter(due).map(read).buffered(CONCURRENT_READS).collect().await;
        reads.into_iter().flatten().for_each(|(name, read)| self.record(name, read));
        self.liveness(&nodes)
    }

    /// Clocks of different machines are never compared.
    fn record(&mut self, name: String, read: Read) {
        let new = Node { first: read, last_read_at: read.at, is_alive: None };
        let node = self.0.entry(name).or_insert(new);
        let waited = read.at.duration_since(node.first.at);
        let since_last_read = read.at.duration_since(node.last_read_at);
        node.last_read_at = read.at;
        let Some(((first, interval), (latest, _))) = node.first.renewal.zip(read.renewal) else {
            return node.is_alive = (waited >= NODE_GRACE).then_some(true);
        };
        let interval = interval.max(MIN_READ_INTERVAL);
        let gap = latest.duration_since(first);
        if gap.is_zero() {
            node.is_alive = (waited >= interval * 2).then_some(false);
        } else if gap <= interval * 3 / 2 {
            node.is_alive = Some(true);
        } else if since_last_read < interval {
            node.is_alive = Some(false);
        } else {
            // A punctual renewal may have come and gone between the two reads.
            node.first = read;
        }
    }

    fn liveness(&self, nodes: &BTreeSet<&str>) -> NodeLiveness {
        let is_alive = |name: &str| self.0.get(name).and_then(|node| node.is_alive);
        let find =
            |wanted| nodes.iter().find(|name| is_alive(name) == wanted).map(|it| (*it).into());
        let missed = find(Some(false)).map(NodeLiveness::Missed);
        missed.or_else(|| find(None).map(NodeLiveness::Awaited)).unwrap_or_default()
    }
}

fn renewal(lease: Lease) -> Option<(Timestamp, SignedDuration)> {
    let spec = lease.spec?;
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds?.into());
    Some((spec.renew_time?.0, (duration / RENEWALS).min(NODE_GRACE)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_alive_only_if_it_renews_on_time() {
        let time = |second| Timestamp::from_second(second).unwrap();
        let (awaited, missed) =
            (NodeLiveness::Awaited("n".into()), NodeLiveness::Missed("n".into()));
        // Each read is when it was made, and the renewal that it shows by a clock that is far off.
        for (reads, expected) in [
            (&[(0, Some(900)), (8, Some(900))][..], &awaited),
            (&[(0, Some(900)), (8, Some(910))], &NodeLiveness::Alive),
            (&[(0, Some(900)), (12, Some(900)), (20, Some(900))], &missed),
            (&[(0, Some(900)), (2, Some(925))], &missed),
            (&[(0, Some(900)), (40, Some(940))], &awaited),
            (&[(0, Some(900)), (40, Some(940)), (48, Some(950))], &NodeLiveness::Alive),
            (&[(0, None), (58, None)], &awaited),
            (&[(0, None), (60, None)], &NodeLiveness::Alive),
        ] {
            let mut heartbeats = Heartbeats::default();
            for (at, renewed) in reads {
                let renewal = renewed.map(|at| (time(at), SignedDuration::from_secs(10)));
                heartbeats.record("n".into(), Read { at: time(*at), renewal });
            }
            assert_eq!(heartbeats.liveness(&["n"].into()), *expected, "{reads:?}");
        }
    }
}
