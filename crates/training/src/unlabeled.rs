//! Pods that left the watch because someone removed our label, and may still be running.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use slipway_reconcile::{ApiError, Key, Meta, RawObject};

use crate::plan::Edit;
use crate::reconciler::JobReconciler;

#[derive(Default)]
pub struct UnlabeledPods(Mutex<HashMap<Key, Vec<Meta>>>);

impl UnlabeledPods {
    pub fn note(&self, key: &Key, pod: &Meta) {
        self.0.lock().entry(key.clone()).or_default().push(pod.clone());
    }
}

impl JobReconciler {
    /// Brings the job's unlabeled pods back into the watch, so that no plan counts them as gone.
    pub async fn restore_labels(&self, key: &Key) -> Result<(), ApiError> {
        let cache = &self.replicas().pods;
        let pods = self.engine.driver.kube.objects(cache.resource(), &key.namespace);
        let unlabeled = self.unlabeled.0.lock().get(key).cloned().unwrap_or_default();
        for lost in &unlabeled {
            let found = pods.get::<RawObject<IgnoredAny, IgnoredAny>>(&lost.name).await?;
            let Some(pod) = found.map(|pod| pod.meta()).filter(|pod| pod.uid == lost.uid) else {
                continue;
            };
            if self.jobs.owns(&pod) {
                let labels = json!({self.kind.labels().operator: self.kind.operator_name()});
                cache.insert(pods.patch(&pod, json!({"metadata": {"labels": labels}})).await?);
            } else {
                self.edit_pod(key, &pod, Edit::RemoveFinalizer).await?;
            }
        }
        self.unlabeled.0.lock().retain(|other, left| {
            left.retain(|lost| other != key || !unlabeled.contains(lost));
            !left.is_empty()
        });
        Ok(())
    }
}
