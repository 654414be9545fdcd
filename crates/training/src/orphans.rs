//! What is left to do for a job that is gone or going: its last report, and letting its pods go.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use slipway_reconcile::{Key, Meta, Wire};

use crate::controller::Controller;
use crate::observe::{JobView, PodView};
use crate::plan::Edit;
use crate::service::Engine;
use crate::{apply, report};

#[derive(Default)]
pub struct Orphans {
    /// Pods that left the watch with our finalizer still on them.
    strays: Mutex<HashMap<Key, Vec<Meta>>>,
}

impl Controller {
    pub fn note_stray(&self, key: &Key, pod: &Meta) {
        self.orphans.strays.lock().entry(key.clone()).or_default().push(pod.clone());
    }

    /// Takes the last view of a job that is gone, which we ran or else only observed.
    pub fn note_deleted(&self, engine: &Engine, key: &Key, job: &JobView, _we_ran_it: bool) {
        report::deleted(engine, self.kind, key, job);
    }

    /// Takes our finalizer off the pods that have no job left to report to.
    pub async fn release_orphans(
        &self,
        engine: &Engine,
        key: &Key,
        job: Option<&JobView>,
        pods: &[Arc<PodView>],
    ) -> anyhow::Result<()> {
        let is_orphan = |pod: &Meta, job: Option<&Meta>| {
            let has_job = job.is_some_and(|job| !job.deleting && pod.is_owned_by(&job.uid));
            pod.owner.is_none() || (self.owns_kind(pod) && !has_job)
        };
        let held = pods.iter().filter(|pod| pod.held).map(|pod| &pod.meta);
        let mut orphans: Vec<Meta> =
            held.filter(|pod| is_orphan(pod, job.map(|job| &job.meta))).cloned().collect();
        if !orphans.is_empty() {
            // The pods' watch may be ahead of the jobs'.
            let jobs = engine.kube.objects(self.jobs.resource(), &key.namespace);
            let actual = jobs.get::<Wire<Value, Value>>(&key.name).await?.map(|job| job.meta());
            orphans.retain(|pod| is_orphan(pod, actual.as_ref()));
        }
        let strays = self.orphans.strays.lock().get(key).cloned().unwrap_or_default();
        let pods = &engine.replicas[&self.kind.group].pods;
        let release = async |pod| apply::edit_pod(engine, pods, key, &pod, Edit::Release).await;
        let answers: Vec<_> =
            engine.shares.run(orphans.into_iter().chain(strays.clone()).map(release)).await;
        answers.into_iter().collect::<Result<(), _>>()?;
        self.orphans.strays.lock().retain(|stray_key, left| {
            left.retain(|stray| stray_key != key || !strays.contains(stray));
            !left.is_empty()
        });
        Ok(())
    }
}
