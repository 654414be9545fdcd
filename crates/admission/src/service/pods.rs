//! Hands the pods that use quota, and each node's usage, from the watch, which lasts for a whole
//! term, to each session.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use slipway_resources::demand::Resources;
use slipway_store::trim_labels;
use slipway_workloads::{Ancestry, PodEvent};
use tokio::sync::Notify;

use super::{Service, now};
use crate::cache::{ActivePod, QuotaCache};

#[derive(Default)]
pub struct ActivePods {
    state: Mutex<State>,
    pub changed: Notify,
}

#[derive(Default)]
struct State {
    /// By UID.
    pods: HashMap<String, Counted>,
    /// By node.
    usage: HashMap<Arc<str>, Resources>,
    unsent_usage: HashSet<Arc<str>>,
    is_listed: bool,
    /// The pods that the cache has yet to hear of. `None` if it needs them all.
    unsent: Option<HashSet<String>>,
}

/// As much of a pod as quota needs, which is a small part of it.
#[derive(PartialEq)]
struct Counted {
    ancestry: Arc<Ancestry>,
    requests: Resources,
    node: Option<Arc<str>>,
}

impl ActivePods {
    /// A new watch starts, or none runs.
    pub fn reset(&self) {
        *self.state.lock() = State::default();
        self.changed.notify_one();
    }

    /// A session has ended, and its cache with it.
    pub fn send_all_again(&self) {
        self.state.lock().unsent = None;
    }

    pub fn observe(&self, event: PodEvent) {
        let mut state = self.state.lock();
        let changed = match event {
            PodEvent::Changed { pod, .. } if pod.uses_quota() => {
                let counted = Counted {
                    ancestry: pod.ancestry.clone(),
                    requests: pod.requests.clone(),
                    node: pod.node.as_deref().map(Arc::from),
                };
                if state.pods.get(&pod.meta.uid) == Some(&counted) {
                    return;
                }
                state.pods.insert(pod.meta.uid.clone(), counted);
                Some(pod.meta.uid.clone())
            }
            PodEvent::Changed { pod, .. } | PodEvent::Gone { pod, .. } => {
                let Some((uid, _)) = state.pods.remove_entry(&pod.meta.uid) else { return };
                Some(uid)
            }
            PodEvent::Missing { uid } => state.pods.remove(&uid).map(|_| uid),
            PodEvent::NodeUsage { node, requests } => {
                state.unsent_usage.insert(node.clone());
                state.usage.insert(node, requests);
                None
            }
            PodEvent::Listed => {
                state.is_listed = true;
                None
            }
            PodEvent::Gap { .. } | PodEvent::Resumed { .. } | PodEvent::Progress { .. } => return,
        };
        state.unsent.iter_mut().for_each(|unsent| unsent.extend(changed.clone()));
        self.changed.notify_one();
    }

    pub fn send(&self, service: &Service, cache: &mut QuotaCache) {
        let mut state = self.state.lock();
        let active = |(uid, pod): (&String, &Counted)| {
            let mut labels = pod.ancestry.labels.clone();
            trim_labels(&mut labels);
            ActivePod {
                uid: uid.clone(),
                job: service.job_of(&pod.ancestry),
                labels,
                requests: pod.requests.clone(),
                node: pod.node.clone(),
                node_labels: pod.node.as_ref().and_then(|node| service.nodes.labels(node)),
            }
        };
        if !state.is_listed {
            return cache.await_pods();
        }
        state.send_usage(cache);
        let Some(unsent) = state.unsent.replace(HashSet::new()) else {
            return cache.sync_pods(state.pods.iter().map(active).collect(), now());
        };
        for uid in unsent {
            match state.pods.get(&uid) {
                Some(pod) => cache.set_pod(active((&uid, pod)), now()),
                None => cache.remove_pod(&uid, now()),
            }
        }
    }
}

impl State {
    fn send_usage(&mut self, cache: &mut QuotaCache) {
        if self.unsent.is_none() {
            cache.clear_node_usage();
            self.unsent_usage.extend(self.usage.keys().cloned());
        }
        for node in self.unsent_usage.drain() {
            let requests = self.usage.get(&node).cloned().unwrap_or_default();
            if requests.is_empty() {
                self.usage.remove(&node);
            }
            cache.set_node_usage(&node, requests);
        }
    }
}
