//! Creates and deletes the replicas of each worker group. The hosts of a replica are created and
//! deleted together.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};
use slipway_resources::ray::WorkerGroupSpec;

use super::{ClusterPlanner, why_ended};
use crate::observe::PodView;
use crate::plan::{Action, suffix};
use crate::render::WorkerIdentity;

/// A larger group is created over several passes, so that other clusters are not delayed.
const MAX_CREATES_PER_GROUP: usize = 200;
/// The size of the pods that one pass creates, divided among the groups. Each group may always
/// create one replica.
const MAX_CREATED_BYTES: usize = 4 << 20;

/// The pods of one replica: one for each host.
type Replica<'a> = Vec<&'a PodView>;

impl<'a> ClusterPlanner<'a> {
    pub(super) fn sync_workers(&mut self) {
        let mut by_group = HashMap::<&str, Vec<_>>::new();
        for pod in self.pods().filter(|pod| !pod.is_head) {
            by_group.entry(&pod.group).or_default().push(pod);
        }
        for group in self.cluster.spec.worker_group_specs.clone() {
            let pods = by_group.remove(group.group_name.as_str()).unwrap_or_default();
            if group.suspend == Some(true) {
                self.delete(pods, "the group is suspended");
            } else {
                self.sync_group(&group, &pods);
            }
        }
        self.delete(by_group.into_values().flatten(), "the group is no longer in the spec");
    }

    fn sync_group(&mut self, group: &WorkerGroupSpec, pods: &[&'a PodView]) {
        // Names in `workersToDelete` that are not pods of this group are ignored.
        let named = group.scale_strategy.iter().flat_map(|it| &it.workers_to_delete);
        let named: HashSet<_> = named.collect();
        let mut kept = Vec::new();
        let mut new = Vec::new();
        let mut to_delete = Vec::new();
        for replica in replicas(group, pods) {
            if replica.iter().any(|pod| named.contains(&pod.meta.name)) {
                to_delete.extend(replica);
            } else if let Some(why) = self.why_broken(group, &replica) {
                self.replace(replica, &why);
            } else {
                kept.push(replica);
            }
        }
        self.delete(to_delete, "it is in workersToDelete");

        let desired = group.desired_replicas() as usize;
        // Under autoscaling only `workersToDelete` shrinks a group, as the autoscaler knows which
        // workers are idle.
        if kept.len() > desired && !self.cluster.spec.autoscales() {
            kept.sort_by_key(|replica| {
                (!replica.iter().all(|pod| pod.is_ready()), replica[0].index, replica[0].created)
            });
            self.delete(kept.split_off(desired).concat(), "the group has shrunk");
        }
        let role = &group.group_name.to_lowercase();
        let share = MAX_CREATED_BYTES / self.cluster.spec.worker_group_specs.len();
        let max_creates = (share / group.pod_bytes()).clamp(1, MAX_CREATES_PER_GROUP);
        for replica in kept.iter().filter(|replica| replica.len() < group.hosts() as usize) {
            if new.len() >= max_creates {
                break;
            }
            let index = replica[0].index.unwrap_or(0);
            let name = replica[0].replica.as_deref().unwrap_or_default();
            let present: HashSet<u32> = replica.iter().filter_map(|pod| pod.host).collect();
            let missing = (0..group.hosts()).filter(|host| !present.contains(host));
            let missing = missing.map(|host| self.worker(group, index, name, host)).collect();
            new.extend(self.admit(role, missing).unwrap_or_default());
        }
        let taken: HashSet<u32> = pods.iter().filter_map(|pod| pod.index).collect();
        let free = (0..).filter(|index| !taken.contains(index));
        let delayed = self.memory.backoffs.count_delayed(&group.group_name, self.observed.now);
        for index in free.take(desired.saturating_sub(kept.len() + delayed)) {
            if new.len() >= max_creates {
                break;
            }
            let seed = json!([self.cluster.object.meta.uid, index, self.observed.now]);
            let replica = &WorkerIdentity::replica_name(group, &suffix(&seed));
            let hosts = (0..group.hosts()).map(|host| self.worker(group, index, replica, host));
            let Some(hosts) = self.admit(role, hosts.collect()) else { break };
            new.extend(hosts);
        }
        if !new.is_empty() {
            self.plan.actions.push(Action::CreatePods(new));
        }
    }

    /// Why the replica must be replaced, or `None` if it can stay.
    fn why_broken(&self, group: &WorkerGroupSpec, replica: &Replica) -> Option<String> {
        if let Some(ended) = replica.iter().find(|pod| self.is_due_for_replacement(pod)) {
            return Some(why_ended(ended));
        }
        // A replica whose creation was interrupted can be completed, if none of its pods runs yet.
        let can_be_completed = replica.iter().all(|pod| !pod.running && pod.host.is_some());
        let lacks_hosts = replica.len() < group.hosts() as usize && !can_be_completed;
        (lacks_hosts || replica.iter().any(|pod| pod.meta.deleting))
            .then(|| "its replica has lost a host".to_owned())
    }

    fn worker(&self, group: &WorkerGroupSpec, index: u32, replica: &str, host: u32) -> Value {
        let identity = WorkerIdentity { index, replica, host };
        self.cluster.worker_pod(group, &identity, self.observed.domain)
    }
}

fn replicas<'a>(group: &WorkerGroupSpec, pods: &[&'a PodView]) -> Vec<Replica<'a>> {
    let mut named = BTreeMap::<&str, Replica>::new();
    let mut unlabelled = Vec::new();
    for &pod in pods {
        match &pod.replica {
            Some(name) => named.entry(name).or_default().push(pod),
            None if pod.meta.deleting => {}
            None => unlabelled.push(pod),
        }
    }
    // Older KubeRay did not label hosts, but created those of a replica consecutively.
    unlabelled.sort_by_key(|pod| pod.created);
    let unnamed = unlabelled.chunks(group.hosts() as usize).map(<[_]>::to_vec);
    named.into_values().chain(unnamed).collect()
}
