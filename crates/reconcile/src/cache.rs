//! A watch's objects, filed by the key of the object that they belong to.
//!
//! The answers to our own writes go in too, so a pass always sees what the one before it did.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use kube::Api;
use kube::core::ApiResource;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use slipway_runtime::Backoff;
use tokio::sync::watch;

use crate::api::Kube;
use crate::object::{Key, Meta, View, Wire};

/// Bounds the memory that one page of a list takes.
const PAGE_SIZE: u32 = 250;

pub struct Cache<T> {
    resource: ApiResource,
    contents: Mutex<Contents<T>>,
    state: watch::Sender<WatchState>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WatchState {
    Listing,
    /// It has listed at least once. It may still lag.
    Synced,
    /// The cluster does not serve the kind.
    NotInstalled,
    /// It has never listed, for this reason.
    Failing(String),
}

/// Something that the watch told us and we did not know.
#[derive(Debug)]
pub struct Change<T> {
    pub key: Key,
    /// Its last known state, if it is gone.
    pub object: Arc<T>,
    /// It was deleted, or no longer matches the watch's selector.
    pub gone: bool,
}

struct Contents<T> {
    objects: BTreeMap<Key, BTreeMap<String, Arc<T>>>,
    /// Each watch has delivered every change up to this version. The key is the watch's namespace,
    /// or empty for the whole cluster.
    watermarks: BTreeMap<String, u64>,
}

impl<T: View> Cache<T> {
    pub fn new(resource: ApiResource) -> Self {
        let state = watch::Sender::new(WatchState::Listing);
        Self { resource, contents: Mutex::new(Contents::default()), state }
    }

    pub fn resource(&self) -> &ApiResource {
        &self.resource
    }

    pub fn get(&self, key: &Key) -> Vec<Arc<T>> {
        let contents = self.contents.lock();
        contents.objects.get(key).map(|group| group.values().cloned().collect()).unwrap_or_default()
    }

    /// The objects of the keys in `prefix`'s namespace whose names start with its name.
    pub fn starting_with(&self, prefix: &Key) -> Vec<Arc<T>> {
        let matches =
            |key: &Key| key.namespace == prefix.namespace && key.name.starts_with(&prefix.name);
        let contents = self.contents.lock();
        let groups = contents.objects.range(prefix..).take_while(|(key, _)| matches(key));
        groups.flat_map(|(_, group)| group.values().cloned()).collect()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.contents.lock().objects.keys().cloned().collect()
    }

    pub fn state(&self) -> WatchState {
        self.state.borrow().clone()
    }

    /// For `/readyz`. A kind whose CRD is not installed does not keep a process from being ready.
    pub fn readiness(&self) -> Result<(), String> {
        let plural = &self.resource.plural;
        match self.state() {
            WatchState::Synced | WatchState::NotInstalled => Ok(()),
            WatchState::Listing => Err(format!("listing {plural}")),
            WatchState::Failing(why) => Err(format!("cannot list {plural} from Kubernetes: {why}")),
        }
    }

    /// Waits for the first list to succeed.
    pub async fn synced(&self) {
        let _ = self.state.subscribe().wait_for(|state| *state == WatchState::Synced).await;
    }

    /// Waits until it is known which objects exist, if only because the kind is not served.
    pub async fn known(&self) {
        let is_known =
            |it: &WatchState| matches!(it, WatchState::Synced | WatchState::NotInstalled);
        let _ = self.state.subscribe().wait_for(is_known).await;
    }

    /// Waits for the first list to succeed or fail.
    pub async fn tried(&self) -> WatchState {
        let _ = self.state.subscribe().wait_for(|state| *state != WatchState::Listing).await;
        self.state()
    }

    /// Takes in the API server's answer to a read or a write. Returns the view of it.
    pub fn absorb(&self, answer: Wire<T::Spec, T::Status>) -> Option<Arc<T>> {
        let (key, object) = T::read(answer)?;
        self.contents.lock().absorb(&key, object.clone());
        Some(Arc::new(object))
    }

    /// Notes that we have deleted the object, until the watch says that it is gone.
    pub fn mark_deleting(&self, key: &Key, name: &str, uid: &str) {
        let mut contents = self.contents.lock();
        let held = contents.objects.get_mut(key).and_then(|group| group.get_mut(name));
        if let Some(held) = held.filter(|held| held.meta().uid == uid) {
            Arc::make_mut(held).meta_mut().deleting = true;
        }
    }

