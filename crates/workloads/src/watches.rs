//! Keeps the index of members, and brings Jobs under a queue that the webhook did not see.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::core::{ApiResource, ObjectList};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_reconcile::{ApiError, Cache, Change, Key, Meta, RawObject, View};
use slipway_resources::queue::KUEUE_LABEL;
use slipway_resources::workload::{HELD_LABEL, POD_GROUP_LABEL, SUSPENDED_ANNOTATION, Subject};
use slipway_runtime::Backoff;
use tokio::sync::{Notify, mpsc};

use crate::job::{self, JobView};
use crate::members::{Index, Member, TrackedJob};
use crate::owners::resource_of;
use crate::{Ancestry, Holder, PodEvent, Resume};

/// How soon Jobs that were left to Kueue, or to no queue, are looked at again.
const INTAKE_INTERVAL: Duration = Duration::from_secs(5);

type Metadata = RawObject<IgnoredAny, IgnoredAny>;

enum Input {
    Job(Change<JobView>),
    /// A pod counts whose Job lacks the label by which Jobs are watched.
    Unlabelled(String, Subject),
    Listed,
}

/// A Job with Kueue's label. Most are Kueue's own, so only one that may be taken in is kept.
#[derive(Clone)]
struct Candidate {
    meta: Meta,
    job: Option<Arc<JobView>>,
}

impl View for Candidate {
    type Spec = Value;
    type Status = Value;

    fn read(raw: RawObject<Value, Value>) -> Option<(Key, Self)> {
        let (key, job) = JobView::read(raw)?;
        let meta = job.meta.clone();
        Some((key, Self { meta, job: (job.is_suspended && job.is_unedited).then(|| job.into()) }))
    }

    slipway_reconcile::meta_field!();
}

impl Holder {
    /// Runs for one term as leader. A cluster with no queue pays for none of its watches.
    pub(crate) async fn watch_members(&self) {
        *self.index.lock() = Index::default();
        self.is_listed.send_replace(false);
        if self.controller.cache.keys().is_empty()
            && !retry("list held pods", || self.has_held_pods()).await
        {
            let mut covered = self.tracker.covered.subscribe();
            let _ = covered.wait_for(|it| it.as_ref().is_some_and(|it| !it.is_empty())).await;
        }
        let (inputs, received) = mpsc::unbounded_channel();
        let send = &|input| drop(inputs.send(input));
        let kube = &self.driver.kube;
        let jobs = job::resources().map(Cache::<JobView>::new);
        let watch_jobs =
            jobs.iter().map(|it| it.watch(kube, HELD_LABEL, |it| send(Input::Job(it))));
        let pods_listed = Notify::new();
        let listed = async {
            pods_listed.notified().await;
            join_all(jobs.iter().map(Cache::synced_or_absent)).await;
            send(Input::Listed);
        };
        let on_pod = |event| match event {
            PodEvent::Changed { pod, .. } if pod.is_followed() => {
                let job = pod.ancestry.job.clone().filter(|_| !pod.meta.deleting);
                if let Some(job) = job.filter(|job| self.index.lock().get(&job.uid).is_none()) {
                    send(Input::Unlabelled(pod.namespace.clone(), job));
                }
                self.change(|index| index.put(Member::Pod(pod)));
            }
            PodEvent::Changed { pod, .. } | PodEvent::Gone { pod, .. } => {
                self.change(|index| index.remove(&pod.meta.uid));
            }
            PodEvent::Missing { uid } => self.change(|index| index.remove(&uid)),
            PodEvent::Listed => pods_listed.notify_one(),
            PodEvent::Gap { .. }
            | PodEvent::Resumed { .. }
            | PodEvent::Progress { .. }
            | PodEvent::NodeUsage { .. } => {}
        };
        tokio::join!(
            self.tracker.follow(Resume { only_others: true, ..Resume::default() }, on_pod),
            join_all(Vec::from_iter(watch_jobs)),
            listed,
            self.index_jobs(received),
            join_all(job::resources().map(|resource| self.take_in(resource))),
        );
    }

    pub(crate) fn change(&self, edit: impl FnOnce(&mut Index) -> Vec<Key>) {
        let changed = edit(&mut self.index.lock());
        changed.into_iter().for_each(|key| self.controller.enqueue(key));
    }

