//! A pass over a job of a kind that Slipway only observes.

use std::sync::Arc;

use jiff::Timestamp;
use slipway_reconcile::{Key, ObserveOnly, journal};
use slipway_resources::lifecycle::Attempt;

use crate::apply::edit_pod;
use crate::controller::Controller;
use crate::observe::{JobView, PodView};
use crate::plan::{Edit, observer};
use crate::report;
use crate::service::Engine;

impl Controller {
    /// Reports the job as its conditions and pods show it.
    pub(crate) async fn look_on(
        &self,
        engine: &Engine,
        (key, view, pods): (&Key, &JobView, &[Arc<PodView>]),
        observe_only: &ObserveOnly,
        attempts: &mut Vec<Attempt>,
    ) -> anyhow::Result<()> {
        if *observe_only != ObserveOnly::Flag {
            self.hand_back(engine, key, view, pods).await?;
        }
        let manifest = view.manifest(self.kind);
        let checked = slipway_frameworks::check_with(self.kind, &manifest, &engine.rules.options);
        if checked.policy.managed_elsewhere {
            return Ok(());
        }
        let job = checked.job.as_ref();
        if let Some(job) = job {
            observer::note_attempts(job, pods, attempts, Timestamp::now());
        }
        let mut capped = Vec::new();
        journal::append_attempts(&mut capped, attempts, "");
        let view = &observer::with_record(view, &capped, &observe_only.to_string());
        let namespace_uid = engine.namespaces.uid(&engine.kube, &key.namespace).await?;
        let subject = report::Subject { engine, kind: self.kind, key, view, job };
        subject.announce(&namespace_uid, &[], None);
        Ok(())
    }

    /// Takes our marks off the pods of a job that we ran until a rival came, which knows neither.
    async fn hand_back(
        &self,
        engine: &Engine,
        key: &Key,
        view: &JobView,
        pods: &[Arc<PodView>],
    ) -> anyhow::Result<()> {
        let cache = &engine.replicas[&self.kind.group].pods;
        for pod in pods.iter().filter(|pod| pod.meta.is_owned_by(&view.meta.uid)) {
            for (marked, edit) in
                [(pod.gated, Edit::Ungate), (pod.has_finalizer, Edit::RemoveFinalizer)]
            {
                if marked {
                    edit_pod(engine, cache, key, &pod.meta, edit).await?;
                }
            }
        }
        Ok(())
    }
}
