//! Carries out a plan: the status first, and then the actions.

mod children;
mod ingress;
mod pods;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_reconcile::{ApiError, Cache, Key, KubeEvent, Meta, Objects, RawObject, View};

use crate::engine::Engine;
use crate::observe::RayObject;
use crate::plan::{Action, Plan, Refusal};

/// Why the API server refused each object's last plan, by the object's UID.
#[derive(Default)]
pub struct Refusals(Mutex<HashMap<String, Refusal>>);

impl Refusals {
    pub fn of(&self, object: &RayObject) -> Option<Refusal> {
        self.0.lock().get(&object.meta.uid).cloned()
    }

    /// Says whether that is news.
    pub fn set(&self, object: &RayObject, refusal: Option<&Refusal>) -> bool {
        let (mut all, uid) = (self.0.lock(), &object.meta.uid);
        let before = match refusal {
            Some(refusal) => all.insert(uid.clone(), refusal.clone()),
            None => all.remove(uid),
        };
        before.as_ref() != refusal
    }
}

/// A request that failed, with the reason of the Event that tells of it.
struct Setback {
    reason: String,
    attempt: String,
    error: ApiError,
}

type Outcome<T = ()> = Result<T, Box<Setback>>;

/// Such as `failed("Create", "Service", name)`.
fn failed(verb: &str, kind: &str, name: &str) -> impl FnOnce(ApiError) -> Box<Setback> + use<> {
    let reason = format!("FailedTo{verb}{kind}");
    let attempt = format!("Cannot {} {kind} {name}", verb.to_lowercase());
    |error| Box::new(Setback { reason, attempt, error })
}

pub struct Apply<'a, T> {
    pub engine: &'a Engine,
    pub cache: &'a Cache<T>,
    pub object: &'a RayObject,
}

impl<T: View> Apply<'_, T> {
    /// Proves that the plan was made from the object as it is, and writes its status if that has
    /// changed. Returns the object, or `None` if the cache is behind.
    pub async fn confirm<S: Serialize + PartialEq>(
        &self,
        view: &Arc<T>,
        before: &S,
        plan: &Plan<S>,
    ) -> Result<Option<Arc<T>>, ApiError> {
        let (objects, meta) = (self.objects(self.cache), &self.object.meta);
        if plan.status != *before {
            let written = match objects.write_status(meta, json!(plan.status)).await {
                Err(error) if error.is_conflict() || error.is_not_found() => return Ok(None),
                answer => self.cache.insert(answer?),
            };
            plan.events.iter().for_each(|event| self.record(event.clone()));
            return Ok(written);
        }
        if !plan.actions.is_empty() {
            let actual = objects.get::<RawObject<IgnoredAny, IgnoredAny>>(&meta.name).await?;
            if actual.is_none_or(|actual| actual.meta().version != meta.version) {
                return Ok(None);
            }
        }
        Ok(Some(view.clone()))
    }

    /// Tries every action, since one that is refused must not hold up the rest. Returns when to
    /// plan again.
    pub async fn act<S>(&self, plan: Plan<S>) -> anyhow::Result<Option<Duration>> {
        let (has_acted, mut setbacks) = (!plan.actions.is_empty(), Vec::new());
        for action in plan.actions {
            let is_vital = matches!(action, Action::EnsureToken(_));
            let Err(setback) = self.take(action).await else { continue };
            setbacks.push(setback);
            if is_vital {
                break;
            }
        }
        let Some(setback) = setbacks.first() else {
            let has_cleared = self.engine.refusals.set(self.object, None);
            let wake_at =
                if has_acted || has_cleared { Some(Timestamp::MIN) } else { plan.requeue };
            return Ok(wake_at
                .map(|at| at.duration_since(Timestamp::now()).try_into().unwrap_or_default()));
        };
        let message = format!("{}: {}", setback.attempt, setback.error);
        let message = slipway_reconcile::journal::head(&message, 2048);
        let refusal = Refusal::new(&message, &setback.error);
        if refusal.is_some() && self.engine.refusals.set(self.object, refusal.as_ref()) {
            self.record(KubeEvent::warning(&setback.reason, &message));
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
                let created = self.create(&self.engine.clusters, cluster).await?;
                created.iter().for_each(|view| self.engine.on_cluster(view));
                Ok(())
            }
            Action::PatchCluster { cluster, patch, event } => {
                self.patch_cluster(&cluster, patch, event).await
            }
            Action::DeleteCluster { cluster, skip_drain } => {
                let key = Key::new(&self.object.key.namespace, &cluster.name);
                self.delete(&self.engine.clusters, &key, &cluster).await?;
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
        let edited = self.merge(&self.engine.clusters, cluster, patch, event).await?;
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
