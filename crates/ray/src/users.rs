//! Which jobs run on each cluster, so that a change to a cluster or its pods enqueues only those.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use slipway_reconcile::Key;

#[derive(Default)]
pub struct ClusterUsers(Mutex<Index>);

#[derive(Default)]
struct Index {
    cluster_by_job: HashMap<Key, Key>,
    jobs_by_cluster: BTreeSet<(Key, Key)>,
}

impl ClusterUsers {
    pub fn set(&self, job: &Key, cluster: Option<&Key>) {
        let mut index = self.0.lock();
        if let Some(previous) = index.cluster_by_job.remove(job) {
            index.jobs_by_cluster.remove(&(previous, job.clone()));
        }
        if let Some(cluster) = cluster {
            index.cluster_by_job.insert(job.clone(), cluster.clone());
            index.jobs_by_cluster.insert((cluster.clone(), job.clone()));
        }
    }

    pub fn of(&self, cluster: &Key) -> Vec<Key> {
        let index = self.0.lock();
        let from = index.jobs_by_cluster.range((cluster.clone(), Key::default())..);
        from.take_while(|(key, _)| key == cluster).map(|(_, job)| job.clone()).collect()
    }
}
