//! One kind's cache and work queue, and what a reconciler may ask of the driver for that kind.

use std::sync::Arc;

use jiff::Timestamp;
use kube::core::ApiResource;
use serde::de::IgnoredAny;
use slipway_messages::internal::{Identity, Manifest, Report};
use slipway_resources::lifecycle::Attempt;
use slipway_resources::workload::Subject;

use super::Driver;
use super::reconciler::{Reconciler, Work};
use crate::after::{Gate, Question};
use crate::ownership::Ownership;
use crate::{ApiError, Cache, Key, KubeEvent, Meta, Objects, ObserveOnly, RawObject, WorkQueue};

pub struct Controller<T> {
    pub driver: Arc<Driver>,
    pub cache: Cache<T>,
    pub(super) queue: WorkQueue<Key>,
    pub(super) ownership: Ownership,
}

impl<T: Work> Controller<T> {
    /// `queue` labels the work queue's metrics.
    pub fn new(driver: &Arc<Driver>, resource: ApiResource, queue: &str) -> Arc<Self> {
        let ownership = driver.ownership.of(resource.clone());
        Self::with_ownership(driver, resource, queue, ownership)
    }

    /// A controller of another kind, which Slipway runs exactly when it runs this one.
    pub fn dependent<U: Work>(&self, resource: ApiResource, queue: &str) -> Arc<Controller<U>> {
        Controller::with_ownership(&self.driver, resource, queue, self.ownership.clone())
    }

    fn with_ownership(
        driver: &Arc<Driver>,
        resource: ApiResource,
        queue: &str,
        ownership: Ownership,
    ) -> Arc<Self> {
        let queue = WorkQueue::new(driver.metrics.queue(queue));
        Arc::new(Self { driver: driver.clone(), cache: Cache::new(resource), queue, ownership })
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.cache.get(key).pop()
    }

    /// The object's metadata from an uncached read.
    pub async fn latest(&self, key: &Key) -> Result<Option<Meta>, ApiError> {
        let found = self.api(key).get::<RawObject<IgnoredAny, IgnoredAny>>(&key.name).await?;
        Ok(found.map(|object| object.meta()))
    }

    /// The API of the kind in the key's namespace.
    pub fn api<'a>(&'a self, key: &'a Key) -> Objects<'a> {
        self.driver.kube.objects(self.cache.resource(), &key.namespace)
    }

    pub fn enqueue(&self, key: Key) {
        self.queue.enqueue(key);
    }

    /// Enqueues the cached objects that match.
    pub fn enqueue_all(&self, matches: impl Fn(&T) -> bool) {
        let is_match = |key: &Key| self.get(key).is_some_and(|object| matches(&object));
        self.cache.keys().into_iter().filter(is_match).for_each(|key| self.enqueue(key));
    }

    /// Enqueues the cached objects of one namespace that match.
    pub fn enqueue_in(&self, namespace: &str, matches: impl Fn(&T) -> bool) {
        for object in self.cache.starting_with(&Key::new(namespace, "")) {
            if matches(&object) {
                self.enqueue(Key::new(namespace, &object.meta().name));
            }
        }
    }

    /// Whether the object may start, or `None` if it asks nothing. It is enqueued whenever the answer
    /// may have changed.
    pub async fn gate(
        self: &Arc<Self>,
        key: &Key,
        object: &T,
        question: Option<Question<'_>>,
    ) -> Result<Option<Gate>, ApiError> {
        let Driver { kube, namespaces, predecessors, .. } = &*self.driver;
        let Some(question) = question.filter(|it| !it.after.is_empty()) else {
            predecessors.forget(object.reported_uid());
            return Ok(None);
        };
        let asker = self.identity(key, &namespaces.uid(kube, &key.namespace).await?, object);
        let (controller, key) = (Arc::downgrade(self), key.clone());
        let wake = move || controller.upgrade().into_iter().for_each(|it| it.enqueue(key.clone()));
        predecessors.gate(kube, asker, question, Box::new(wake)).await.map(Some)
    }

    pub fn is_for(&self, api_version: &str, kind: &str) -> bool {
        let resource = self.cache.resource();
        resource.api_version == api_version && resource.kind == kind
    }

