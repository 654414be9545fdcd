//! Carries a plan out: first the status, which also proves that the plan was made from the job as
//! it is, and only then the actions.

mod create;
mod edit;
mod events;
mod heartbeats;
mod results;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::de::IgnoredAny;
use serde_json::json;
use slipway_frameworks::Job;
use slipway_reconcile::{
    ApiError, Cache, Key, KubeEvent, Meta, Objects, RawObject, View, unfinished_pods,
};

pub use self::edit::edit_pod;
use self::edit::patch_pod;
use self::results::{ActionResult, ActionResults};
use crate::controller::Controller;
use crate::memory::Memory;
use crate::observe::JobView;
use crate::plan::{Action, Plan, Target};
use crate::service::{Engine, Replicas};

pub struct Apply<'a> {
    pub engine: &'a Arc<Engine>,
    pub controller: &'a Controller,
    pub key: &'a Key,
    pub job: Option<&'a Job>,
}

impl Apply<'_> {
    /// Writes the plan's status on condition that the job is unchanged, or if there is none to
    /// write and something to do, reads the job afresh. `None` means that the plan is out of date.
    pub async fn confirm(
        &self,
        view: Arc<JobView>,
        plan: &mut Plan,
    ) -> Result<Option<Arc<JobView>>, ApiError> {
        let (cache, jobs) = (&self.controller.jobs, self.objects(&self.controller.jobs));
        let Some(status) = plan.status.take() else {
            if plan.actions.iter().all(Action::is_harmless) {
                return Ok(Some(view));
            }
            return Ok(self.is_current(&view).await?.then_some(view));
        };
        if let Some(most) = plan.most_pods {
            // A pod that the cache lacks may still exist.
            let selector = self.controller.kind.replica_selector(&self.key.name);
            let pods = unfinished_pods(&self.engine.kube, &self.key.namespace, &selector).await?;
            if pods.iter().filter(|pod| pod.is_owned_by(&view.meta.uid)).count() > most {
                return Ok(None);
            }
        }
        let written = match jobs.write_status(&view.meta, json!(status)).await {
            Ok(written) => cache.insert(written),
            Err(error) if error.is_conflict() || error.is_not_found() => None,
            Err(error) => {
                // The job is too large for etcd, or a policy stands in the way.
                if matches!(error.code(), Some(400 | 403 | 413 | 422 | 500)) {
                    let message =
                        format!("The job waits, as its status cannot be written: {error}");
                    let event = KubeEvent::warning("StatusRefused", message);
                    self.engine.recorder.record(cache.resource(), self.key, &view.meta, event);
                }
                return Err(error);
            }
        };
        let Some(written) = written else { return Ok(None) };
        let Some(record) = &written.status.slipway else {
            let advice = "the CRD drops status.slipway: run `slipway crds | kubectl apply -f -`";
            return Err(ApiError::Unanswered(advice.to_owned()));
        };
        if view.record().is_none_or(|before| before.phase != record.phase) {
            let (kind, phase, reason) = (self.controller.kind.kind(), record.phase, &record.reason);
            tracing::info!(job = %self.key, kind, %phase, reason, "the job's phase changed");
        }
        for event in plan.events.drain(..) {
            self.engine.recorder.record(cache.resource(), self.key, &written.meta, event);
        }
        Ok(Some(written))
    }

    async fn is_current(&self, view: &JobView) -> Result<bool, ApiError> {
        let jobs = self.objects(&self.controller.jobs);
        let actual = jobs.get::<RawObject<IgnoredAny, IgnoredAny>>(&self.key.name).await?;
        Ok(actual.is_some_and(|job| job.meta().version == view.meta.version))
    }

    pub async fn act(
        &self,
        view: &JobView,
        actions: Vec<Action>,
        memory: &mut Memory,
    ) -> Result<(), ApiError> {
        // After one refusal, the other pods would only be refused too.
        let refused = &AtomicBool::new(false);
        let perform = async |action: Action| {
            let is_bulk = matches!(action, Action::CreatePod { .. } | Action::CreateService(_));
            if is_bulk && refused.load(Ordering::Relaxed) {
                return Ok(ActionResult::Nothing);
            }
            let done = self.perform(view, action).await;
            refused.fetch_or(
                is_bulk && !matches!(done, Ok(ActionResult::Created(_))),
                Ordering::Relaxed,
            );
            done
        };
        let results: ActionResults = self.engine.shares.run(actions.into_iter().map(perform)).await;
        for event in results.events() {
            self.engine.recorder.record(
                self.controller.jobs.resource(),
                self.key,
                &view.meta,
                event,
            );
        }
        results.remember(memory)
    }

    async fn perform(&self, view: &JobView, action: Action) -> Result<ActionResult, ApiError> {
        match action {
            Action::Edit(pod, edit) => {
                edit_pod(self.engine, &self.replicas().pods, self.key, &pod, edit)
                    .await
                    .map(|()| ActionResult::Nothing)
            }
            Action::Delete(target, object) => self.delete(target, object).await,
            Action::ReadWarning(pod) => Ok(ActionResult::WarningRead(self.inquire(pod).await)),
            Action::ReadLastOutput(containers) => {
                self.controller.read_last_output(self.engine, self.key, &view.meta.uid, containers);
                Ok(ActionResult::Nothing)
            }
            Action::ReadKills { up_to, containers } => {
                self.read_kills(up_to, containers).await.map(ActionResult::KillsRead)
            }
            Action::ReadHeartbeats { since, nodes } => {
                Ok(ActionResult::HeartbeatsRead(since, self.read_heartbeats(nodes).await))
            }
            Action::Relabel(pod, labels) => {
                let (pods, patch) =
                    (&self.replicas().pods, json!({"metadata": {"labels": labels}}));
                patch_pod(self.engine, pods, self.key, &pod, patch)
                    .await
                    .map(|()| ActionResult::Nothing)
            }
            creation => self.create(view, creation).await,
        }
    }

    async fn delete(&self, target: Target, object: Meta) -> Result<ActionResult, ApiError> {
        let Replicas { pods, services } = self.replicas();
        match target {
            Target::Pod => self.delete_from(pods, self.key, &object, None).await?,
            Target::PodByForce => {
                self.delete_from(pods, self.key, &object, Some(0)).await?;
                // The next pass must see that the grace period is gone, or it would ask again.
                match self.objects(pods).get(&object.name).await? {
                    Some(pod) => drop(pods.insert(pod)),
                    None => pods.forget(self.key, &object),
                }
            }
            Target::Service => self.delete_from(services, self.key, &object, None).await?,
            Target::Extra(kind) => {
                self.delete_from(&*self.engine.extras(kind).await, self.key, &object, None).await?
            }
            Target::Job => {
                let key = Key::new(&self.key.namespace, &object.name);
                self.delete_from(&self.controller.jobs, &key, &object, None).await?;
            }
        }
        Ok(ActionResult::Deleted(target, object.name))
    }

    async fn delete_from<T: View>(
        &self,
        cache: &Cache<T>,
        key: &Key,
        object: &Meta,
        grace_period_seconds: Option<u32>,
    ) -> Result<(), ApiError> {
        self.objects(cache).delete(object, grace_period_seconds).await?;
        cache.mark_deleting(key, &object.name, &object.uid);
        Ok(())
    }

    fn replicas(&self) -> &Replicas {
        &self.engine.replicas[&self.controller.kind.group]
    }

    fn objects<'a, T: View>(&'a self, cache: &'a Cache<T>) -> Objects<'a> {
        self.engine.kube.objects(cache.resource(), &self.key.namespace)
    }
}
