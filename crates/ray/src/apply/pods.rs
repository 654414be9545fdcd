//! Creates, patches and deletes pods. One Event covers each batch.

use futures::{StreamExt, stream};
use serde_json::Value;
use slipway_reconcile::{ApiError, KubeEvent, Meta};
use slipway_resources::ray::label;

use super::{Apply, Outcome, failed};
use crate::observe::PodView;
use crate::unwatched;

const CONCURRENT_REQUESTS: usize = 16;
/// The length of the suffix that Kubernetes appends to `generateName`.
const GENERATED_LENGTH: usize = 5;

impl Apply<'_> {
    pub(super) async fn create_pods(&self, pods: Vec<Value>) -> Outcome {
        let mut pods = pods.into_iter();
        let Some(first) = pods.next() else { return Ok(()) };
        let kind = match first["metadata"]["labels"][label::NODE_TYPE].as_str() {
            Some("head") => "HeadPod",
            Some(label::CLEANUP) => "RedisCleanupPod",
            _ => "WorkerPod",
        };
        let mut names = vec![self.create_pod(kind, first).await?];
        let rest = concurrently(pods.map(|pod| self.create_pod(kind, pod)).collect()).await;
        names.extend(rest.iter().flatten().cloned());
        self.record_success("Created", kind, &names.join(", "));
        rest.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    async fn create_pod(&self, kind: &str, mut pod: Value) -> Outcome<String> {
        let cache = &self.engine.pods;
        pod["metadata"]["ownerReferences"] = self.object.as_owner();
        let stem = pod["metadata"]["generateName"].as_str().unwrap_or_default();
        let created = self.objects(cache).create(&pod).await;
        let is_taken = created.as_ref().is_err_and(ApiError::is_conflict);
        if let Some(name) = pod["metadata"]["name"].as_str().filter(|_| is_taken) {
            // Only a head has a fixed name. An earlier attempt may have created it, and lost the
            // response.
            let head = PodView::head_of(self.object);
            let found = unwatched::fetch(self.engine, self.object, name, &head).await;
            if found.map_err(failed("Read", kind, name))? {
                return Ok(name.to_owned());
            }
        }
        let created = created.map_err(|error| without_suffix(error, stem));
        let created = created.map_err(failed("Create", kind, &format!("{stem}*")))?;
        Ok(cache.insert(created).map(|pod| pod.meta.name.clone()).unwrap_or_default())
    }

    pub(super) async fn delete_pods(&self, pods: &[Meta], why: &str) -> Outcome {
        let each = concurrently(pods.iter().map(|pod| self.delete_gracefully(pod)).collect()).await;
        let names = Vec::from_iter(each.iter().flatten().map(String::as_str)).join(", ");
        if !names.is_empty() {
            self.record(KubeEvent::normal("DeletedPod", format!("Deleted {names}: {why}")));
        }
        each.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    async fn delete_gracefully(&self, pod: &Meta) -> Outcome<String> {
        self.delete_pod(pod, None).await?;
        self.engine.pods.mark_deleting(&self.object.key, &pod.name, &pod.uid);
        Ok(pod.name.clone())
    }

    /// Deletes pods with the shortest grace period that still waits for the kubelet.
    pub(super) async fn skip_drain(&self, pods: Vec<Meta>) -> Outcome {
        let each = pods.iter().map(|pod| self.delete_pod(pod, Some(1))).collect();
        concurrently(each).await.into_iter().collect()
    }

    pub(super) async fn force_delete_pod(&self, pod: &Meta) -> Outcome {
        self.delete_pod(pod, Some(0)).await?;
        self.engine.pods.forget(&self.object.key, pod);
        let message = format!("Deleted {} by force: its node did not stop it", pod.name);
        self.record(KubeEvent::warning("DeletedPod", message));
        Ok(())
    }

    async fn delete_pod(&self, pod: &Meta, grace_seconds: Option<u32>) -> Outcome {
        let deleted = self.objects(&self.engine.pods).delete(pod, grace_seconds).await;
        deleted.map_err(failed("Delete", "Pod", &pod.name))
    }
}

async fn concurrently<F: Future>(requests: Vec<F>) -> Vec<F::Output> {
    stream::iter(requests).buffer_unordered(CONCURRENT_REQUESTS).collect().await
}

/// Replaces the generated suffix in an error's message with `*`. Each attempt has another suffix,
/// so every retry would otherwise change the status.
fn without_suffix(mut error: ApiError, stem: &str) -> ApiError {
    if let ApiError::Refused(status) = &mut error {
        let mut parts = status.message.split(stem);
        let start = parts.next().unwrap_or_default().to_owned();
        let rest = parts.map(|part| part.get(GENERATED_LENGTH..).unwrap_or(part));
        status.message = rest.fold(start, |text, part| format!("{text}{stem}*{part}"));
    }
    error
}