    /// The key of the cached object that a message is about.
    pub(crate) fn key_of(&self, about: &Identity) -> Option<Key> {
        let key = Key::new(&about.namespace, &T::name_in(about, self.cache.resource())?);
        self.get(&key).is_some_and(|it| it.reported_uid() == about.uid).then_some(key)
    }

    /// Whether the child's controlling owner is of this kind.
    pub fn owns(&self, child: &Meta) -> bool {
        child.owner.as_ref().is_some_and(|owner| self.is_for(&owner.api_version, &owner.kind))
    }

    /// `None` while Slipway runs the kind.
    pub fn observe_only(&self) -> Option<ObserveOnly> {
        self.ownership.observe_only()
    }

    /// Calls `notify` whenever [`Self::observe_only`] changes. It never returns.
    pub async fn on_ownership_change(&self, notify: impl Fn()) {
        self.ownership.watch(notify).await;
    }

    pub fn record(&self, key: &Key, object: &Meta, event: KubeEvent) {
        self.driver.recorder.record(self.cache.resource(), key, object, event);
    }

    /// Records the Event on the object's subject if it has one, since that is where users look.
    pub fn record_on(&self, key: &Key, object: &T, event: KubeEvent) {
        let Some(subject) = object.subject().filter(|subject| !subject.is_pod_group()) else {
            return self.record(key, object.meta(), event);
        };
        let Subject { api_version, kind, name, uid } = subject.clone();
        let resource = ApiResource { api_version, kind, ..self.cache.resource().clone() };
        let key = Key::new(&key.namespace, &name);
        self.driver.recorder.record(&resource, &key, &Meta { name, uid, ..Meta::default() }, event);
    }

    /// Reports an object outside a pass, as when it is gone. The driver reports every pass itself.
    pub fn report<R: Reconciler<Object = T>>(
        &self,
        reconciler: &R,
        key: &Key,
        object: &T,
        ended: &[Attempt],
        deleted_at: Option<Timestamp>,
    ) {
        let identity =
            || self.identity(key, &self.driver.namespaces.cached_uid(&key.namespace), object);
        self.submit(reconciler, identity, object, None, ended, deleted_at);
    }

    pub(super) fn identity(&self, key: &Key, namespace_uid: &str, object: &T) -> Identity {
        let resource = self.cache.resource();
        let (api_version, kind, name) = match object.subject() {
            Some(subject) => (&subject.api_version, &subject.kind, &subject.name),
            None => (&resource.api_version, &resource.kind, &key.name),
        };
        Identity {
            cluster: self.driver.context.cluster_name().to_owned(),
            namespace: key.namespace.clone(),
            namespace_uid: namespace_uid.to_owned(),
            name: name.clone(),
            uid: object.reported_uid().to_owned(),
            api_version: api_version.clone(),
            kind: kind.clone(),
        }
    }

    /// Reports this version of the object, unless the reporter already has all of it.
    pub(super) fn submit<R: Reconciler<Object = T>>(
        &self,
        reconciler: &R,
        identity: impl FnOnce() -> Identity,
        object: &T,
        observation: Option<&R::Observation>,
        ended: &[Attempt],
        deleted_at: Option<Timestamp>,
    ) {
        let Driver { context, reporter, .. } = &*self.driver;
        let (uid, version) = (object.reported_uid(), &object.meta().version);
        if reporter.is_submitted(uid, *version) && deleted_at.is_none() && ended.is_empty() {
            return;
        }
        let Some(mut report) = reconciler.report(object, observation) else { return };
        // The status has these attempts without their last lines of output.
        for attempt in &mut report.attempts {
            let is_same = |it: &&Attempt| it.pod == attempt.pod && it.number == attempt.number;
            ended.iter().find(is_same).into_iter().for_each(|full| attempt.clone_from(full));
        }
        let identity = identity();
        let key = Key::new(&identity.namespace, &object.meta().name);
        let report = Report { object: identity, version: *version, deleted_at, ..report };
        reporter.submit(report, ended, object.generation(), || {
            let text = reconciler.manifest(&key, object).to_string();
            Manifest::new(context.cluster_name(), uid, object.generation(), &text)
        });
    }
}
