//! Follows the pods that count. Every pod is read once. Of the others, only what they take from
//! their nodes is remembered.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::slice;
use std::sync::Arc;

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::core::ApiResource;
use parking_lot::Mutex;
use slipway_reconcile::{Watch, WatchStep};
use slipway_resources::demand::Resources;
use slipway_runtime::Backoff;
use tokio::sync::mpsc;

use crate::ancestry::own_kind;
use crate::node_usage::{Binding, NodeUsage};
use crate::tracker::Covered;
use crate::{Ancestry, PodView, TrackedPod, Tracker};

const PROGRESS_INTERVAL: SignedDuration = SignedDuration::from_secs(1);
/// A bookmark bears no time, so it is taken to be this late.
const BOOKMARK_DELAY: SignedDuration = SignedDuration::from_mins(1);
/// A pod's own times are rounded down, and its kubelet reports its end some time later.
const REPORT_DELAY: SignedDuration = SignedDuration::from_mins(5);

/// Where an earlier [`Tracker::follow`] left off.
#[derive(Clone, Debug, Default)]
pub struct Resume {
    /// The last [`PodEvent::Progress`] of each scope.
    pub versions: BTreeMap<String, u64>,
    /// When that was seen. Pods that finished long before are passed over, and all that have
    /// finished if this is `None`.
    pub seen_at: Option<Timestamp>,
    /// The namespace of each pod that still counted then, by UID.
    pub pods: HashMap<String, String>,
    /// Passes over the pods that Slipway runs, and gives no [`PodEvent::NodeUsage`].
    pub only_others: bool,
}

/// `seen_at` is when the watch delivered the event, which is late if it was listed or replayed.
#[derive(Clone, Debug)]
pub enum PodEvent {
    /// A pod counts, or has finished. Only for a pod with no owner or in a group does anything
    /// follow its finish. After a resume, a pod may be given again as it was before.
    Changed { pod: Arc<TrackedPod>, seen_at: Timestamp },
    /// The pod in its last state.
    Gone { pod: Arc<TrackedPod>, seen_at: Timestamp },
    /// A pod went while nothing watched, at an unknown time.
    Missing { uid: String },
    /// The API server no longer has the changes since the last [`Self::Progress`], so the pods have
    /// been listed again. Those that came and went meanwhile will never be given.
    Gap { until: Timestamp },
    /// What all the pods on a node now request, whether they count or not.
    NodeUsage { node: Arc<str>, requests: Resources },
    /// Every pod that exists has been given. It comes once.
    Listed,
    /// The watch works again after a failure, so what it gives next may be late.
    Resumed { seen_at: Timestamp },
    /// All changes in `scope` up to this version have been given. The scope is a namespace, or is
    /// empty for the whole cluster. A watch can lag with no sign of it, so it vouches only for
    /// the time `as_of` a changed pod's latest stamp, a list's start, or well before a bookmark.
    Progress { scope: String, version: u64, seen_at: Timestamp, as_of: Timestamp },
}

enum Step {
    Watch(Box<WatchStep<PodView>>),
    /// From a list beside the watch, which says nothing of pods that it lacks.
    AlsoFound(Box<PodView>),
    AlsoListed,
    /// A listed pod that does not count.
    Bystander(Binding),
}

struct Known {
    namespace: String,
    version: u64,
    /// `None` for a pod that only [`Resume::pods`] has named.
    ancestry: Option<Arc<Ancestry>>,
}

struct Follower<'a> {
    tracker: &'a Tracker,
    only_others: bool,
    /// By UID.
    known: Mutex<HashMap<String, Known>>,
    usage: Mutex<NodeUsage>,
    /// Up to when the watch had seen everything.
    seen_at: Mutex<Option<Timestamp>>,
}

