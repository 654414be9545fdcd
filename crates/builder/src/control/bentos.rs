//! Writes Bentos.

use serde_json::{Value, json};
use slipway_reconcile::{ApiError, Key, KubeEvent, Meta};
use slipway_resources::bento::{self, BentoSpec};
use slipway_resources::status::SET_ASIDE;

use super::observe::SPEC_DIGEST;
use super::plan;
use super::reconciler::BuildReconciler;
use crate::request::owner_reference;

impl BuildReconciler {
    /// Creates the request's Bento, or replaces the spec of the one that it owns.
    pub(super) async fn write_bento(
        &self,
        key: &Key,
        request: &Meta,
        spec: &BentoSpec,
    ) -> anyhow::Result<()> {
        let bentos = self.builder.kube.objects(self.bentos.resource(), &key.namespace);
        let mut object = json!({
            "apiVersion": bento::API_VERSION,
            "kind": "Bento",
            "metadata": {"name": key.name, "annotations": {SPEC_DIGEST: plan::spec_digest(spec)}},
            "spec": spec,
        });
        let answer = match self.bento(key).filter(|bento| bento.meta.is_owned_by(&request.uid)) {
            Some(bento) => {
                bentos.apply_taking_over(&bento.meta, object, |_, path| path == ["spec"]).await?
            }
            // Unlike an apply, a create cannot overwrite a Bento that the request does not own.
            None => {
                object["metadata"]["ownerReferences"] =
                    json!([owner_reference(&key.name, &request.uid)]);
                bentos.create(&object).await?
            }
        };
        let written = self.bentos.insert(answer);
        anyhow::ensure!(
            written.is_none_or(|bento| bento.spec_digest == plan::spec_digest(spec)),
            "a webhook changes its annotation {SPEC_DIGEST}"
        );
        Ok(())
    }

    /// Sets `spec.tag` and `status.ready` on any Bento that lacks them, including a hand-written
    /// one.
    pub(super) async fn complete_bento(&self, key: &Key) -> Result<(), ApiError> {
        let bentos = self.builder.kube.objects(self.bentos.resource(), &key.namespace);
        if let Some(bento) = self.bento(key)
            && let Some(why) = &bento.meta.unreadable
        {
            // A Bento has no conditions, so only an Event can report the problem.
            let event = KubeEvent::warning(SET_ASIDE, &**why);
            self.requests.driver.recorder.record(self.bentos.resource(), key, &bento.meta, event);
            return Ok(());
        }
        let is_untagged = |spec: &Value| spec["tag"].is_null() && spec["bentoTag"].is_string();
        if let Some(bento) = self.bento(key).filter(|bento| is_untagged(&bento.spec)) {
            let version = json!({"resourceVersion": bento.meta.version.to_string()});
            let patch = json!({"metadata": version, "spec": {"tag": bento.spec["bentoTag"]}});
            self.bentos.insert(bentos.merge(&bento.meta, patch).await?);
        }
        if let Some(bento) = self.bento(key).filter(|bento| !bento.is_ready) {
            self.bentos.insert(bentos.write_status(&bento.meta, json!({"ready": true})).await?);
        }
        Ok(())
    }
}
