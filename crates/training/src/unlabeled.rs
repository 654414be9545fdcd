//! Pods that left the watch because someone took our label off them, and may still be running.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use slipway_reconcile::{ApiError, Key, Meta, RawObject};

use crate::apply;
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
    /// Brings the job's strays back into the watch, before a plan can take them for gone.
    pub async fn restore_labels(&self, key: &Key) -> Result<(), ApiError> {
        let engine = &self.engine;
        let cache = &self.replicas().pods;
        let pods = engine.driver.kube.objects(cache.resource(), &key.namespace);
        let unlabeled = self.unlabeled.0.lock().get(key).cloned().unwrap_or_default();
        for stray in &unlabeled {
            let found = pods.get::<RawObject<IgnoredAny, IgnoredAny>>(&stray.name).await?;
            let Some(pod) = found.map(|pod| pod.meta()).filter(|pod| pod.uid == stray.uid) else {
                continue;
            };
            if self.jobs.owns(&pod) {
                let labels = json!({self.kind.labels().operator: self.kind.operator_name()});
                cache.insert(pods.patch(&pod, json!({"metadata": {"labels": labels}})).await?);
            } else {
                apply::edit_pod(engine, cache, key, &pod, Edit::RemoveFinalizer).await?;
            }
        }
        self.unlabeled.0.lock().retain(|stray_key, left| {
            left.retain(|stray| stray_key != key || !unlabeled.contains(stray));
            !left.is_empty()
        });
        Ok(())
    }
}