impl Tracker {
    /// Gives the pods that count, and then each change to them, for ever. Those are the pods of the
    /// kinds that Slipway runs, anywhere, and other pods that come under a queue.
    ///
    /// With versions to resume from, the list is followed by what happened to pods that have gone
    /// since, for as far back as the API server remembers. `notify` must not block.
    pub async fn follow(&self, resume: Resume, notify: impl FnMut(PodEvent) + Send) {
        self.synced().await;
        let seed = |(uid, namespace)| (uid, Known { namespace, version: 0, ancestry: None });
        let follower = Follower {
            tracker: self,
            only_others: resume.only_others,
            known: Mutex::new(resume.pods.into_iter().map(seed).collect()),
            usage: Mutex::default(),
            seen_at: Mutex::new(resume.seen_at),
        };
        let notify = Mutex::new(notify);
        let scopes = self.pod_scopes();
        let unlisted = Mutex::new(HashSet::<&String>::from_iter(&scopes));
        let scopes = scopes.iter().map(async |scope| {
            let (steps, received) = mpsc::unbounded_channel();
            let emit = |event| {
                let mut unlisted = unlisted.lock();
                if !matches!(event, PodEvent::Listed)
                    || (unlisted.remove(scope) && unlisted.is_empty())
                {
                    notify.lock()(event);
                }
            };
            let version = resume.versions.get(scope).map(u64::to_string);
            tokio::join!(
                follower.watch(scope, version, steps),
                follower.digest(scope, resume.versions.contains_key(scope), received, emit)
            );
        });
        join_all(Vec::from_iter(scopes)).await;
    }
}

