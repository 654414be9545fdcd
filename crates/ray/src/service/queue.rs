//! A service's claim, which covers all of its clusters. Each has its own roles in the grant, so an
//! upgrade takes exactly what both clusters need.

use std::collections::BTreeMap;

use slipway_reconcile::View;
use slipway_reconcile::claim::{Scheduling, WorkloadState};
use slipway_resources::claim::{Cause, QueueReason};
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{RayClusterSpec, RayServiceSpec, check_cluster};

use super::{OwnedCluster, ServicePlanner};
use crate::cluster::stopping;
use crate::observe::{ClusterView, PodView, RayObject};
use crate::queue::{self, Claimant, Needs, scope_of};
use crate::record::State;
use crate::render::{self, ParsedCluster};

impl<'a> ServicePlanner<'a> {
    /// Moves the claim on. `spec` is `None` if no cluster is to be made from it.
    pub(super) fn follow_claim(&mut self, spec: Option<&RayServiceSpec>, phase: Phase) {
        let status = &self.observed.view.status;
        let mut needs = self.present_needs();
        let planned = spec.and_then(|_| self.planned_cluster());
        let mut planned = planned.as_ref().and_then(ParsedCluster::read);
        let mut new = Needs::new(self.observed.queues);
        if let Some(cluster) = &planned {
            let scope = self.scope(cluster.name());
            want(&mut new, &scope, cluster, None);
            if self.may_ask_for_pending(&needs) {
                needs.shape = needs.shape.union(&new.shape);
            } else {
                planned = None;
            }
        }
        let live = self.live_clusters().filter_map(|it| ParsedCluster::read(it.object()));
        let specs: Vec<RayClusterSpec> = live.chain(planned).map(|it| it.spec).collect();
        let has_demand = !specs.is_empty() || spec.is_some() || phase == Phase::Suspended;
        let message = self.record.message.clone();
        let claimant = Claimant {
            object: self.service,
            needs: &needs,
            state: match phase {
                Phase::Suspended => WorkloadState::Suspended,
                Phase::Queued => WorkloadState::Queued,
                Phase::Failed => WorkloadState::Finished,
                _ => WorkloadState::Active,
            },
            message: &message,
            pod_specs: has_demand.then(|| specs.iter().flat_map(queue::pod_specs).collect()),
            deadline: None,
            scheduling: match self.active {
                Some(_) => Scheduling::Complete,
                None => needs.scheduling(self.record.claim.as_ref()),
            },
            now: self.observed.now,
        };
        let slots = [&status.active_service_status, &status.pending_service_status];
        let has_run = slots.iter().any(|slot| !slot.ray_cluster_name.is_empty());
        self.queue_wait = claimant.follow(&mut self.record, has_run, &mut self.plan);
        self.has_room_for_pending =
            queue::has_room(self.record.claim.as_ref(), self.observed.queues, &new.shape);
    }

    /// What the clusters that exist need, and the pods that have outlived theirs.
    fn present_needs(&self) -> Needs<'a> {
        let mut needs = Needs::new(self.observed.queues);
        for owned in self.observed.clusters {
            let (object, scope) = (owned.object(), self.scope(owned.name()));
            // Anyone may edit the cluster, and only a valid one can be rendered.
            let is_valid = !check_cluster(&object.manifest()).has_errors();
            if let Some(cluster) = ParsedCluster::read(object).filter(|_| is_valid) {
                want(&mut needs, &scope, &cluster, Some(owned));
            }
            needs.keep_pods(&scope, owned.pods.iter().map(|pod| &**pod));
            needs.keep_cluster(&object.meta);
        }
        let mut leftovers = BTreeMap::<&str, Vec<&PodView>>::new();
        for pod in self.observed.leftovers {
            leftovers.entry(&pod.cluster.name).or_default().push(pod);
        }
        for (cluster, pods) in leftovers {
            needs.keep_pods(&self.scope(cluster), pods.into_iter());
        }
        needs
    }

    /// The pending cluster, if it has yet to be created.
    fn planned_cluster(&self) -> Option<RayObject> {
        let exists = self.observed.clusters.iter().any(|it| it.name() == self.pending_name);
        if self.pending_name.is_empty() || exists {
            return None;
        }
        let manifest = render::cluster_of(self.service, &self.pending_name);
        Some(ClusterView::read(serde_json::from_value(manifest).ok()?)?.1.object)
    }

    /// The clusters that exist go first, so that an upgrade which waits does not keep the one that
    /// serves from growing, and is not adopted with it.
    fn may_ask_for_pending(&self, present: &Needs) -> bool {
        let claim = self.record.claim.as_ref();
        present.pod_counts().0 == 0
            || queue::has_room(claim, self.observed.queues, &present.shape)
            || queue::granted_clusters(&self.service.key.name, claim).contains(&self.pending_name)
    }

    fn scope(&self, cluster: &str) -> String {
        scope_of(&self.service.key.name, cluster).unwrap_or_default()
    }

    /// If the service has no grant, deletes its clusters and returns its state. Its Services stay.
    pub(super) fn wait_in_queue(&mut self) -> Option<State> {
        if self.record.phase != Phase::Queued {
            return None;
        }
        self.active = None;
        self.delete_clusters();
        let owned = self.observed.clusters.iter();
        let mut pods = owned.clone().flat_map(|it| &it.pods).chain(self.observed.leftovers);
        let deleted = owned.map(|it| format!("Waiting for cluster {} to go.", it.name())).next();
        let left = pods.find(|pod| !pod.is_terminal).map(|pod| stopping(pod)).or(deleted);
        Some(State::queued(&self.record, self.queue_wait.clone(), left))
    }

    /// Adds to the state of a service that has a grant why it waits for a larger one.
    pub(super) fn with_queue_wait(&self, state: State) -> State {
        let Some(Cause { reason, mut message }) = self.queue_wait.clone() else { return state };
        let is_held_up = !self.pending_name.is_empty() && !self.has_room_for_pending;
        if self.active.is_some() && state.phase == Phase::Degraded {
            return State::new(state.phase, state.reason, format!("{} {message}", state.message));
        }
        if let Some(active) = self.active.filter(|_| is_held_up) {
            let (old, new) = (active.name(), &self.pending_name);
            message =
                format!("Cluster {old} serves while cluster {new} waits for quota. {message}");
            if reason.parse() == Ok(QueueReason::NeverFits) {
                message += " An upgrade needs room for both clusters. Raise the quota, or suspend \
                            and resume the service, which stops the old cluster first.";
            }
        }
        State::waiting(state.phase, Cause { reason, message })
    }
}

fn want(needs: &mut Needs, scope: &str, cluster: &ParsedCluster, owned: Option<&OwnedCluster>) {
    if cluster.object.meta.deleting {
        needs.want_head(scope, cluster);
    } else if cluster.spec.suspend != Some(true) {
        let pods = owned.into_iter().flat_map(|it| &it.pods);
        needs.want_cluster(scope, cluster, pods.map(|pod| &**pod));
    }
}
