//! Takes the actions that only a RayJob has.

use slipway_reconcile::Key;

use super::{Apply, Outcome};
use crate::plan::JobAction;

impl Apply<'_> {
    pub(super) async fn take_for_job(&self, action: JobAction) -> Outcome {
        let (engine, job) = (self.engine, &self.object.key);
        match action {
            JobAction::Patch(patch) => {
                self.merge(&engine.jobs.cache, patch).await?;
                engine.job_poll_queue.enqueue(job.clone());
            }
            JobAction::DeleteSelf => {
                self.delete(&engine.jobs.cache, job, &self.object.meta).await?
            }
            JobAction::CreateSubmitter(pod) => drop(self.create(&engine.submitters, pod).await?),
            JobAction::DeleteSubmitter(pod) => self.delete(&engine.submitters, job, &pod).await?,
            JobAction::DeleteLeftover { cluster, pod } => {
                self.delete(&engine.pods, &Key::new(&job.namespace, &cluster), &pod).await?;
            }
            JobAction::Abandon { cluster, pod } => {
                self.force_delete_pod(&pod).await?;
                engine.submitters.forget(job, &pod);
                engine.pods.forget(&Key::new(&job.namespace, &cluster), &pod);
            }
        }
        Ok(())
    }
}
