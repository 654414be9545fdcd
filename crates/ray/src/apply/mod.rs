//! Takes the actions of a confirmed plan.

mod children;
mod ingress;
mod job;
mod pods;

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use slipway_reconcile::{ApiError, Cache, Key, KubeEvent, Meta, Objects, View, journal};

use crate::engine::Engine;
use crate::memory::Memory;
use crate::observe::RayObject;
use crate::plan::{Action, Patch, Plan, Refusal};

/// A plan with no actions has nothing left that could be refused. The next pass updates the status.
pub fn clear_obsolete_refusal<Status>(plan: &mut Plan<Status>, memory: &mut Memory) {
    if plan.actions.is_empty() && memory.refusal.take().is_some() {
        plan.requeue_at(Timestamp::MIN);
    }
}

/// A request that failed, with the reason for its Event.
struct ActionError {
    reason: String,
    attempt: String,
    error: ApiError,
}

type Outcome<T = ()> = Result<T, Box<ActionError>>;

/// Such as `failed("Create", "Service", name)`.
fn failed(verb: &str, kind: &str, name: &str) -> impl FnOnce(ApiError) -> Box<ActionError> + use<> {
    let reason = format!("FailedTo{verb}{kind}");
    let attempt = format!("Cannot {} {kind} {name}", verb.to_lowercase());
    |error| Box::new(ActionError { reason, attempt, error })
}

pub struct Apply<'a> {
    pub engine: &'a Engine,
    pub object: &'a RayObject,
}

impl Apply<'_> {
    /// Tries every action, since one that is refused must not hold up the rest. The first refusal
    /// is left in `memory`, for the next plan to show.
    pub async fn act(&self, actions: Vec<Action>, memory: &mut Memory) -> anyhow::Result<()> {
        let mut first_error = None;
        for action in actions {
            let blocks_the_rest = matches!(action, Action::EnsureToken(_));
            let Err(error) = self.take(action).await else { continue };
            first_error.get_or_insert(error);
            if blocks_the_rest {
                break;
            }
        }
        let Some(failed) = first_error else {
            memory.refusal = None;
            return Ok(());
        };
        let message = journal::head(&format!("{}: {}", failed.attempt, failed.error), 2048);
        let latest = Refusal::new(&message, &failed.error);
        if latest.is_some() && latest != memory.refusal {
            self.record(KubeEvent::warning(&failed.reason, &message));
            memory.refusal = latest;
        }
        anyhow::bail!(message)
    }

    async fn take(&self, action: Action) -> Outcome {
        match action {
            Action::ApplyChild(child) => self.write(child).await,
            Action::DeleteChild(kind, child) => {
                self.delete(self.engine.children(kind), &self.object.key, &child).await
            }
            Action::EnsureToken(secret) => self.ensure_token(secret).await,
            Action::CreatePods(pods) => self.create_pods(pods).await,
            Action::DeletePods { pods, why } => self.delete_pods(&pods, &why).await,
            Action::ForceDeletePod(pod) => self.force_delete_pod(&pod).await,
            Action::PatchPod(patch) => {
                let patched = self.merge(&self.engine.pods, patch).await?;
                patched.iter().for_each(|pod| self.engine.on_pod(pod));
                Ok(())
            }
            Action::LookUpWarning(pod) => {
                self.engine.request_warning_lookup(self.object, pod);
                Ok(())
            }
            Action::CreateCluster(cluster) => {
                let created = self.create(&self.engine.clusters.cache, cluster).await?;
                created.iter().for_each(|view| self.engine.on_cluster(view));
                Ok(())
            }
            Action::PatchCluster(patch) => {
                let patched = self.merge(&self.engine.clusters.cache, patch).await?;
                patched.iter().for_each(|view| self.engine.on_cluster(view));
                Ok(())
            }
            Action::DeleteCluster { cluster, skip_drain } => {
                let key = Key::new(&self.object.key.namespace, &cluster.name);
                self.delete(&self.engine.clusters.cache, &key, &cluster).await?;
                self.skip_drain(skip_drain).await
            }
            Action::PatchService(patch) => {
                self.merge(&self.engine.services.cache, patch).await.map(drop)
            }
            Action::Job(action) => self.take_for_job(action).await,
        }
    }

    async fn create<V: View>(&self, cache: &Cache<V>, mut new: Value) -> Outcome<Option<Arc<V>>> {
        new["metadata"]["ownerReferences"] = self.object.as_owner();
        let kind = &cache.resource().kind;
        let name = new["metadata"]["name"].as_str().unwrap_or_default();
        let created =
            self.objects(cache).create(&new).await.map_err(failed("Create", kind, name))?;
        self.record_success("Created", kind, name);
        Ok(cache.insert(created))
    }

    /// It is no failure if the object has changed or gone: the next plan will know.
    ///
    /// The caller must enqueue what depends on the result. It may include another writer's change,
    /// for which the watch sends no notification once the result is cached.
    async fn merge<V: View>(&self, cache: &Cache<V>, patch: Patch) -> Outcome<Option<Arc<V>>> {
        match self.objects(cache).merge(&patch.target, patch.body).await {
            Ok(answer) => {
                patch.event.into_iter().for_each(|event| self.record(event));
                Ok(cache.insert(answer))
            }
            Err(error) if error.is_conflict() || error.is_not_found() => Ok(None),
            Err(error) => Err(failed("Update", &cache.resource().kind, &patch.target.name)(error)),
        }
    }

    async fn delete<V: View>(&self, cache: &Cache<V>, key: &Key, meta: &Meta) -> Outcome {
        let kind = &cache.resource().kind;
        self.objects(cache).delete(meta, None).await.map_err(failed("Delete", kind, &meta.name))?;
        cache.mark_deleting(key, &meta.name, &meta.uid);
        self.record_success("Deleted", kind, &meta.name);
        Ok(())
    }

    fn objects<'a, V: View>(&'a self, cache: &'a Cache<V>) -> Objects<'a> {
        self.engine.kube.objects(cache.resource(), &self.object.key.namespace)
    }

    fn record_success(&self, verb: &str, kind: &str, name: &str) {
        self.record(KubeEvent::normal(format!("{verb}{kind}"), format!("{verb} {name}")));
    }

    fn record(&self, event: KubeEvent) {
        self.engine.record(self.object, event);
    }
}
