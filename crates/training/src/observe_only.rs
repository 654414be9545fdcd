//! Jobs of a kind that another operator runs.

use jiff::Timestamp;
use slipway_reconcile::{ApiError, Key, ObserveOnly, journal};
use slipway_resources::lifecycle::Attempt;

use crate::observe::JobView;
use crate::plan::{Edit, observer};
use crate::reconciler::JobReconciler;

impl JobReconciler {
    /// The job as its conditions and pods show it. Attempts that have ended join `attempts`.
    pub fn with_observed_record(
        &self,
        key: &Key,
        view: &JobView,
        why: &ObserveOnly,
        attempts: &mut Vec<Attempt>,
    ) -> Option<JobView> {
        let checked = Some(self.check(view)).filter(|it| !it.policy.managed_elsewhere)?;
        if let Some(job) = &checked.job {
            let pods = self.replicas().pods.get(key);
            observer::note_attempts(job, &pods, attempts, Timestamp::now());
        }
        let mut capped = Vec::new();
        journal::append_attempts(&mut capped, attempts, "");
        Some(observer::with_record(view, &capped, &why.to_string()))
    }

    /// Removes our scheduling gate and finalizer from the pods of a job that another operator has
    /// taken over, since it knows neither.
    pub async fn hand_over(&self, key: &Key, view: &JobView) -> Result<(), ApiError> {
        let pods = self.replicas().pods.get(key);
        for pod in pods.iter().filter(|pod| pod.meta.is_owned_by(&view.meta.uid)) {
            if pod.gated {
                self.edit_pod(key, &pod.meta, Edit::Ungate).await?;
            }
            if pod.has_finalizer {
                self.edit_pod(key, &pod.meta, Edit::RemoveFinalizer).await?;
            }
        }
        Ok(())
    }
}
