//! Runs one reconciler against the real cluster: its watch, its passes and its reports.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use slipway_resources::lifecycle::Attempt;
use slipway_runtime::{Term, job_span};
use tracing::Instrument;

use super::Driver;
use super::controller::Controller;
use super::pass::{Backend, reconcile};
use super::reconciler::{Pass, Reconciler, State, Work};
use super::suspension::Situation;
use super::under_way::UnderWay;
use crate::{ApiError, Change, Coverage, Key, KubeEvent, ObserveOnly, View, set_aside};

const RESUME_RETRY: Duration = Duration::from_secs(15);

pub(super) struct Runner<R: Reconciler> {
    controller: Arc<Controller<R::Object>>,
    reconciler: Arc<R>,
    /// By UID. A pass takes its object's state out, and puts it back when it ends.
    states: Mutex<HashMap<String, R::State>>,
    under_way: UnderWay,
}

impl<R: Reconciler + 'static> Runner<R> {
    pub fn new(controller: Arc<Controller<R::Object>>, reconciler: Arc<R>) -> Arc<Self> {
        Arc::new(Self {
            controller,
            reconciler,
            states: Mutex::default(),
            under_way: UnderWay::default(),
        })
    }

    pub fn on_change(&self, change: Change<R::Object>) {
        let Change { key, object, gone } = &change;
        if *gone {
            self.controller.driver.predecessors.forget(object.reported_uid());
            let mut state = self.states.lock().remove(&object.meta().uid).unwrap_or_default();
            let observed = (self.controller.observe_only())
                .and_then(|why| self.reconciler.observe_only(key, object, &why, &mut state));
            let object = observed.as_ref().unwrap_or(object);
            let ended = self.reconciler.on_deleted(key, object);
            self.controller.report(&*self.reconciler, key, object, &ended, Some(Timestamp::now()));
        }
        self.reconciler.on_change(&change);
        self.controller.enqueue(change.key);
    }

    /// Works for one term as leader, until it is dropped.
    pub async fn lead(self: Arc<Self>, term: Term) {
        let Self { controller, reconciler, states, under_way } = &*self;
        states.lock().clear();
        let all_keys = || [controller.cache.keys(), reconciler.child_keys()].concat();
        let enqueue_all = || all_keys().into_iter().for_each(|key| controller.enqueue(key));
        tokio::join!(
            biased;
            reconciler.lead(&term),
            under_way.answer_queries(&controller.driver.context, controller.cache.resource()),
            controller.queue.run(R::CONCURRENT_PASSES, all_keys, |key| self.clone().handle(key)),
            controller.on_ownership_change(enqueue_all),
            controller.resync(),
        );
    }

    async fn handle(self: Arc<Self>, key: Key) -> anyhow::Result<Option<Duration>> {
        let object = self.controller.get(&key);
        let uid = object.as_ref().map(|object| object.meta().uid.clone()).unwrap_or_default();
        let mut state = self.states.lock().remove(&uid).unwrap_or_default();
        let observe_only = self.controller.observe_only();
        let cleaned = match observe_only {
            Some(ObserveOnly::Flag) => Ok(()),
            _ => self.reconciler.clean_up(&key, object.as_deref(), &mut state).await,
        };
        let Some(object) = object else { return cleaned.map(|()| None) };
        let pass = self.run_pass(&key, object, observe_only, &mut state);
        let requeue = pass.instrument(job_span(&uid, "reconcile")).await;

        // Checked under the lock, so that a deletion's `on_change` cannot come in between.
        let mut states = self.states.lock();
        if self.controller.get(&key).is_none_or(|it| it.meta().uid != uid) {
            self.controller.driver.predecessors.forget(&uid);
        } else if !state.is_empty() {
            states.insert(uid, state);
        }
        cleaned.and(requeue)
    }

    async fn run_pass(
        &self,
        key: &Key,
        object: Arc<R::Object>,
        observe_only: Option<ObserveOnly>,
        state: &mut R::State,
    ) -> anyhow::Result<Option<Duration>> {
        let Driver { kube, namespaces, .. } = &*self.controller.driver;
        // Read first, so that nothing can fail between a status write and its report.
        let namespace_uid = &namespaces.uid(kube, &key.namespace).await?;
        let Some(why) = observe_only else {
            let _under_way = self.under_way.begin(object.meta());
            let pass = &mut Pass { key, namespace_uid, object, state };
            let retry = self.lift_suspension(pass).await?;
            let requeue = reconcile(&*self.reconciler, self, pass).await?;
            return Ok(requeue.into_iter().chain(retry).min());
        };
        let observed = self.reconciler.observe_only(key, &object, &why, state);
        if let Some(object) = observed.as_ref().filter(|it| it.meta().unreadable.is_none()) {
            let identity = || self.controller.identity(key, namespace_uid, object);
            self.controller.submit(&*self.reconciler, identity, object, None, &[], None);
        }
        Ok(None)
    }

    /// Returns when to try again, if the pass may go on meanwhile.
    async fn lift_suspension(&self, pass: &mut Pass<'_, R>) -> anyhow::Result<Option<Duration>> {
        let Driver { kube, kueue, namespaces, queues, .. } = &*self.controller.driver;
        let (object, namespace) = (pass.object.clone(), &pass.key.namespace);
        let meta = object.meta();
        let suspension =
            object.suspension().filter(|_| !meta.deleting && meta.unreadable.is_none());
        let (Some((suspension, has_record)), Some(queues)) = (suspension, queues.get()) else {
            return Ok(None);
        };
        let labels = namespaces.labels(kube, namespace).await?;
        let coverage = Coverage::new(&queues.get(&Key::default()), namespace, &labels);
        let situation = Situation {
            has_record,
            is_as_created: object.generation() == 1,
            is_covered: coverage.default_queue().is_some(),
            kueue: kueue.get(),
        };
        let Some(mut patch) = suspension.patch(situation) else { return Ok(None) };
        patch["metadata"]["resourceVersion"] = meta.version.to_string().into();
        let error = match self.controller.api(pass.key).merge(meta, patch).await {
            Ok(patched) => {
                pass.object = self.controller.cache.insert(patched).unwrap_or(object);
                return Ok(None);
            }
            // The watch brings the change, and until then no plan can be confirmed.
            Err(error) if error.is_stale() => return Ok(None),
            Err(error) => error,
        };
        let message = format!("The job cannot be changed so as to join its queue: {error}");
        self.record(pass, KubeEvent::warning("ResumeFailed", message));
        match error.code() {
            _ if suspension.is_marked() => Ok(Some(RESUME_RETRY)),
            // Trying again will not help, so the job gets a status that says why it waits.
            Some(400 | 403 | 422) => Ok(None),
            // A first status would make the suspension its user's.
            _ => Err(error.into()),
        }
    }
}

