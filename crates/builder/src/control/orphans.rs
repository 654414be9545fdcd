//! Deletes the pods in the build namespace whose request is gone. Kubernetes' garbage collector
//! does that only for pods in their owner's namespace.

use slipway_reconcile::{ApiError, Key, Meta};

use super::reconciler::BuildReconciler;
use crate::build::BuilderContext;

impl BuildReconciler {
    pub(super) async fn delete_orphaned_pods(&self, key: &Key) -> Result<(), ApiError> {
        let BuilderContext { kube, settings, .. } = &*self.builder;
        // Builders of different `--namespaces` may share a build namespace.
        let is_served = kube.scopes().iter().any(|it| it.is_empty() || *it == key.namespace);
        if settings.build_namespace.is_none() || !is_served {
            return Ok(());
        }
        let mut pods = self.builder.pods.of_request(key);
        let mut retain_orphans = |request: Option<&Meta>| {
            let request = request.filter(|it| !it.deleting);
            let is_wanted = |pod: &Meta| request.is_some_and(|it| pod.is_owned_by(&it.uid));
            pods.retain(|pod| !pod.meta.deleting && !is_wanted(&pod.meta));
            !pods.is_empty()
        };
        if retain_orphans(self.requests.get(key).as_ref().map(|it| &it.meta)) {
            // Confirm with an uncached read: the cache may not show the request that a previous
            // leader created the pods for.
            retain_orphans(self.requests.latest(key).await?.as_ref());
        }
        for pod in &pods {
            self.builder.pods.delete(key, &pod.meta).await?;
        }
        Ok(())
    }
}
