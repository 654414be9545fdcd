//! Creating objects, and telling why the API server would not.

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_frameworks::{Extra, ExtraKind, Job, Launch, Ownership};
use slipway_reconcile::{ApiError, Cache, Key, RawObject, View};
use slipway_resources::queue::Placement;

use super::Apply;
use super::results::ActionResult;
use crate::engine::resource_of;
use crate::memory::{ObjectId, RefusalKind};
use crate::observe::{FINALIZER, GATE, JobView, RETRIES};
use crate::plan::{Action, Slot};

impl Apply<'_> {
    pub(super) async fn create(
        &self,
        view: &JobView,
        action: Action,
    ) -> Result<ActionResult, ApiError> {
        let Some(job) = self.job else { return Ok(ActionResult::Nothing) };
        let (replicas, options) = (self.reconciler.replicas(), &self.engine.rules.options);
        let name = |slot: Slot| job.pod_name(slot.replica(job));
        match action {
            Action::CreatePod { slot, launch, retries, gated } => {
                let mut pod = self.pod(job, slot, &launch, retries, gated);
                if let Some(flavor) = view.grant().and_then(|grant| grant.flavor.as_ref()) {
                    place(&mut pod["spec"], flavor);
                }
                self.create_owned(&replicas.pods, ObjectId::pod(name(slot)), &pod, view).await
            }
            Action::DryRunPod(slot) => {
                let (id, pod) =
                    (ObjectId::pod(name(slot)), self.pod(job, slot, &Launch::default(), 0, false));
                match self.objects(&replicas.pods).try_create(&pod).await {
                    Ok(()) => Ok(ActionResult::Confirmed(id)),
                    Err(error) => refusal(id, error),
                }
            }
            Action::CreateService(slot) => {
                let replica = slot.replica(job);
                let id = ObjectId::service(job.service_name(replica));
                self.create_owned(&replicas.services, id, &job.service(replica, options), view)
                    .await
            }
            Action::CreateRun(run) => {
                let name = run["metadata"]["name"].as_str().unwrap_or_default().to_owned();
                let key = Key::new(&self.key.namespace, &name);
                let id = ObjectId { kind: job.kind.kind(), name };
                let done = self.create_owned(&self.reconciler.jobs.cache, id, &run, view).await;
                // The cache has it from the answer, so the watch will not call it news.
                self.reconciler.jobs.enqueue(key);
                done
            }
            Action::CreateExtra(extra) if extra.ownership == Ownership::Shared => {
                self.create_shared(&extra).await
            }
            Action::CreateExtra(extra) => {
                let cache = self.engine.extras(extra.kind).await;
                match self
                    .create_owned(&cache, ObjectId::extra(&extra), &extra.object, view)
                    .await?
                {
                    // The operator that ran the job before made it, without our label.
                    ActionResult::AlreadyExists(_) => self.update(&extra).await,
                    done => Ok(done),
                }
            }
            Action::UpdateExtra(extra) => self.update(&extra).await,
            _ => Ok(ActionResult::Nothing),
        }
    }

    fn pod(&self, job: &Job, slot: Slot, launch: &Launch, retries: u32, gated: bool) -> Value {
        let mut pod = job.pod(slot.replica(job), launch, &self.engine.rules.options);
        pod["metadata"]["annotations"][RETRIES] = retries.to_string().into();
        push(&mut pod["metadata"]["finalizers"], json!(FINALIZER));
        if gated {
            push(&mut pod["spec"]["schedulingGates"], json!({"name": GATE}));
        }
        pod
    }

    async fn create_owned<T: View>(
        &self,
        cache: &Cache<T>,
        id: ObjectId,
        object: &Value,
        owner: &JobView,
    ) -> Result<ActionResult, ApiError> {
        let objects = self.objects(cache);
        let error = match objects.create(object).await {
            Ok(created) => {
                return Ok(cache
                    .insert(created)
                    .map_or(ActionResult::AlreadyExists(id.clone()), |_| {
                        ActionResult::Created(id)
                    }));
            }
            Err(error) => error,
        };
        if !error.is_already_exists() {
            return refusal(id, error);
        }
        match objects.get::<RawObject<T::Spec, T::Status>>(&id.name).await? {
            Some(found) if found.meta().is_owned_by(&owner.meta.uid) => {
                // Without its labels, the watch would never show it.
                let labels = &object["metadata"]["labels"];
                let is_lost = |(key, value): (&String, &Value)| found.label(key) != value.as_str();
                if labels.as_object().into_iter().flatten().any(is_lost) {
                    let patch = json!({"metadata": {"labels": labels}});
                    cache.insert(objects.merge(&found.meta(), patch).await?);
                } else {
                    cache.insert(found);
                }
                Ok(ActionResult::AlreadyExists(id))
            }
            Some(_) => refusal(id, error),
            None => Ok(ActionResult::AlreadyExists(id)),
        }
    }

    async fn update(&self, extra: &Extra) -> Result<ActionResult, ApiError> {
        let cache = self.engine.extras(extra.kind).await;
        let mut object = extra.object.clone();
        // A pod's spec cannot change, so one that another operator made only gets our marks.
        if extra.kind == ExtraKind::POD {
            object.as_object_mut().map(|pod| pod.remove("spec"));
        }
        match self.objects(&cache).apply(extra.name(), &object).await {
            Ok(updated) => Ok(cache
                .insert(updated)
                .map_or(ActionResult::AlreadyExists(ObjectId::extra(extra)), |_| {
                    ActionResult::Updated(ObjectId::extra(extra))
                })),
            Err(error) => refusal(ObjectId::extra(extra), error),
        }
    }

    async fn create_shared(&self, extra: &Extra) -> Result<ActionResult, ApiError> {
        let (id, resource) = (ObjectId::extra(extra), resource_of(extra.kind));
        let objects = self.engine.driver.kube.objects(&resource, &self.key.namespace);
        let made = match objects.get::<IgnoredAny>(extra.name()).await {
            Ok(None) => objects.create::<IgnoredAny>(&extra.object).await.map(drop),
            found => found.map(drop),
        };
        match made {
            Err(error) if !error.is_already_exists() => refusal(id, error),
            _ => Ok(ActionResult::Confirmed(id)),
        }
    }
}

fn place(spec: &mut Value, flavor: &Placement) {
    for (key, value) in &flavor.node_labels {
        spec["nodeSelector"][key] = json!(value);
    }
    flavor.tolerations.iter().for_each(|it| push(&mut spec["tolerations"], json!(it)));
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

/// A refusal is a result, which the next plan shows and acts on. A missing response is an error.
fn refusal(id: ObjectId, error: ApiError) -> Result<ActionResult, ApiError> {
    let Some(code) = error.code() else { return Err(error) };
    let mut message = error.to_string();
    let kind = match (code, error.exceeded_quota()) {
        (_, Some(quota)) => RefusalKind::QuotaExceeded(quota.to_owned()),
        // Webhooks and policies deny with any code, and may allow the same object later.
        _ if error.is_admission_denial() => RefusalKind::Forbidden,
        (400 | 413 | 422, _) => RefusalKind::Invalid,
        (403, _) => RefusalKind::Forbidden,
        _ if error.is_unknown_kind() => {
            message = format!("the {} CRD is not installed in this cluster", id.kind);
            RefusalKind::NotInstalled
        }
        _ if error.is_already_exists() => {
            message = "something else has that name".to_owned();
            RefusalKind::NameTaken
        }
        _ => RefusalKind::Transient,
    };
    Ok(ActionResult::Refused(id, kind, message))
}