    /// Drops an object that the API server has said is gone, ahead of the watch.
    pub fn forget(&self, key: &Key, gone: &Meta) {
        let mut contents = self.contents.lock();
        let held = contents.held(key, &gone.name).filter(|held| held.meta().uid == gone.uid);
        if let Some(held) = held.map(|held| T::clone(held)) {
            contents.take(key, &held);
        }
    }

    /// Follows the objects that match `labels`, for ever. `notify` must not block.
    pub async fn follow(&self, kube: &Kube, labels: &str, notify: impl Fn(Change<T>)) {
        self.follow_selected(kube, labels, "", notify).await;
    }

    /// Like [`Self::follow`], for the objects that also match a field selector.
    pub async fn follow_selected(
        &self,
        kube: &Kube,
        labels: &str,
        fields: &str,
        notify: impl Fn(Change<T>),
    ) {
        let whole = [String::new()];
        let scopes = if T::CLUSTER_WIDE { &whole } else { kube.scopes() };
        let unlisted = AtomicUsize::new(scopes.len());
        // Never contended: it only spares `notify` from having to be `Sync`.
        let notify = Mutex::new(notify);
        let watches =
            scopes.iter().map(|it| self.follow_in(it, kube, (labels, fields), &unlisted, &notify));
        join_all(watches).await;
    }

    async fn follow_in(
        &self,
        scope: &str,
        kube: &Kube,
        (labels, fields): (&str, &str),
        unlisted: &AtomicUsize,
        notify: &Mutex<impl Fn(Change<T>)>,
    ) {
        let api: Api<Wire<T::Spec, T::Status>> = match scope {
            "" => Api::all_with(kube.client(), &self.resource),
            namespace => Api::namespaced_with(kube.client(), namespace, &self.resource),
        };
        let mut config = watcher::Config::default().page_size(PAGE_SIZE);
        config.label_selector = Some(labels.to_owned()).filter(|labels| !labels.is_empty());
        config.field_selector = Some(fields.to_owned()).filter(|fields| !fields.is_empty());
        let mut events = pin!(watcher::watcher(api, config));
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        let (mut listed, mut has_listed) = (Contents::new(scope), false);
        while let Some(event) = events.next().await {
            let changes = match event {
                Ok(Event::Init) => {
                    listed = Contents::new(scope);
                    continue;
                }
                Ok(Event::InitApply(wire)) => {
                    T::read(wire).map(|(key, object)| listed.apply(key, object));
                    continue;
                }
                Ok(Event::InitDone) => {
                    let listed = std::mem::replace(&mut listed, Contents::new(scope));
                    let changes = self.contents.lock().replace(listed);
                    let is_first = !std::mem::replace(&mut has_listed, true);
                    if is_first && unlisted.fetch_sub(1, Ordering::Relaxed) == 1 {
                        self.state.send_replace(WatchState::Synced);
                    }
                    changes
                }
                Ok(Event::Apply(wire)) => T::read(wire)
                    .map(|(key, object)| self.contents.lock().apply(key, object))
                    .unwrap_or_default(),
                Ok(Event::Delete(wire)) => T::read(wire)
                    .map(|(key, object)| vec![self.contents.lock().remove(key, object)])
                    .unwrap_or_default(),
                Err(error) => {
                    self.note_failure(&error);
                    backoff.wait().await;
                    continue;
                }
            };
            backoff.reset();
            changes.into_iter().for_each(&*notify.lock());
        }
    }

    fn note_failure(&self, error: &watcher::Error) {
        let kind = &self.resource.plural;
        let next = match error {
            watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
                WatchState::NotInstalled
            }
            error => WatchState::Failing(error.to_string()),
        };
        match (self.state(), &next) {
            (WatchState::Synced, _) => return tracing::info!(kind, %error, "watching again"),
            (state, next) if state == *next => return,
            (_, WatchState::NotInstalled) => {
                tracing::warn!(kind, group = self.resource.group, "waiting for its CRD");
            }
            _ => tracing::warn!(kind, %error, "cannot list"),
        }
        self.state.send_replace(next);
    }
}

impl<T> Default for Contents<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), watermarks: BTreeMap::new() }
    }
}

