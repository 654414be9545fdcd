//! Takes the actions of a confirmed plan, and keeps in [`Memory`] what the next plan must know.

mod create;
mod edit;
mod heartbeats;
mod kills;
mod ssh_keys;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use slipway_frameworks::{ExtraKind, Job};
use slipway_reconcile::{
    ApiError, Cache, Key, Kube, KubeEvent, Meta, Objects, RawObject, View, slow_start,
};
use slipway_resources::kinds::Group;

use crate::engine::{Replicas, resource_of};
use crate::memory::{Memory, ObjectId, PodWarning, Refusal, RefusalKind};
use crate::observe::JobView;
use crate::plan::{Action, Target};
use crate::reconciler::JobReconciler;

/// For more objects than this, an Event gives their number and not their names.
const MAX_NAMED: usize = 5;

pub struct Apply<'a> {
    pub reconciler: &'a JobReconciler,
    pub key: &'a Key,
    pub view: &'a JobView,
    pub job: Option<&'a Job>,
    pub memory: Mutex<&'a mut Memory>,
    /// The names of the objects created or deleted, by verb and kind. Each group gets one Event.
    pub changed: Mutex<BTreeMap<(&'static str, &'static str), Vec<String>>>,
}

enum Failure {
    /// The next plan shows it, and acts on it.
    Refused(ObjectId, RefusalKind, String),
    /// The object exists and is the job's, but the watch had not shown it.
    NotInCache(ObjectId),
    /// There was no response, or one that no plan can act on.
    Api(ApiError),
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl Apply<'_> {
    pub async fn act(&self, actions: Vec<Action>) -> Result<(), ApiError> {
        // After one refusal, the other pods would only be refused too.
        let refused = &AtomicBool::new(false);
        let perform = async |action: Action| {
            let is_bulk = matches!(action, Action::CreatePod { .. } | Action::CreateService(_));
            if is_bulk && (refused.load(Ordering::Relaxed) || self.is_job_deleted()) {
                return Ok(());
            }
            let result = self.perform(action).await;
            refused.fetch_or(is_bulk && result.is_err(), Ordering::Relaxed);
            result
        };
        let results = self.reconciler.engine.shares.run(actions.into_iter().map(perform)).await;
        self.record_events();
        if results.iter().any(Result::is_err) {
            // A pod may exist although its creation failed.
            self.memory.lock().sole_writer_until = None;
        }
        self.remember_refusals(results.into_iter().filter_map(Result::err))
    }

    fn is_job_deleted(&self) -> bool {
        let cached = self.reconciler.jobs.get(self.key);
        cached.is_none_or(|job| job.meta.deleting || job.meta.uid != self.view.meta.uid)
    }

    async fn perform(&self, action: Action) -> Result<(), Failure> {
        let Self { reconciler, key, view, .. } = self;
        match action {
            Action::Edit(pod, edit) => reconciler.edit_pod(key, &pod, edit).await?,
            Action::Relabel(pod, labels) => {
                reconciler.patch_pod(key, &pod, json!({"metadata": {"labels": labels}})).await?;
            }
            Action::Delete(target, object) => self.delete(target, &object).await?,
            Action::ReadWarning(pod) => {
                let warning = slow_start::last_warning(self.kube(), &key.namespace, &pod).await;
                let read = PodWarning { pod_uid: pod.uid, asked_at: Timestamp::now(), warning };
                let mut memory = self.memory.lock();
                memory.pod_warning = Some(read);
                // The pod may be waiting for its keys, whose deletion no watch would show.
                memory.confirmed.retain(|id| id.kind != ExtraKind::SSH_KEYS.kind);
            }
            Action::ReadLastOutput(pods) => reconciler.read_last_output(key, &view.meta.uid, pods),
            Action::Listen { speakers, recent } => {
                self.memory.lock().listening_since = Some(Timestamp::now());
                reconciler.listen(key, &view.meta.uid, speakers, recent);
            }
            Action::SendCode => {
                let code = self.job.and_then(|job| job.code.clone());
                code.into_iter().for_each(|code| reconciler.send_code(key, &view.meta.uid, code));
            }
            Action::ReadKills { up_to, containers } => self.read_kills(up_to, containers).await?,
            Action::ReadHeartbeats { since, nodes } => self.read_heartbeats(since, nodes).await,
            creation => self.create(creation).await?,
        }
        Ok(())
    }

