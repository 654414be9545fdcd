//! TrainJobs' runtimes: reading the one that a new job names, and installing the shipped ones.

use std::fmt::Display;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::ApiResource;
use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_frameworks::trainer;
use slipway_reconcile::training_runtime::read_runtime;
use slipway_reconcile::{ApiError, Key, Meta, RawObject, View};
use slipway_resources::kinds::Group;
use slipway_resources::manifest;
use slipway_resources::status::JobStatus;
use slipway_resources::training::trainer::RuntimeKind;
use slipway_runtime::Backoff;

use crate::observe::JobView;
use crate::reconciler::JobReconciler;

/// Watched only to enqueue the jobs that wait for one.
#[derive(Clone, Debug)]
pub struct RuntimeView<const CLUSTER_WIDE: bool> {
    meta: Meta,
}

impl<const CLUSTER_WIDE: bool> View for RuntimeView<CLUSTER_WIDE> {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;
    const CLUSTER_WIDE: bool = CLUSTER_WIDE;

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let meta = raw.meta();
        Some((raw.key(&meta.name), Self { meta }))
    }

    slipway_reconcile::meta_field!();
}

impl JobReconciler {
    /// Attaches its runtime to a TrainJob that has no copy yet, or says why it cannot.
    pub async fn attach_runtime(
        &self,
        key: &Key,
        view: &JobView,
        job: &mut Value,
    ) -> Result<(), String> {
        if self.kind.group != Group::Trainer || trainer::attached_runtime(job).is_some() {
            return Ok(());
        }
        let wait = |why: &dyn Display| format!("The job waits for its runtime: {why}.");
        let runtime = match self.snapshot(key, view).await.map_err(|why| wait(&why))? {
            None => read_runtime(&self.engine.driver.kube, &key.namespace, job).await,
            snapshot => Ok(snapshot),
        };
        let runtime = runtime.map_err(|why| wait(&why))?;
        runtime.iter().for_each(|runtime| trainer::attach_runtime(job, runtime));
        Ok(())
    }

    /// The copy that the job was given by Kubeflow Trainer, or before its status was erased.
    async fn snapshot(&self, key: &Key, job: &JobView) -> Result<Option<String>, ApiError> {
        if *job.status == JobStatus::default() {
            return Ok(None);
        }
        let resource = ApiResource::erase::<ConfigMap>(&());
        let maps = self.engine.driver.kube.objects(&resource, &key.namespace);
        let found = maps
            .get::<RawObject<IgnoredAny, IgnoredAny>>(&trainer::snapshot_name(&key.name))
            .await?;
        Ok(found.filter(|it| it.meta().is_owned_by(&job.meta.uid)).and_then(|map| {
            let text = map.rest.get("data")?["runtime"].as_str()?;
            Some(manifest::read(text.as_bytes()).ok()?.pop()?.object.get("spec")?.to_string())
        }))
    }

    /// Creates the shipped runtimes that are missing, once Slipway runs TrainJobs. One that exists
    /// is its administrator's, and is never changed.
    pub async fn install_runtimes(&self) {
        let mut backoff = Backoff::default();
        loop {
            if self.jobs.observe_only().is_none() {
                match self.create_shipped_runtimes().await {
                    Ok(()) => return,
                    Err(error) => tracing::warn!(%error, "cannot install the default runtimes"),
                }
            }
            backoff.wait().await;
        }
    }

    async fn create_shipped_runtimes(&self) -> Result<(), ApiError> {
        let resource = RuntimeKind::Cluster.resource();
        let runtimes = self.engine.driver.kube.objects(&resource, "");
        for runtime in trainer::shipped_runtimes() {
            match runtimes.create::<IgnoredAny>(&runtime).await {
                Err(error) if !error.is_already_exists() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
