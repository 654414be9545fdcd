//! Takes the actions of a confirmed plan.

mod create;
mod edit;
mod heartbeats;
mod kills;
mod results;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jiff::Timestamp;
use serde_json::json;
use slipway_frameworks::Job;
use slipway_reconcile::{ApiError, Cache, Key, Meta, Objects, View, slow_start};

pub use self::edit::edit_pod;
use self::edit::patch_pod;
use self::results::{ActionResult, Answer};
use crate::engine::{Engine, Replicas};
use crate::memory::{Memory, PodWarning};
use crate::observe::JobView;
use crate::plan::{Action, Target};
use crate::reconciler::JobReconciler;

pub struct Apply<'a> {
    pub engine: &'a Arc<Engine>,
    pub reconciler: &'a JobReconciler,
    pub key: &'a Key,
    pub job: Option<&'a Job>,
}

impl Apply<'_> {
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
        let answers = self.engine.shares.run(actions.into_iter().map(perform)).await;
        for event in results::events(&answers) {
            self.reconciler.jobs.record(self.key, &view.meta, event);
        }
        results::remember(answers, memory)
    }

    async fn perform(&self, view: &JobView, action: Action) -> Answer {
        match action {
            Action::Edit(pod, edit) => {
                edit_pod(self.engine, &self.reconciler.replicas().pods, self.key, &pod, edit)
                    .await
                    .map(|()| ActionResult::Nothing)
            }
            Action::Delete(target, object) => self.delete(target, object).await,
            Action::ReadWarning(pod) => {
                let warning =
                    slow_start::last_warning(&self.engine.driver.kube, &self.key.namespace, &pod)
                        .await;
                let asked_at = Timestamp::now();
                Ok(ActionResult::WarningRead(PodWarning { pod_uid: pod.uid, asked_at, warning }))
            }
            Action::ReadLastOutput(containers) => {
                self.reconciler.read_last_output(self.key, &view.meta.uid, containers);
                Ok(ActionResult::Nothing)
            }
            Action::ReadKills { up_to, containers } => {
                self.read_kills(up_to, containers).await.map(ActionResult::KillsRead)
            }
            Action::ReadHeartbeats { since, nodes } => {
                Ok(ActionResult::HeartbeatsRead(since, self.read_heartbeats(nodes).await))
            }
            Action::Relabel(pod, labels) => {
                let pods = &self.reconciler.replicas().pods;
                let patch = json!({"metadata": {"labels": labels}});
                patch_pod(self.engine, pods, self.key, &pod, patch)
                    .await
                    .map(|()| ActionResult::Nothing)
            }
            creation => self.create(view, creation).await,
        }
    }

    async fn delete(&self, target: Target, object: Meta) -> Answer {
        let Replicas { pods, services } = self.reconciler.replicas();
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
                self.delete_from(&self.reconciler.jobs.cache, &key, &object, None).await?;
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

    fn objects<'a, T: View>(&'a self, cache: &'a Cache<T>) -> Objects<'a> {
        self.engine.driver.kube.objects(cache.resource(), &self.key.namespace)
    }
}
