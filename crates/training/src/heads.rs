//! Reads the first lines of a job's first replicas as they are printed, before the kubelet can
//! rotate them away, and holds them until the attempt's log is stored.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use slipway_frameworks::Job;
use slipway_resources::time::Saturating;
use slipway_runtime::pod_log::{Head, Source};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinHandle;

use crate::observe::PodView;
use crate::read_budget::ReadBudget;
use crate::tails::{self, TailRequest};

/// Each watch takes a connection, and one of its node's inotify instances.
const MAX_WATCHES: usize = 32;
const JUST_STARTED: SignedDuration = SignedDuration::from_secs(30);
const WATCH_FOR: Duration = Duration::from_mins(2);
/// 32 MiB at most.
const MAX_HELD: usize = 2048;

pub struct Heads {
    /// By the pod's UID.
    held: Mutex<HashMap<String, HeadWatch>>,
    watches: Arc<Semaphore>,
    budget: ReadBudget,
}

/// Dropping it ends the watch.
pub struct HeadWatch {
    container: String,
    started_at: Option<Timestamp>,
    stop: oneshot::Sender<()>,
    head: JoinHandle<Option<Head>>,
}

impl Default for Heads {
    fn default() -> Self {
        let watches = Arc::new(Semaphore::new(MAX_WATCHES));
        Self { held: Mutex::default(), watches, budget: ReadBudget::default() }
    }
}

impl Heads {
    /// Starts to watch the main containers that have just started.
    pub fn watch(&self, client: &kube::Client, job: &Job, pods: &[Arc<PodView>], now: Timestamp) {
        let kept = tails::kept_pods(job);
        for pod in pods.iter().filter(|pod| pod.meta.is_owned_by(&job.uid)) {
            let Some(place) = kept.iter().position(|name| *name == pod.meta.name) else { continue };
            if !pod.has_finalizer {
                self.forget(pod);
                continue;
            }
            let main = tails::main_container(job, pod).filter(|main| main.is_running());
            let Some(main) = main.filter(|_| !pod.meta.deleting) else { continue };
            let started_at = main.started_at();
            let mut held = self.held.lock();
            let is_new = started_at.is_some_and(|at| now < at.plus(JUST_STARTED))
                && held.get(&pod.meta.uid).is_none_or(|it| it.started_at != started_at);
            // Half of the room is for leaders alone.
            let share = if place == 0 { 1 } else { 2 };
            let watching = MAX_WATCHES - self.watches.available_permits();
            let has_room = watching < MAX_WATCHES / share && held.len() < MAX_HELD / share;
            if !(is_new && has_room && self.budget.take(now)) {
                continue;
            }
            let Ok(permit) = self.watches.clone().try_acquire_owned() else { continue };
            let (stop, stopped) = oneshot::channel();
            let (client, namespace) = (client.clone(), job.namespace.clone());
            let (name, container) = (pod.meta.name.clone(), main.name.clone());
            let head = tokio::spawn(async move {
                let _permit = permit;
                let (client, namespace, pod, container) =
                    (&client, &*namespace, &*name, &*container);
                let source =
                    Source { client, namespace, pod, container, previous: false, started_at };
                source
                    .watch_head(async { drop(tokio::time::timeout(WATCH_FOR, stopped).await) })
                    .await
            });
            let container = main.name.clone();
            held.insert(pod.meta.uid.clone(), HeadWatch { container, started_at, stop, head });
        }
    }

    /// The watch of the run that the request is for.
    pub fn take(&self, request: &TailRequest) -> Option<HeadWatch> {
        let mut held = self.held.lock();
        let watch = held.get(&request.pod_uid)?;
        let is_its =
            watch.container == request.log.container && watch.started_at == request.started_at;
        if is_its { held.remove(&request.pod_uid) } else { None }
    }

    pub fn forget(&self, pod: &PodView) {
        self.held.lock().remove(&pod.meta.uid);
    }
}

impl HeadWatch {
    pub async fn finish(self) -> Option<Head> {
        drop(self.stop);
        self.head.await.ok()?
    }
}
