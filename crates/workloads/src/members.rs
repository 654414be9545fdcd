//! The pods and Jobs of each Workload.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use slipway_reconcile::{Key, Meta};

use crate::job::JobView;
use crate::{Ancestry, TrackedPod};

#[derive(Clone, Debug)]
pub(crate) struct TrackedJob {
    pub view: Arc<JobView>,
    pub ancestry: Arc<Ancestry>,
}

#[derive(Clone, Debug)]
pub(crate) enum Member {
    Pod(Arc<TrackedPod>),
    Job(TrackedJob),
}

/// Of one Workload, oldest first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Members {
    pub pods: Vec<Arc<TrackedPod>>,
    pub jobs: Vec<TrackedJob>,
}

#[derive(Default)]
pub(crate) struct Index {
    /// By the Workload's key, and then by UID.
    members: HashMap<Key, BTreeMap<String, Member>>,
    keys: HashMap<String, Key>,
}

impl Member {
    fn meta(&self) -> &Meta {
        match self {
            Self::Pod(pod) => &pod.meta,
            Self::Job(job) => &job.view.meta,
        }
    }

    fn key(&self) -> Key {
        let ancestry = match self {
            Self::Pod(pod) => &pod.ancestry,
            Self::Job(job) => &job.ancestry,
        };
        Key::new(&ancestry.namespace, &ancestry.top.workload_name())
    }
}

impl Index {
    pub fn get(&self, uid: &str) -> Option<&Member> {
        self.members.get(self.keys.get(uid)?)?.get(uid)
    }

    /// Returns the Workloads that it changes. The responses to our writes are stored too, so an
    /// older version is ignored.
    pub fn put(&mut self, member: Member) -> Vec<Key> {
        let Meta { uid, version, .. } = member.meta().clone();
        if self.get(&uid).is_some_and(|known| known.meta().version > version) {
            return Vec::new();
        }
        let key = member.key();
        let left = self.remove(&uid).into_iter().filter(|left| *left != key);
        let changed = left.chain([key.clone()]).collect();
        self.members.entry(key.clone()).or_default().insert(uid.clone(), member);
        self.keys.insert(uid, key);
        changed
    }

    /// Like [`Self::put`], for the response to a write, which may come after the member has gone.
    pub fn update(&mut self, member: Member) -> Vec<Key> {
        if self.keys.contains_key(&member.meta().uid) { self.put(member) } else { Vec::new() }
    }

    pub fn remove(&mut self, uid: &str) -> Vec<Key> {
        let Some(key) = self.keys.remove(uid) else { return Vec::new() };
        let members = self.members.entry(key.clone()).or_default();
        members.remove(uid);
        if members.is_empty() {
            self.members.remove(&key);
        }
        vec![key]
    }

    pub fn members(&self, key: &Key) -> Members {
        self.members.get(key).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }
}

impl FromIterator<Member> for Members {
    fn from_iter<I: IntoIterator<Item = Member>>(all: I) -> Self {
        let mut members = Self::default();
        for member in all {
            match member {
                Member::Pod(pod) => members.pods.push(pod),
                Member::Job(job) => members.jobs.push(job),
            }
        }
        members
            .pods
            .sort_by(|a, b| (a.created_at, &a.meta.name).cmp(&(b.created_at, &b.meta.name)));
        members.jobs.sort_by_key(|job| job.view.created_at);
        members
    }
}

impl Members {
    /// That of the newest member, since an owner's labels are read only when a member changes.
    pub fn ancestry(&self) -> Option<&Ancestry> {
        let of_job = self.jobs.last().map(|job| &*job.ancestry);
        of_job.or_else(|| Some(&*self.pods.last()?.ancestry))
    }

    /// Whether any member uses quota, or waits for it.
    pub fn has_work(&self) -> bool {
        let is_at_work = |pod: &Arc<TrackedPod>| pod.uses_quota() || pod.is_waiting();
        self.pods.iter().any(is_at_work) || self.jobs.iter().any(|job| job.view.wants_pods())
    }

    /// The latest `resourceVersion` among them.
    pub fn version(&self) -> u64 {
        let pods = self.pods.iter().map(|pod| pod.meta.version);
        pods.chain(self.jobs.iter().map(|job| job.view.meta.version)).max().unwrap_or(0)
    }
}