impl<T: View> Contents<T> {
    /// For what one watch lists.
    fn new(scope: &str) -> Self {
        Self { objects: BTreeMap::new(), watermarks: [(scope.to_owned(), 0)].into() }
    }

    fn watermark(&self, key: &Key) -> u64 {
        let own = self.watermarks.get(&key.namespace).or_else(|| self.watermarks.get(""));
        own.copied().unwrap_or(0)
    }

    fn raise_watermark(&mut self, key: &Key, version: u64) {
        let scope = if self.watermarks.contains_key("") { "" } else { &key.namespace };
        if let Some(watermark) = self.watermarks.get_mut(scope) {
            *watermark = version.max(*watermark);
        }
    }

    fn held(&self, key: &Key, name: &str) -> Option<&Arc<T>> {
        self.objects.get(key)?.get(name)
    }

    fn put(&mut self, key: &Key, mut object: T) -> Arc<T> {
        if let Some(held) = self.held(key, &object.meta().name).filter(|h| is_same(&***h, &object))
        {
            object.inherit(held);
            object.meta_mut().deleting |= held.meta().deleting;
        }
        let (name, object) = (object.meta().name.clone(), Arc::new(object));
        self.objects.entry(key.clone()).or_default().insert(name, object.clone());
        object
    }

    fn absorb(&mut self, key: &Key, object: T) {
        let version = object.meta().version;
        let is_news = match self.held(key, &object.meta().name) {
            // Removing the last finalizer answers with the version that it found.
            Some(held) => is_same(&**held, &object) && version >= held.meta().version,
            // Below the watermark, the watch has already seen it come and go.
            None => version > self.watermark(key),
        };
        if is_news {
            self.put(key, object);
        }
    }

    fn apply(&mut self, key: Key, object: T) -> Vec<Change<T>> {
        let version = object.meta().version;
        self.raise_watermark(&key, version);
        let held = self.held(&key, &object.meta().name).cloned();
        if held.as_ref().is_some_and(|held| held.meta().version >= version) {
            return Vec::new();
        }
        let replaced = held.filter(|held| !is_same(&**held, &object));
        let replaced = replaced.map(|object| Change { key: key.clone(), object, gone: true });
        let object = self.put(&key, object);
        replaced.into_iter().chain([Change { key, object, gone: false }]).collect()
    }

    fn remove(&mut self, key: Key, mut object: T) -> Change<T> {
        self.raise_watermark(&key, object.meta().version);
        if let Some(held) = self.take(&key, &object) {
            object.inherit(&held);
        }
        Change { key, object: Arc::new(object), gone: true }
    }

    fn take(&mut self, key: &Key, object: &T) -> Option<Arc<T>> {
        let (group, name) = (self.objects.get_mut(key)?, &object.meta().name);
        group.get(name).filter(|held| is_same(&***held, object))?;
        let held = group.remove(name);
        if group.is_empty() {
            self.objects.remove(key);
        }
        held
    }

    /// A list is the truth even where its versions are lower, as they are after etcd is restored.
    fn replace(&mut self, mut listed: Self) -> Vec<Change<T>> {
        let covers =
            |key: &Key| ["", &key.namespace].iter().any(|it| listed.watermarks.contains_key(*it));
        let mut old: BTreeMap<_, _> = self.objects.extract_if(.., |key, _| covers(key)).collect();
        let mut changed = Vec::new();
        for (key, group) in &mut listed.objects {
            for (name, object) in group {
                let before = old.get_mut(key).and_then(|group| {
                    group.get(name).filter(|held| is_same(&***held, object))?;
                    group.remove(name)
                });
                if let Some(before) = &before {
                    Arc::make_mut(object).inherit(before);
                }
                if before.is_none_or(|before| before.meta().version != object.meta().version) {
                    changed.push(Change { key: key.clone(), object: object.clone(), gone: false });
                }
            }
        }
        self.objects.extend(listed.objects);
        self.watermarks.extend(listed.watermarks);
        let gone = old.into_iter().flat_map(|(key, group)| {
            group.into_values().map(move |object| Change { key: key.clone(), object, gone: true })
        });
        gone.chain(changed).collect()
    }
}

fn is_same<T: View>(one: &T, other: &T) -> bool {
    one.meta().uid == other.meta().uid
}

#[cfg(test)]
#[path = "cache_tests.rs"]
mod tests;
