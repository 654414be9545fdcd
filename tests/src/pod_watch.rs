//! An independent watch of pods, which shares no code with Slipway's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::Pod;

/// One pod, with the times at which the watch saw each step.
#[derive(Clone, Debug)]
pub struct WatchedPod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// How many of the watched resource it asks for.
    pub amount: i64,
    pub ungated_at: Option<Timestamp>,
    pub bound_at: Option<Timestamp>,
    /// When it finished or went.
    pub ended_at: Option<Timestamp>,
}

pub struct PodWatch {
    pods: Arc<Mutex<BTreeMap<String, WatchedPod>>>,
    _task: AbortOnDropHandle<()>,
}

impl PodWatch {
    pub fn start(client: kube::Client, resource: &'static str) -> Self {
        let pods = Arc::<Mutex<BTreeMap<_, _>>>::default();
        let seen = pods.clone();
        let events = watcher(Api::<Pod>::all(client), watcher::Config::default()).default_backoff();
        let task = tokio::spawn(events.for_each(move |event| {
            use watcher::Event::{Apply, Delete, InitApply};
            let is_gone = matches!(event, Ok(Delete(_)));
            if let Ok(Apply(pod) | InitApply(pod) | Delete(pod)) = event {
                note(&mut seen.lock(), &pod, resource, is_gone);
            }
            std::future::ready(())
        }));
        Self { pods, _task: AbortOnDropHandle::new(task) }
    }

    pub fn pods(&self) -> Vec<WatchedPod> {
        self.pods.lock().values().cloned().collect()
    }

    /// What these namespaces' pods had at `time`, of those with no gate that had not ended.
    pub fn in_use(&self, namespaces: &[&str], time: Timestamp) -> i64 {
        let is_live = |pod: &WatchedPod| {
            pod.ungated_at.is_some_and(|at| at <= time) && pod.ended_at.is_none_or(|at| time < at)
        };
        let pods = self.pods().into_iter().filter(|pod| namespaces.contains(&&*pod.namespace));
        pods.filter(is_live).map(|pod| pod.amount).sum()
    }

    /// The most that was ever [in use](Self::in_use).
    pub fn peak(&self, namespaces: &[&str]) -> i64 {
        let starts = self.pods().into_iter().filter_map(|pod| pod.ungated_at);
        starts.map(|time| self.in_use(namespaces, time)).max().unwrap_or(0)
    }
}

fn note(pods: &mut BTreeMap<String, WatchedPod>, pod: &Pod, resource: &str, is_gone: bool) {
    let now = Timestamp::now();
    let spec = pod.spec.clone().unwrap_or_default();
    let limits = spec.containers.iter().filter_map(|it| it.resources.as_ref()?.limits.as_ref());
    let seen = pods.entry(pod.uid().unwrap_or_default()).or_insert_with(|| WatchedPod {
        uid: pod.uid().unwrap_or_default(),
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        amount: limits.filter_map(|it| it.get(resource)?.0.parse::<i64>().ok()).sum(),
        ungated_at: None,
        bound_at: None,
        ended_at: None,
    });
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    for (time, has_come) in [
        (&mut seen.ungated_at, spec.scheduling_gates.unwrap_or_default().is_empty()),
        (&mut seen.bound_at, spec.node_name.is_some()),
        (&mut seen.ended_at, is_gone || matches!(phase, Some("Succeeded" | "Failed"))),
    ] {
        *time = time.or(has_come.then_some(now));
    }
}
