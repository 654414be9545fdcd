//! What pods really request. A job uses the larger of that and its grants.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use slipway_messages::internal::Identity;
use slipway_resources::demand::Resources;
use slipway_resources::quantity::Quantity;

use super::job::Job;
use super::{Labels, QuotaCache, sanitize};
use crate::schedule::Uid;

/// How far the watch of pods is expected to lag behind a reconciler's report that they are gone.
pub const WATCH_LAG: SignedDuration = SignedDuration::from_secs(5);

/// A pod that is neither gated nor finished.
#[derive(Clone, Debug, Default)]
pub struct ActivePod {
    pub uid: String,
    /// Its top owner, with that one's labels.
    pub job: Identity,
    pub labels: Labels,
    pub requests: Resources,
    pub node: Option<Arc<str>>,
    /// `None` until it has a node that is known.
    pub node_labels: Option<Arc<Labels>>,
}

/// What is remembered of an active pod, to take it out of its job's total again.
pub struct CountedPod {
    job: Uid,
    node: Option<Arc<str>>,
    requests: Arc<Resources>,
}

/// A job's active pods.
#[derive(Default)]
pub struct JobPods {
    pub total: Resources,
    /// How many are on each node, by what they request.
    pub bound: BTreeMap<(Arc<str>, Arc<Resources>), u32>,
    pub unbound: u32,
    /// Of the node that one of them was last seen on. It gives the flavor where no grant does.
    pub node_labels: Option<Arc<Labels>>,
    /// The last pod's requests, which the next is likely to share.
    latest: Arc<Resources>,
}

impl JobPods {
    fn insert(&mut self, CountedPod { node, requests, .. }: &CountedPod) {
        add(&mut self.total, requests, 1);
        match node {
            Some(node) => *self.bound.entry((node.clone(), requests.clone())).or_default() += 1,
            None => self.unbound += 1,
        }
    }

    fn remove(&mut self, CountedPod { node, requests, .. }: CountedPod) {
        add(&mut self.total, &requests, -1);
        let Some(key) = node.map(|node| (node, requests)) else { return self.unbound -= 1 };
        if let Some(count) = self.bound.remove(&key).filter(|count| *count > 1) {
            self.bound.insert(key, count - 1);
        }
    }
}

impl QuotaCache {
    /// Replaces all pods. Nothing is granted until this has been called.
    pub fn sync_pods(&mut self, pods: Vec<ActivePod>, now: Timestamp) {
        let present = HashSet::<_>::from_iter(pods.iter().map(|pod| &pod.uid));
        let gone = Vec::from_iter(self.pods.keys().filter(|uid| !present.contains(uid)).cloned());
        pods.into_iter().for_each(|pod| self.set_pod(pod, now));
        gone.iter().for_each(|uid| self.remove_pod(uid, now));
        self.has_listed_pods = true;
    }

    /// Nothing more is granted until [`Self::sync_pods`] is called again.
    pub fn await_pods(&mut self) {
        self.has_listed_pods = false;
    }

    pub fn set_pod(&mut self, pod: ActivePod, now: Timestamp) {
        let ActivePod { uid: pod_uid, job: identity, labels, requests, node, node_labels } = pod;
        let uid = Uid::from(identity.uid.as_str());
        let requests = sanitize::of_pod(requests);
        if self.pods.get(&pod_uid).is_some_and(|old| old.job != uid) {
            self.remove_pod(&pod_uid, now);
        }
        let old = self.pods.remove(&pod_uid);
        let job = self.jobs.entry(uid.clone()).or_insert_with(|| Job::new(identity).into());
        let before = job.excess();
        let mut has_moved = false;
        if !job.has_claim() && job.labels != labels {
            job.labels = labels;
            has_moved = true;
        }
        if node_labels.is_some() && job.pods.node_labels != node_labels {
            job.pods.node_labels = node_labels;
            has_moved = true;
        }
        if *job.pods.latest != requests {
            job.pods.latest = Arc::new(requests);
        }
        let counted = CountedPod { job: uid.clone(), node, requests: job.pods.latest.clone() };
        job.pods.insert(&counted);
        old.into_iter().for_each(|old| job.pods.remove(old));
        self.pods.insert(pod_uid, counted);
        self.seating.stale.insert(uid.clone());
        // Pods within their grant, as most are, change nothing in the pool.
        if job.excess() != before || (has_moved && !before.is_empty()) {
            self.update_job(&uid, |_| Vec::new());
        }
    }

    /// The pod has finished, or is gone.
    pub fn remove_pod(&mut self, pod_uid: &str, now: Timestamp) {
        let Some(counted) = self.pods.remove(pod_uid) else { return };
        let uid = counted.job.clone();
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let before = job.excess();
        job.pods.remove(counted);
        self.seating.stale.insert(uid.clone());
        if job.excess() != before {
            self.update_job(&uid, |_| Vec::new());
        }
        self.release_stopped_workload(&uid, now);
    }

    /// Pods that outlast their job's grant by more than the watch's lag are there to stay.
    pub(super) fn expire_releases(&mut self, now: Timestamp) {
        while let Some((until, uid)) = self.releases.pop_first() {
            if until > now {
                self.releases.insert((until, uid));
                return;
            }
            self.update_job(&uid, |job| {
                job.releasing_until.take_if(|it| *it == until);
                Vec::new()
            });
        }
    }
}

/// Adds or, with a `sign` of -1, subtracts. What is not positive is dropped.
pub fn add(total: &mut Resources, amounts: &Resources, sign: i128) {
    for (name, amount) in amounts {
        let sum = total.get(name).map_or(0, |it| it.nanos()) + sign * amount.nanos();
        match amount.with_nanos(sum) {
            sum if sum > Quantity::ZERO => total.insert(name.clone(), sum),
            _ => total.remove(name),
        };
    }
}
