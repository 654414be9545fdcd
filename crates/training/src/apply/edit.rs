//! Patches to existing pods.

use serde_json::{Value, json};
use slipway_reconcile::{ApiError, Key, Meta};

use crate::observe::{FINALIZER, GATE};
use crate::plan::Edit;
use crate::reconciler::JobReconciler;

impl JobReconciler {
    pub async fn edit_pod(&self, key: &Key, pod: &Meta, edit: Edit) -> Result<(), ApiError> {
        self.patch_pod(key, pod, patch(pod, edit)).await
    }

    pub async fn patch_pod(&self, key: &Key, pod: &Meta, patch: Value) -> Result<(), ApiError> {
        let cache = &self.replicas().pods;
        let pods = self.engine.driver.kube.objects(cache.resource(), &key.namespace);
        let latest = match pods.patch(pod, patch).await {
            Ok(edited) => Some(edited),
            // The pod with this UID is gone, though another may have its name.
            Err(error) if error.is_not_found() || error.rejects_field("metadata.uid") => None,
            // The next pass decides again, from the pod as it is.
            Err(error) if error.is_conflict() => pods.get(&pod.name).await?,
            Err(error) => return Err(error),
        };
        match latest {
            Some(latest) => drop(cache.insert(latest)),
            None => cache.forget(key, pod),
        }
        Ok(())
    }
}

fn patch(pod: &Meta, edit: Edit) -> Value {
    match edit {
        Edit::AddFinalizer => json!({"metadata": {"finalizers": [FINALIZER]}}),
        // The stored status is unaffected. Without the null, a timestamp in it that the API server
        // stores but cannot parse would fail the patch.
        Edit::RemoveFinalizer => {
            json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}, "status": null})
        }
        Edit::Ungate => json!({"spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]}}),
        // This increments the generation. On a pod that was deleted meanwhile, the kubelet would
        // then seem not to have known of the deletion, and an exit code of 0 would count as a
        // success.
        Edit::Halt => json!({
            "metadata": {"resourceVersion": pod.version.to_string()},
            "spec": {"activeDeadlineSeconds": 1},
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halting_has_a_version_precondition_and_removing_the_finalizer_has_none() {
        let pod = Meta { version: 7, ..Meta::default() };
        let condition = |edit| patch(&pod, edit)["metadata"]["resourceVersion"].take();
        assert_eq!(
            [condition(Edit::Halt), condition(Edit::RemoveFinalizer)],
            [json!("7"), Value::Null]
        );
    }
}