impl Follower<'_> {
    /// Never waits for owners to be read, so that each step has the time at which it arrived.
    async fn watch(
        &self,
        scope: &str,
        mut version: Option<String>,
        steps: mpsc::UnboundedSender<(Step, Timestamp)>,
    ) {
        let resource = &ApiResource::erase::<Pod>(&());
        let kube = &self.tracker.kube;
        let send = |step| drop(steps.send((step, Timestamp::now())));
        let mut coverage = self.tracker.covered.subscribe();
        let mut handovers = self.tracker.handovers.subscribe();
        let mut listed = coverage.borrow_and_update().clone().unwrap_or_default();
        let mut to_list = Vec::from_iter(version.is_some().then(|| scope.to_owned()));
        loop {
            for namespace in &to_list {
                let watch = Watch { kube, resource, namespace, labels: "", fields: "" };
                let mut on_step = |step| match step {
                    WatchStep::Found(_, pod) if self.may_count(&pod) => {
                        send(Step::AlsoFound(pod.into()))
                    }
                    WatchStep::Found(_, pod) => self.send_bystander(&pod, send),
                    _ => {}
                };
                let mut backoff = Backoff::default();
                while let Err(error) = watch.list(&mut on_step).await {
                    tracing::warn!(namespace, %error, "cannot list pods; trying again");
                    if error.code() == Some(403) {
                        break;
                    }
                    backoff.wait().await;
                }
            }
            if !to_list.is_empty() && version.is_some() {
                send(Step::AlsoListed);
            }
            let on_step = |step| match step {
                WatchStep::Found(_, pod) if !self.may_count(&pod) => {
                    self.send_bystander(&pod, send)
                }
                step => send(Step::Watch(step.into())),
            };
            // Pods that did not count may count now. The watch pauses for their list, so that no
            // deletion can overtake it.
            let widened = async {
                loop {
                    let _ = coverage.changed().await;
                    let covered = coverage.borrow_and_update().clone().unwrap_or_default();
                    let mut namespaces = newly_covered(&listed, &covered);
                    namespaces.retain(|name| scope.is_empty() || scope == name);
                    listed = covered;
                    if !namespaces.is_empty() {
                        return namespaces;
                    }
                }
            };
            // The pod that is now billed for a shared claim has not changed, so it is read again.
            let handed_over = async {
                loop {
                    match handovers.recv().await {
                        Ok(namespace) if scope.is_empty() || scope == namespace => {
                            return namespace;
                        }
                        Ok(_) => {}
                        Err(_) => return scope.to_owned(),
                    }
                }
            };
            let watch = Watch { kube, resource, namespace: scope, labels: "", fields: "" };
            tokio::select! {
                () = watch.run(&mut version, on_step) => return,
                namespaces = widened => to_list = namespaces,
                namespace = handed_over => to_list = vec![namespace],
            }
        }
    }

    fn send_bystander(&self, pod: &PodView, send: impl Fn(Step)) {
        self.binding(pod).into_iter().for_each(|binding| send(Step::Bystander(binding)));
    }

    fn binding(&self, pod: &PodView) -> Option<Binding> {
        Binding::of(pod).filter(|_| !self.only_others)
    }

    /// It follows the pod's own event with no wait between, so that both are seen together.
    fn bind(&self, scope: &str, binding: Option<Binding>, emit: &impl Fn(PodEvent)) {
        let Some(mut binding) = binding else { return };
        binding.is_gone |= binding.yields && !self.known.lock().contains_key(&binding.uid);
        let changed = self.usage.lock().apply(scope, binding);
        changed.into_iter().for_each(emit);
    }

    /// A quick test, which needs no owner to be read.
    fn may_count(&self, pod: &PodView) -> bool {
        if self.known.lock().contains_key(&pod.meta.uid) {
            return true;
        }
        let owner = self.tracker.build_request(pod).map(|it| &it.1).or(pod.link.owner.as_ref());
        match owner.and_then(own_kind) {
            _ if pod.was_held() => true,
            _ if pod.is_placeholder => false,
            Some(_) => !self.only_others,
            // One of our pods may have made it.
            None => self.tracker.is_covered(&pod.namespace) || owner.is_some_and(|it| it.is_pod()),
        }
    }

    async fn digest(
        &self,
        scope: &str,
        mut has_position: bool,
        mut steps: mpsc::UnboundedReceiver<(Step, Timestamp)>,
        emit: impl Fn(PodEvent),
    ) {
        let mut found = HashSet::new();
        let mut told_at = Timestamp::MIN;
        let mut has_failed = false;
        let mut listing_since = Timestamp::MIN;
        while let Some((step, seen_at)) = steps.recv().await {
            let step = match step {
                Step::Watch(step) => *step,
                Step::AlsoFound(pod) => {
                    let binding = self.binding(&pod);
                    self.on_pod(*pod, Source::List, seen_at, &emit).await;
                    self.bind(scope, binding, &emit);
                    continue;
                }
                Step::Bystander(binding) => {
                    self.bind(scope, Some(binding), &emit);
                    continue;
                }
                Step::AlsoListed => {
                    emit(PodEvent::Listed);
                    continue;
                }
            };
            if has_failed && !matches!(step, WatchStep::Failed(_) | WatchStep::Listing) {
                has_failed = false;
                emit(PodEvent::Resumed { seen_at });
            }
            let source = if matches!(step, WatchStep::Deleted(..)) {
                Source::Deletion
            } else {
                Source::Watch
            };
            let (version, as_of) = match step {
                WatchStep::Listing => {
                    listing_since = seen_at;
                    found.clear();
                    self.usage.lock().begin_list(scope);
                    continue;
                }
                WatchStep::Found(_, pod) => {
                    // However long a new list takes, all of it may be late.
                    if has_position {
                        emit(PodEvent::Resumed { seen_at });
                    }
                    found.insert(pod.meta.uid.clone());
                    let binding = self.binding(&pod);
                    self.on_pod(pod, Source::List, seen_at, &emit).await;
                    self.bind(scope, binding, &emit);
                    continue;
                }
                WatchStep::Listed(version) => {
                    // A namespace that is gone lists as empty at version 0, again and again.
                    if has_position && version > 0 {
                        emit(PodEvent::Gap { until: seen_at });
                    }
                    self.drop_missing(scope, &std::mem::take(&mut found), &emit);
                    let changed = self.usage.lock().end_list(scope);
                    changed.into_iter().for_each(&emit);
                    emit(PodEvent::Listed);
                    (version, listing_since)
                }
                WatchStep::Changed(_, pod) | WatchStep::Deleted(_, pod) => {
                    let version = pod.meta.version;
                    let as_of = seen_at.min(pod.latest_stamp());
                    let mut binding = self.binding(&pod);
                    binding.iter_mut().for_each(|it| it.is_gone |= source == Source::Deletion);
                    let counts =
                        self.may_count(&pod) && self.on_pod(pod, source, seen_at, &emit).await;
                    self.bind(scope, binding, &emit);
                    if !counts && seen_at.duration_since(told_at) < PROGRESS_INTERVAL {
                        continue;
                    }
                    (version, as_of)
                }
                WatchStep::Reached(version) => (version, seen_at - BOOKMARK_DELAY),
                WatchStep::Watching => continue,
                WatchStep::Failed(error) => {
                    tracing::debug!(scope, %error, "the watch of pods failed");
                    has_failed = true;
                    continue;
                }
            };
            told_at = seen_at;
            has_position = version > 0;
            *self.seen_at.lock() = Some(seen_at);
            emit(PodEvent::Progress { scope: scope.to_owned(), version, seen_at, as_of });
        }
    }

    fn drop_missing(&self, scope: &str, found: &HashSet<String>, emit: &impl Fn(PodEvent)) {
        let is_missing = |uid: &String, known: &mut Known| {
            (scope.is_empty() || scope == known.namespace) && !found.contains(uid)
        };
        let missing = Vec::from_iter(self.known.lock().extract_if(is_missing));
        missing.into_iter().for_each(|(uid, _)| emit(PodEvent::Missing { uid }));
    }

    /// Returns whether it gave an event.
    async fn on_pod(
        &self,
        pod: PodView,
        source: Source,
        seen_at: Timestamp,
        emit: &impl Fn(PodEvent),
    ) -> bool {
        let known =
            self.known.lock().get(&pod.meta.uid).map(|it| (it.version, it.ancestry.clone()));
        let is_built = pod.ending.is_some() && self.tracker.build_request(&pod).is_some();
        let is_kept = pod.is_followed() && !is_built;
        let is_old = match &known {
            Some((version, _)) => source == Source::Watch && pod.meta.version <= *version,
            None if is_kept => false,
            None if source == Source::List => {
                // If no container ever ran, only a condition tells when it ended.
                let ended_at = pod.ending.and(pod.written_at);
                let times = ended_at.zip(*self.seen_at.lock());
                times.is_none_or(|(end, seen)| seen.duration_since(end) > REPORT_DELAY)
            }
            None => true,
        };
        if is_old {
            return false;
        }
        let ancestry = known.as_ref().and_then(|(_, ancestry)| ancestry.as_ref());
        let has_ended = pod.ending.is_some() || source == Source::Deletion;
        let mut backoff = Backoff::default();
        let pod = loop {
            match self.tracker.track(pod.clone(), ancestry, known.is_some()).await {
                Ok(Some(pod)) if !(self.only_others && pod.ancestry.is_ours) => {
                    break Arc::new(pod);
                }
                // After a resume, its group's Workload may have gone before its end is replayed.
                Ok(None) if known.is_some() && has_ended => {
                    let ancestry = Ancestry::of(&pod.namespace, slice::from_ref(&pod.link)).into();
                    let requests = self.tracker.requests(&pod);
                    break Arc::new(TrackedPod { view: pod, ancestry, requests });
                }
                Ok(_) => return false,
                Err(error) => {
                    tracing::warn!(pod.namespace, pod.meta.name, %error, "cannot read a pod's owners")
                }
            }
            backoff.wait().await;
        };
        if is_kept && source != Source::Deletion {
            let (namespace, ancestry) = (pod.namespace.clone(), Some(pod.ancestry.clone()));
            let known = Known { namespace, version: pod.meta.version, ancestry };
            self.known.lock().insert(pod.meta.uid.clone(), known);
        } else {
            self.known.lock().remove(&pod.meta.uid);
        }
        emit(match source {
            Source::Deletion => PodEvent::Gone { pod, seen_at },
            Source::List | Source::Watch => PodEvent::Changed { pod, seen_at },
        });
        true
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    List,
    Watch,
    Deletion,
}

/// The namespaces that have a default queue for the first time, or one that limits other resources.
fn newly_covered(before: &Covered, after: &Covered) -> Vec<String> {
    let is_new = |name: &&String| {
        let limited = |covered: &Covered| covered.get(*name).map(|it| it.spec.limited_resources());
        limited(before) != limited(after)
    };
    after.keys().filter(is_new).cloned().collect()
}
