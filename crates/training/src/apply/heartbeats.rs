//! Reads the Leases that kubelets renew to show that their nodes are alive.

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::core::ApiResource;

use super::Apply;
use crate::memory::{Heartbeat, LeaseRead};
use crate::share::LARGEST_SHARE;

const NAMESPACE: &str = "kube-node-lease";
/// A kubelet renews its Lease this many times within the Lease's duration.
const RENEWALS: i32 = 4;

impl Apply<'_> {
    /// A Lease that cannot be read counts as missing, and is read again.
    pub(super) async fn read_heartbeats(&self, since: Timestamp, nodes: Vec<String>) {
        let resource = ApiResource::erase::<Lease>(&());
        let leases = &self.kube().objects(&resource, NAMESPACE);
        let read = |node: String| async move {
            let at = Timestamp::now();
            let lease = leases.get::<Lease>(&node).await.inspect_err(|error| {
                tracing::warn!(node, %error, "cannot read a node's Lease");
            });
            (node, LeaseRead { at, heartbeat: lease.ok().flatten().and_then(heartbeat) })
        };
        let reads = stream::iter(nodes).map(read).buffer_unordered(LARGEST_SHARE).collect().await;
        self.memory.lock().leases.record(since, reads);
    }
}

fn heartbeat(lease: Lease) -> Option<Heartbeat> {
    let spec = lease.spec?;
    let interval = SignedDuration::from_secs(spec.lease_duration_seconds?.into()) / RENEWALS;
    Some(Heartbeat { renewed_at: spec.renew_time?.0, interval })
}
