//! Creates objects, and classifies the API server's refusals.

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_frameworks::{Extra, ExtraKind, Job, Launch, Ownership};
use slipway_reconcile::{ApiError, Cache, Key, RawObject, View};
use slipway_resources::queue::Placement;

use super::Apply;
use super::results::{ActionResult, Answer};
use crate::engine::{Replicas, resource_of};
use crate::memory::{ObjectId, RefusalKind};
use crate::observe::{FINALIZER, GATE, JobView, RETRIES};
use crate::plan::{Action, Slot};

impl Apply<'_> {
    pub(super) async fn create(&self, view: &JobView, action: Action) -> Answer {
        let Some(job) = self.job else { return Ok(ActionResult::Nothing) };
        let Replicas { pods, services } = self.reconciler.replicas();
        match action {
            Action::CreatePod { slot, launch, retries, gated } => {
                let mut pod = self.pod(job, slot, &launch, retries, gated);
                if let Some(flavor) = view.grant().and_then(|grant| grant.flavor.as_ref()) {
                    apply_flavor(&mut pod["spec"], flavor);
                }
                self.create_owned(pods, ObjectId::of("Pod", &pod), &pod, view).await
            }
            Action::DryRunPod(slot) => {
                let pod = self.pod(job, slot, &Launch::default(), 0, false);
                let id = ObjectId::of("Pod", &pod);
                match self.objects(pods).try_create(&pod).await {
                    Ok(()) => Ok(ActionResult::Confirmed(id)),
                    Err(error) => refusal(id, error),
                }
            }
            Action::CreateService(slot) => {
                let service = job.service(slot.replica(job), &self.engine.rules.options);
                self.create_owned(services, ObjectId::of("Service", &service), &service, view).await
            }
            Action::CreateRun(run) => {
                let id = ObjectId::of(job.kind.kind(), &run);
                let key = Key::new(&self.key.namespace, &id.name);
                let answer = self.create_owned(&self.reconciler.jobs.cache, id, &run, view).await;
                // The response has put the run in the cache, so its watch event enqueues nothing.
                self.reconciler.jobs.enqueue(key);
                answer
            }
            Action::CreateExtra(extra) if extra.ownership == Ownership::Shared => {
                self.create_shared(&extra).await
            }
            Action::CreateExtra(extra) => {
                let cache = self.engine.extras(extra.kind).await;
                let id = ObjectId::extra(&extra);
                match self.create_owned(&cache, id, &extra.object, view).await? {
                    // The operator that ran the job before created it, without our label.
                    ActionResult::NotInCache(_) => self.update(&extra).await,
                    result => Ok(result),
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
    ) -> Answer {
        let objects = self.objects(cache);
        let error = match objects.create(object).await.map(|created| cache.insert(created)) {
            Ok(Some(_)) => return Ok(ActionResult::Created(id)),
            Ok(None) => return Ok(ActionResult::NotInCache(id)),
            Err(error) if error.is_already_exists() => error,
            Err(error) => return refusal(id, error),
        };
        if let Some(mut found) = objects.get::<RawObject<T::Spec, T::Status>>(&id.name).await? {
            if !found.meta().is_owned_by(&owner.meta.uid) {
                return refusal(id, error);
            }
            // Without its labels, the watch would never show it.
            let labels = &object["metadata"]["labels"];
            let differs = |(key, value): (&String, &Value)| found.label(key) != value.as_str();
            if labels.as_object().into_iter().flatten().any(differs) {
                found =
                    objects.merge(&found.meta(), json!({"metadata": {"labels": labels}})).await?;
            }
            cache.insert(found);
        }
        Ok(ActionResult::NotInCache(id))
    }

    async fn update(&self, extra: &Extra) -> Answer {
        let cache = self.engine.extras(extra.kind).await;
        let id = ObjectId::extra(extra);
        let mut object = extra.object.clone();
        // A pod's spec cannot change, so another operator's pod gets only our metadata.
        if extra.kind == ExtraKind::POD {
            object.as_object_mut().map(|pod| pod.remove("spec"));
        }
        match self.objects(&cache).apply(extra.name(), &object).await.map(|it| cache.insert(it)) {
            Ok(Some(_)) => Ok(ActionResult::Updated(id)),
            Ok(None) => Ok(ActionResult::NotInCache(id)),
            Err(error) => refusal(id, error),
        }
    }

    async fn create_shared(&self, extra: &Extra) -> Answer {
        let resource = resource_of(extra.kind);
        let objects = self.engine.driver.kube.objects(&resource, &self.key.namespace);
        let response = match objects.get::<IgnoredAny>(extra.name()).await {
            Ok(None) => objects.create::<IgnoredAny>(&extra.object).await.map(drop),
            found => found.map(drop),
        };
        match response {
            Err(error) if !error.is_already_exists() => refusal(ObjectId::extra(extra), error),
            _ => Ok(ActionResult::Confirmed(ObjectId::extra(extra))),
        }
    }
}

fn apply_flavor(spec: &mut Value, flavor: &Placement) {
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
fn refusal(id: ObjectId, error: ApiError) -> Answer {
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
