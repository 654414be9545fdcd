//! Takes the actions of a confirmed plan.

mod children;
mod ingress;
mod pods;

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use slipway_reconcile::{ApiError, Cache, Key, KubeEvent, Meta, Objects, View, journal};

use crate::engine::Engine;
use crate::memory::Memory;
use crate::observe::RayObject;
use crate::plan::{Action, Plan, Refusal};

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

pub struct Apply<'a, T> {
    pub engine: &'a Engine,
    pub cache: &'a Cache<T>,
    pub object: &'a RayObject,
}

impl<T: View> Apply<'_, T> {
    /// Tries every action, since one that is refused must not hold up the rest. `refusal` is left
    /// with the first refusal, for the next plan to show.
    pub async fn act(
        &self,
        actions: Vec<Action>,
        refusal: &mut Option<Refusal>,
    ) -> anyhow::Result<()> {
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
            *refusal = None;
            return Ok(());
        };
        let message = journal::head(&format!("{}: {}", failed.attempt, failed.error), 2048);
        let latest = Refusal::new(&message, &failed.error);
        if latest.is_some() && latest != *refusal {
            self.record(KubeEvent::warning(&failed.reason, &message));
            *refusal = latest;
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
            Action::PatchPod { pod, metadata, event } => {
                self.patch_pod(&pod, metadata, event).await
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
            Action::PatchCluster { cluster, patch, event } => {
                self.patch_cluster(&cluster, patch, event).await
            }
            Action::DeleteCluster { cluster, skip_drain } => {
                let key = Key::new(&self.object.key.namespace, &cluster.name);
                self.delete(&self.engine.clusters.cache, &key, &cluster).await?;
                self.skip_drain(skip_drain).await
            }
            Action::PatchMetadata(metadata) => {
                let patch = json!({"metadata": metadata});
                self.merge(self.cache, &self.object.meta, patch, None).await?;
                // The answer may hold another writer's change, which the watch will now pass over.
                let marked = self.engine.clusters.get(&self.object.key);
                marked.iter().for_each(|view| self.engine.on_cluster(view));
                Ok(())
            }
            Action::RemoveFinalizer { finalizer, event } => {
                self.remove_finalizer(finalizer, event).await
            }
        }
    }

    async fn patch_cluster(
        &self,
        cluster: &Meta,
        mut patch: Value,
        event: Option<KubeEvent>,
    ) -> Outcome {
        if patch.get("spec").is_some() {
            patch["metadata"]["resourceVersion"] = cluster.version.to_string().into();
        }
        let edited = self.merge(&self.engine.clusters.cache, cluster, patch, event).await?;
        edited.iter().for_each(|view| self.engine.on_cluster(view));
        Ok(())
    }

    async fn remove_finalizer(&self, finalizer: &str, event: Option<KubeEvent>) -> Outcome {
        let RayObject { meta, finalizers, .. } = self.object;
        let left = Vec::from_iter(finalizers.iter().filter(|it| *it != finalizer));
        let patch =
            json!({"metadata": {"finalizers": left, "resourceVersion": meta.version.to_string()}});
        self.merge(self.cache, meta, patch, event).await.map(drop)
    }

    async fn create<V: View>(
        &self,
        cache: &Cache<V>,
        mut object: Value,
    ) -> Outcome<Option<Arc<V>>> {
        object["metadata"]["ownerReferences"] = self.object.as_owner();
        let (kind, name) =
            (&cache.resource().kind, object["metadata"]["name"].as_str().unwrap_or_default());
        let created =
            self.objects(cache).create(&object).await.map_err(failed("Create", kind, name))?;
        self.record(KubeEvent::normal(format!("Created{kind}"), format!("Created {name}")));
        Ok(cache.insert(created))
    }

    /// It is no failure if the object has changed or gone: the next plan will know.
    async fn merge<V: View>(
        &self,
        cache: &Cache<V>,
        of: &Meta,
        patch: Value,
        event: Option<KubeEvent>,
    ) -> Outcome<Option<Arc<V>>> {
        match self.objects(cache).merge(of, patch).await {
            Ok(answer) => {
                event.into_iter().for_each(|event| self.record(event));
                Ok(cache.insert(answer))
            }
            Err(error) if error.is_conflict() || error.is_not_found() => Ok(None),
            Err(error) => Err(failed("Update", &cache.resource().kind, &of.name)(error)),
        }
    }

    async fn delete<V: View>(&self, cache: &Cache<V>, key: &Key, meta: &Meta) -> Outcome {
        let kind = &cache.resource().kind;
        self.objects(cache).delete(meta, None).await.map_err(failed("Delete", kind, &meta.name))?;
        cache.mark_deleting(key, &meta.name, &meta.uid);
        self.record(KubeEvent::normal(format!("Deleted{kind}"), format!("Deleted {}", meta.name)));
        Ok(())
    }

    fn objects<'a, V: View>(&'a self, cache: &'a Cache<V>) -> Objects<'a> {
        self.engine.kube.objects(cache.resource(), &self.object.key.namespace)
    }

    fn record(&self, event: KubeEvent) {
        self.engine.record(self.object, event);
    }
}
