//! TrainJobs' runtimes: reading the one that a new job names, and installing the shipped ones.

use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_frameworks::trainer;
use slipway_reconcile::training_runtime::read_runtime;
use slipway_reconcile::{ApiError, Key, Meta, RawObject, View};
use slipway_resources::kinds::Group;
use slipway_resources::training::trainer::RuntimeKind;
use slipway_runtime::Backoff;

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
    pub async fn attach_runtime(&self, key: &Key, job: &mut Value) -> Result<(), String> {
        if self.kind.group == Group::Trainer && trainer::attached_runtime(job).is_none() {
            let runtime = read_runtime(&self.engine.driver.kube, &key.namespace, job).await;
            let runtime =
                runtime.map_err(|why| format!("The job waits for its runtime: {why}."))?;
            runtime.iter().for_each(|runtime| trainer::attach_runtime(job, runtime));
        }
        Ok(())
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