impl<R: Reconciler> Backend<R> for Runner<R> {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    async fn latest_version(&self, pass: &Pass<'_, R>) -> Result<Option<u64>, ApiError> {
        Ok(self.controller.latest(pass.key).await?.map(|meta| meta.version))
    }

    async fn write_status(
        &self,
        pass: &Pass<'_, R>,
        status: &<R::Object as View>::Status,
    ) -> Result<Option<Arc<R::Object>>, ApiError> {
        let (api, meta) = (self.controller.api(pass.key), pass.object.meta());
        let written = match R::Object::HAS_STATUS_SUBRESOURCE {
            true => api.write_status(meta, json!(status)).await,
            false => api.write_inline_status(meta, json!(status)).await,
        };
        match written {
            Err(error) if error.is_stale() => Ok(None),
            written => Ok(self.controller.cache.insert(written?)),
        }
    }

    async fn set_aside(&self, pass: &Pass<'_, R>, why: Option<&str>) -> Result<(), ApiError> {
        let api = self.controller.api(pass.key);
        set_aside::update(&api, pass.object.meta(), why, |event| self.record(pass, event)).await
    }

    fn record(&self, pass: &Pass<R>, event: KubeEvent) {
        self.controller.record_on(pass.key, &pass.object, event);
    }

    fn report(&self, pass: &Pass<R>, observation: &R::Observation, ended: &[Attempt]) {
        let Self { controller, reconciler, .. } = self;
        let identity = || controller.identity(pass.key, pass.namespace_uid, &pass.object);
        controller.submit(&**reconciler, identity, &pass.object, Some(observation), ended, None);
    }
}
