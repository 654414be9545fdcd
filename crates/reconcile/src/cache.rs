//! A watch's objects, indexed by the key of the object that they belong to.
//!
//! The responses to our own writes are stored too, so a pass always sees what the one before it did.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use kube::core::ApiResource;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use crate::api::Kube;
use crate::contents::{Change, Contents};
use crate::health::{WatchHealth, WatchState};
use crate::object::{Key, Meta, RawObject, View};
use crate::watch::{Watch, WatchStep};

pub struct Cache<T> {
    contents: Mutex<Contents<T>>,
    pub(crate) health: Arc<WatchHealth>,
}

impl<T: View> Cache<T> {
    pub fn new(resource: ApiResource) -> Self {
        Self { contents: Mutex::default(), health: Arc::new(WatchHealth::new(resource)) }
    }

    pub fn resource(&self) -> &ApiResource {
        &self.health.resource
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
        self.health.state.borrow().clone()
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.health.readiness()
    }

    /// Waits for the first list to succeed.
    pub async fn synced(&self) {
        let _ = self.health.state.subscribe().wait_for(|state| *state == WatchState::Synced).await;
    }

    /// Waits until it is known which objects exist, if only because the kind is not served.
    pub async fn synced_or_absent(&self) {
        let is_known =
            |it: &WatchState| matches!(it, WatchState::Synced | WatchState::NotInstalled);
        let _ = self.health.state.subscribe().wait_for(is_known).await;
    }

    /// Waits for the first list to succeed or fail.
    pub async fn first_attempt(&self) -> WatchState {
        let _ = self.health.state.subscribe().wait_for(|state| *state != WatchState::Listing).await;
        self.state()
    }

    /// Stores the API server's response to a read or a write, and returns the view of it. The watch
    /// will not notify of that version.
    pub fn insert(&self, response: RawObject<T::Spec, T::Status>) -> Option<Arc<T>> {
        let (key, object) = T::read(response)?;
        self.contents.lock().insert(&key, object.clone());
        Some(Arc::new(object))
    }

    /// Marks an object that we have deleted as terminating, until the watch removes it.
    pub fn mark_deleting(&self, key: &Key, name: &str, uid: &str) {
        let mut contents = self.contents.lock();
        let cached = contents.objects.get_mut(key).and_then(|group| group.get_mut(name));
        if let Some(cached) = cached.filter(|cached| cached.meta().uid == uid) {
            Arc::make_mut(cached).meta_mut().deleting = true;
        }
    }

    /// Drops an object that the API server has said is gone, ahead of the watch.
    pub fn forget(&self, key: &Key, gone: &Meta) {
        self.contents.lock().take(key, gone);
    }

    /// Watches the objects that match `labels`, forever. `notify` must not block.
    pub async fn watch(&self, kube: &Kube, labels: &str, notify: impl Fn(Change<T>)) {
        self.watch_selected(kube, labels, "", notify).await;
    }

    /// Like [`Self::watch`], for the objects that also match a field selector.
    pub async fn watch_selected(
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
        let resource = self.resource();
        let watches =
            scopes.iter().map(|namespace| Watch { kube, resource, namespace, labels, fields });
        join_all(watches.map(|watch| self.follow(watch, &unlisted, &notify))).await;
    }

    /// Applies one namespace's watch to the cache. `unlisted` counts the watches yet to list.
    async fn follow(
        &self,
        watch: Watch<'_>,
        unlisted: &AtomicUsize,
        notify: &Mutex<impl Fn(Change<T>)>,
    ) {
        let scope = watch.namespace;
        let ApiResource { plural, group, .. } = self.resource();
        let kind = format!("{plural}.{group}").trim_end_matches('.').to_owned();
        let gauge = watch.kube.set_aside.get_or_create_owned(&[("kind", kind.clone())]);
        let mut unreadable = Unreadable { kind, uids: HashSet::new(), gauge };
        let mut listed = Contents::default();
        let mut has_listed = false;
        let on_step = |step: WatchStep<T>| {
            let changes = match step {
                WatchStep::Listing => return listed = self.contents.lock().begin_list(scope),
                WatchStep::Found(key, object) => return drop(listed.apply(key, object)),
                WatchStep::Listed(version) => {
                    let listed = std::mem::take(&mut listed);
                    let changes = self.contents.lock().replace(scope, listed, version);
                    let is_first = !std::mem::replace(&mut has_listed, true);
                    if is_first && unlisted.fetch_sub(1, Ordering::Relaxed) == 1 {
                        self.health.state.send_replace(WatchState::Synced);
                    }
                    changes
                }
                WatchStep::Reached(_) => return,
                WatchStep::Watching => return self.health.watch_succeeded(scope),
                WatchStep::Changed(key, object) => self.contents.lock().apply(key, object),
                WatchStep::Deleted(key, object) => vec![self.contents.lock().remove(key, object)],
                WatchStep::Failed(error) if has_listed => {
                    return self.health.watch_failed(scope, error);
                }
                WatchStep::Failed(error) => return self.health.first_list_failed(&error),
            };
            changes.iter().for_each(|change| unreadable.note(change));
            changes.into_iter().for_each(&*notify.lock());
        };
        watch.run(&mut None, on_step).await;
    }
}

/// Counts one watch's unreadable objects.
struct Unreadable {
    kind: String,
    uids: HashSet<String>,
    gauge: Gauge,
}

impl Unreadable {
    fn note<T: View>(&mut self, Change { key, object, gone }: &Change<T>) {
        let Meta { name, uid, unreadable, .. } = object.meta();
        if *gone || unreadable.is_none() {
            self.gauge.dec_by(self.uids.remove(uid).into());
        } else if self.uids.insert(uid.clone()) {
            self.gauge.inc();
            // Omit the cause: it may quote the object.
            tracing::warn!(kind = self.kind, key.namespace, name, "an object cannot be read");
        }
    }
}

impl Drop for Unreadable {
    fn drop(&mut self) {
        self.gauge.dec_by(self.uids.len() as i64);
    }
}