    async fn has_held_pods(&self) -> Result<bool, ApiError> {
        let (pods, query) =
            (ApiResource::erase::<Pod>(&()), ListParams::default().labels(HELD_LABEL));
        for scope in self.driver.kube.scopes() {
            let found: ObjectList<Metadata> =
                self.driver.kube.objects(&pods, scope).list(&query.clone().limit(1)).await?;
            if !found.items.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn index_jobs(&self, mut inputs: mpsc::UnboundedReceiver<Input>) {
        let mut tried = String::new();
        while let Some(input) = inputs.recv().await {
            match input {
                Input::Job(Change { object, gone: true, .. }) => {
                    self.change(|index| index.remove(&object.meta.uid));
                }
                Input::Job(Change { object, .. }) => {
                    if let Some(ancestry) =
                        retry("read a Job's owners", || self.ancestry_of(&object)).await
                    {
                        let job = TrackedJob { view: object, ancestry: Arc::new(ancestry) };
                        self.change(|index| index.put(Member::Job(job)));
                    }
                }
                Input::Unlabelled(_, job)
                    if job.uid == tried || self.index.lock().get(&job.uid).is_some() => {}
                Input::Unlabelled(namespace, job) => {
                    let patch = json!({"metadata": {"labels": {HELD_LABEL: "true"}}});
                    match self.patch_job(&namespace, &job, patch).await {
                        Err(error) if !error.is_stale() => {
                            tracing::warn!(namespace, job.name, %error, "cannot label a Job");
                        }
                        _ => tried = job.uid,
                    }
                }
                Input::Listed => drop(self.is_listed.send_replace(true)),
            }
        }
    }

    /// `None` unless the Job is held as a whole, and not as a part of something else.
    pub(crate) async fn ancestry_of(&self, job: &JobView) -> Result<Option<Ancestry>, ApiError> {
        let mut chain = self.tracker.owners.chain(&job.namespace, job.link.clone()).await?.links;
        chain.insert(0, job.template.clone());
        let ancestry = Ancestry::as_if(&job.namespace, &chain, false);
        let is_grouped = job.template.label(POD_GROUP_LABEL).is_some();
        Ok((ancestry.job.as_ref() == Some(&job.link.subject) && !is_grouped).then_some(ancestry))
    }

    pub(crate) async fn patch_job(
        &self,
        namespace: &str,
        job: &Subject,
        patch: Value,
    ) -> Result<Option<JobView>, ApiError> {
        let Some(resource) = resource_of(job) else { return Ok(None) };
        let meta = Meta { name: job.name.clone(), uid: job.uid.clone(), ..Meta::default() };
        let patched = self.driver.kube.objects(&resource, namespace).merge(&meta, patch).await?;
        Ok(JobView::read(patched).map(|(_, view)| view))
    }

    /// Queues the Jobs that were created suspended for Kueue's sake, as the webhook would have.
    /// Those from before Slipway could hold them stay suspended, since nobody expects them to start.
    async fn take_in(&self, resource: ApiResource) {
        let since = retry("read the CRD of Workloads", || self.installed_at()).await;
        let (jobs, changed) = (Cache::<Candidate>::new(resource), Notify::new());
        let scan = async {
            loop {
                let _ = tokio::time::timeout(INTAKE_INTERVAL, changed.notified()).await;
                let all = jobs.keys().into_iter().flat_map(|key| jobs.get(&key));
                let new = Vec::from_iter(all.filter_map(|it| it.job.clone()));
                for job in new.iter().filter(|job| job.created_at >= since) {
                    if let Err(error) = self.queue_suspended(job).await
                        && !error.is_stale()
                    {
                        tracing::warn!(job.namespace, job.meta.name, %error, "cannot queue a Job");
                    }
                }
            }
        };
        let labels = format!("{KUEUE_LABEL},!{HELD_LABEL}");
        let on_change =
            |change: Change<Candidate>| change.object.job.iter().for_each(|_| changed.notify_one());
        tokio::join!(jobs.watch(&self.driver.kube, &labels, on_change), scan);
    }

    async fn queue_suspended(&self, job: &JobView) -> Result<(), ApiError> {
        if !self.must_hold_job(job).await? {
            return Ok(());
        }
        let patch = json!({"metadata": {
            "resourceVersion": job.meta.version.to_string(),
            "labels": {HELD_LABEL: "true"},
            "annotations": {SUSPENDED_ANNOTATION: "true"},
        }});
        self.patch_job(&job.namespace, &job.link.subject, patch).await.map(drop)
    }

    async fn installed_at(&self) -> Result<Timestamp, ApiError> {
        let ApiResource { plural, group, .. } = self.controller.cache.resource();
        let definitions = ApiResource::erase::<CustomResourceDefinition>(&());
        let definitions = self.driver.kube.objects(&definitions, "");
        let found = definitions.get_metadata::<Metadata>(&format!("{plural}.{group}")).await?;
        Ok(found.map_or(Timestamp::MAX, |definition| definition.created()))
    }
}

pub(crate) async fn retry<T, F: Future<Output = Result<T, ApiError>>>(
    what: &str,
    attempt: impl Fn() -> F,
) -> T {
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => tracing::warn!(%error, "cannot {what}; trying again"),
        }
        backoff.wait().await;
    }
}
