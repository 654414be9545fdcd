//! A bare cluster's claim, and the pods of any cluster that wait for quota.

use serde_json::Value;
use slipway_reconcile::claim::WorkloadState;
use slipway_resources::claim::Cause;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{RayClusterStatus, RayRecord};

use super::{ClusterPlanner, Observed, stopping};
use crate::plan::Plan;
use crate::queue::{self, Claimant, Needs, Share, role_of};
use crate::render::ParsedCluster;

/// Moves a bare cluster's claim on, and returns why it waits for a grant. `cluster` is `None` if
/// the spec is not valid.
pub fn follow_claim(
    plan: &mut Plan<RayClusterStatus>,
    observed: &Observed,
    cluster: Option<&ParsedCluster>,
    suspends: bool,
) -> Option<Cause> {
    let mut record = plan.status.slipway.take()?;
    let pods = || observed.pods.iter().map(|pod| &**pod);
    let mut needs = Needs::new(observed.queues);
    cluster.into_iter().for_each(|cluster| needs.want_cluster("", cluster, pods()));
    needs.keep_pods("", pods());
    let claimant = Claimant {
        object: &observed.view.object,
        needs: &needs,
        state: match record.phase {
            _ if suspends => WorkloadState::Suspended,
            Phase::Queued => WorkloadState::Queued,
            _ => WorkloadState::Active,
        },
        message: &observed.view.status.reason,
        pod_specs: cluster.map(|cluster| queue::pod_specs(&cluster.spec).collect()),
        deadline: None,
        scheduling: needs.scheduling(record.claim.as_ref()),
        now: observed.now,
    };
    let may_have_run =
        |it: &RayRecord| it.phase != Phase::Suspended && observed.view.status.has_been_run();
    let wait = claimant.follow(&mut record, observed.view.record().is_none_or(may_have_run), plan);
    plan.status.slipway = Some(record);
    wait
}

/// Whether a bare cluster must have no pod until it is admitted.
pub fn is_queued(status: &RayClusterStatus) -> bool {
    status.slipway.as_ref().is_some_and(|record| record.phase == Phase::Queued)
}

impl ClusterPlanner<'_> {
    /// Returns the pods if the grant has room for them, and otherwise notes why it has not.
    pub(super) fn admit(&mut self, role: &str, pods: Vec<Value>) -> Option<Vec<Value>> {
        let admitted = self.room.take(role, pods);
        if admitted.is_none() && self.withheld.is_none() {
            self.withheld = Some(self.why_withheld(role));
        }
        admitted
    }

    fn why_withheld(&self, role: &str) -> String {
        let mut old = self.pods().filter(|pod| pod.meta.deleting && !pod.is_terminal);
        let has_no_record =
            matches!(self.observed.share, Share::Own) && self.plan.status.slipway.is_none();
        match (&self.queue_wait, old.find(|pod| role_of(pod) == role)) {
            (Some(cause), _) => cause.message.clone(),
            _ if has_no_record => "It cannot ask its queue for quota, since the CRD drops \
                                   status.slipway. Apply `slipway crds`."
                .to_owned(),
            (None, Some(old)) => format!("{} Its replacement needs its quota.", stopping(old)),
            (None, None) => self.observed.share.describe_wait(),
        }
    }
}
