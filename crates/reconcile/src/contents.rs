//! What a cache holds, and how lists, watch events and the responses to our writes change that.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use crate::object::{Key, Meta, View};

/// A change that the watch delivered and the cache did not have.
#[derive(Debug)]
pub struct Change<T> {
    pub key: Key,
    /// Its last known state, if it is gone.
    pub object: Arc<T>,
    /// It was deleted, or no longer matches the watch's selector.
    pub gone: bool,
}

pub(crate) struct Contents<T> {
    pub objects: BTreeMap<Key, BTreeMap<String, Arc<T>>>,
    /// Each watch has delivered every change up to this version. The key is the watch's namespace,
    /// or empty for the whole cluster.
    watermarks: BTreeMap<String, u64>,
    /// For each watch that is listing, the UIDs of the objects inserted since it began.
    inserted: BTreeMap<String, HashSet<String>>,
}

impl<T> Default for Contents<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), watermarks: BTreeMap::new(), inserted: BTreeMap::new() }
    }
}

impl<T: View> Contents<T> {
    /// Notes that a watch begins to list, and returns where to gather what it finds.
    pub fn begin_list(&mut self, scope: &str) -> Self {
        self.inserted.insert(scope.to_owned(), HashSet::new());
        Self::default()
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

    pub fn cached(&self, key: &Key, name: &str) -> Option<&Arc<T>> {
        self.objects.get(key)?.get(name)
    }

    fn put(&mut self, key: &Key, mut object: T) -> Arc<T> {
        let name = object.meta().name.clone();
        if let Some(cached) = self.cached(key, &name).filter(|it| is_same(&***it, &object)) {
            object.inherit(cached);
            object.meta_mut().deleting |= cached.meta().deleting;
        }
        let object = Arc::new(object);
        self.objects.entry(key.clone()).or_default().insert(name, object.clone());
        object
    }

    pub fn insert(&mut self, key: &Key, object: T) {
        let version = object.meta().version;
        let is_newer = match self.cached(key, &object.meta().name) {
            // The response to removing the last finalizer has the old version.
            Some(cached) => is_same(&**cached, &object) && version >= cached.meta().version,
            // Below the watermark, the watch has already delivered its creation and deletion.
            None => version > self.watermark(key),
        };
        if is_newer {
            for scope in ["", &key.namespace] {
                self.inserted.get_mut(scope).map(|uids| uids.insert(object.meta().uid.clone()));
            }
            self.put(key, object);
        }
    }

    pub fn apply(&mut self, key: Key, object: T) -> Vec<Change<T>> {
        let version = object.meta().version;
        self.raise_watermark(&key, version);
        let cached = self.cached(&key, &object.meta().name).cloned();
        if cached.as_ref().is_some_and(|cached| cached.meta().version >= version) {
            return Vec::new();
        }
        let replaced = cached.filter(|cached| !is_same(&**cached, &object));
        let replaced = replaced.map(|object| Change { key: key.clone(), object, gone: true });
        let object = self.put(&key, object);
        replaced.into_iter().chain([Change { key, object, gone: false }]).collect()
    }

    pub fn remove(&mut self, key: Key, mut object: T) -> Change<T> {
        self.raise_watermark(&key, object.meta().version);
        if let Some(cached) = self.take(&key, object.meta()) {
            object.inherit(&cached);
        }
        Change { key, object: Arc::new(object), gone: true }
    }

    pub fn take(&mut self, key: &Key, object: &Meta) -> Option<Arc<T>> {
        let group = self.objects.get_mut(key)?;
        let cached = take_from(group, object);
        if group.is_empty() {
            self.objects.remove(key);
        }
        cached
    }

    /// A list takes priority even if its versions are lower, as they are after etcd is restored.
    /// Only what we wrote while its pages were read can be newer than it.
    pub fn replace(&mut self, scope: &str, mut listed: Self, version: u64) -> Vec<Change<T>> {
        let covers = |key: &Key| scope.is_empty() || scope == key.namespace;
        let mut old: BTreeMap<_, _> = self.objects.extract_if(.., |key, _| covers(key)).collect();
        let inserted = self.inserted.remove(scope).unwrap_or_default();
        for (key, group) in &old {
            for (name, cached) in group {
                if cached.meta().version > version && inserted.contains(&cached.meta().uid) {
                    let group = listed.objects.entry(key.clone()).or_default();
                    group.insert(name.clone(), cached.clone());
                }
            }
        }
        let mut changed = Vec::new();
        for (key, group) in &mut listed.objects {
            for object in group.values_mut() {
                let before = old.get_mut(key).and_then(|group| take_from(group, object.meta()));
                if let Some(before) = before.as_ref().filter(|it| !Arc::ptr_eq(it, object)) {
                    Arc::make_mut(object).inherit(before);
                }
                if before.is_none_or(|before| before.meta().version != object.meta().version) {
                    changed.push(Change { key: key.clone(), object: object.clone(), gone: false });
                }
            }
        }
        self.objects.extend(listed.objects);
        self.watermarks.insert(scope.to_owned(), version);
        let gone = old.into_iter().flat_map(|(key, group)| {
            group.into_values().map(move |object| Change { key: key.clone(), object, gone: true })
        });
        gone.chain(changed).collect()
    }
}

/// Removes the object of that name, if it also has that UID.
fn take_from<T: View>(group: &mut BTreeMap<String, Arc<T>>, object: &Meta) -> Option<Arc<T>> {
    group.get(&object.name).filter(|cached| cached.meta().uid == object.uid)?;
    group.remove(&object.name)
}

fn is_same<T: View>(one: &T, other: &T) -> bool {
    one.meta().uid == other.meta().uid
}

#[cfg(test)]
#[path = "contents_tests.rs"]
mod tests;