    async fn delete(&self, target: Target, object: &Meta) -> Result<(), ApiError> {
        let Replicas { pods, services } = self.reconciler.replicas();
        match target {
            Target::Pod => {
                self.delete_from(pods, self.key, object, None).await?;
                self.note_change("Delete", "Pod", &object.name);
            }
            Target::PodByForce => {
                self.delete_from(pods, self.key, object, Some(0)).await?;
                // The next pass must see that the grace period is gone, or it would ask again.
                match self.objects(pods).get(&object.name).await? {
                    Some(pod) => drop(pods.insert(pod)),
                    None => pods.forget(self.key, object),
                }
                self.note_change("Delete", "Pod", &object.name);
            }
            Target::Service => {
                self.delete_from(services, self.key, object, None).await?;
                self.note_change("Delete", "Service", &object.name);
            }
            Target::Extra(kind) => {
                let cache = self.reconciler.engine.extras(kind).await;
                self.delete_from(&cache, self.key, object, None).await?;
                self.memory.lock().extra_pod_restarts += u32::from(kind == ExtraKind::POD);
            }
            Target::Runner(kind) => {
                if self.reconciler.kind.group == Group::Trainer {
                    self.adopt_claims(object).await?;
                }
                let resource = resource_of(kind);
                self.kube()
                    .objects(&resource, &self.key.namespace)
                    .delete_in_foreground(object)
                    .await?;
            }
            Target::Job => {
                let key = Key::new(&self.key.namespace, &object.name);
                self.delete_from(&self.reconciler.jobs.cache, &key, object, None).await?;
            }
        }
        Ok(())
    }

    /// Makes the job the owner of its JobSet's claims, which may hold its checkpoints.
    async fn adopt_claims(&self, job_set: &Meta) -> Result<(), ApiError> {
        let resource = ApiResource::erase::<PersistentVolumeClaim>(&());
        let claims = self.kube().objects(&resource, &self.key.namespace);
        let all: ObjectList<RawObject<IgnoredAny, IgnoredAny>> =
            claims.list(&ListParams::default()).await?;
        let (kind, Meta { name, uid, .. }) = (self.reconciler.kind, &self.view.meta);
        let owner = json!({
            "apiVersion": kind.api_version(), "kind": kind.kind(), "name": name, "uid": uid,
            "controller": true,
        });
        for claim in &all {
            if claim.metadata.owner_references.iter().flatten().any(|it| it.uid == job_set.uid) {
                let patch = json!({"metadata": {"ownerReferences": [owner]}});
                claims.merge::<IgnoredAny>(&claim.meta(), patch).await?;
            }
        }
        Ok(())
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

    fn note_change(&self, verb: &'static str, kind: &'static str, name: &str) {
        self.changed.lock().entry((verb, kind)).or_default().push(name.to_owned());
    }

    fn record_events(&self) {
        for ((verb, kind), names) in self.changed.lock().iter_mut() {
            names.sort_unstable();
            let noun = kind.to_ascii_lowercase();
            let message = match names.len() {
                1 => format!("{verb}d {noun}: {}", names[0]),
                2..=MAX_NAMED => format!("{verb}d {noun}s: {}", names.join(", ")),
                count => format!("{verb}d {count} {noun}s"),
            };
            let event = KubeEvent::normal(format!("Successful{verb}{kind}"), message);
            self.reconciler.jobs.record(self.key, &self.view.meta, event);
        }
    }

    /// Stores all refusals, and then returns the first other error.
    fn remember_refusals(&self, failures: impl Iterator<Item = Failure>) -> Result<(), ApiError> {
        let mut result = Ok(());
        let mut refusals = Vec::new();
        for failure in failures {
            match failure {
                Failure::Refused(id, cause, message) => refusals.push((id, cause, message)),
                Failure::NotInCache(id) => {
                    let message = "it exists, but the watch has not shown it".to_owned();
                    refusals.push((id, RefusalKind::Transient, message));
                }
                Failure::Api(error) => result = result.and(Err(error)),
            }
        }
        let mut memory = self.memory.lock();
        memory.refused_passes += u32::from(!refusals.is_empty());
        let at = Timestamp::now();
        let jitter = 0.5 + fastrand::f64() / 2.0;
        for (id, cause, message) in refusals {
            memory.refusals.insert(id, Refusal { cause, message, at, jitter });
        }
        result
    }

    fn kube(&self) -> &Kube {
        &self.reconciler.engine.driver.kube
    }

    fn objects<'a, T: View>(&'a self, cache: &'a Cache<T>) -> Objects<'a> {
        self.kube().objects(cache.resource(), &self.key.namespace)
    }
}
