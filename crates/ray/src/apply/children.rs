//! Writes Services, RBAC objects, Ingresses and the token's Secret.

use k8s_openapi::api::core::v1::{Secret, ServiceSpec};
use kube::core::{ApiResource, Status};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_reconcile::{ApiError, Meta, Objects, Owner, RawObject, View};
use slipway_resources::json::Lenient;
use uuid::Uuid;

use super::{Apply, Outcome, failed};
use crate::auth::TOKEN_KEY;
use crate::json::items;
use crate::observe::{APPLIED, APPLIED_HASH, Child, ChildKind, ChildView};

impl Apply<'_> {
    /// Creates the child, or updates it if the planned object owns it.
    pub(super) async fn write(&self, child: Child) -> Outcome {
        let cache = self.engine.children(child.kind);
        let objects = self.objects(cache);
        let kind = &cache.resource().kind;
        let name = child.name();
        // A child that KubeRay made lacks our label, so the cache cannot tell whether it exists.
        let live = objects.get::<Lenient<Value>>(name).await.map_err(failed("Read", kind, name))?;
        let Some(Lenient { object: live, .. }) = live else {
            // Unlike an apply, a create fails if someone else has just taken the name.
            return self.create(cache, child.annotated()).await.map(drop);
        };
        let meta = RawObject::deserialize(&live).ok().and_then(ChildView::read).map(|it| it.1.meta);
        let Some(meta) = meta.filter(|meta| meta.is_owned_by(&self.object.meta.uid)) else {
            return Err(failed("Create", kind, name)(conflict("something else has that name")));
        };
        if let Some(why) = &meta.unreadable {
            return Err(failed("Update", kind, name)(conflict(why)));
        }
        let updated = match child.kind {
            ChildKind::Ingress => objects.merge(&meta, super::ingress::patch(&live, &child)).await,
            _ => apply(&objects, &meta, &live, &child, self.object.as_owner()).await,
        };
        match updated {
            Ok(updated) => drop(cache.insert(updated)),
            // The child has changed or gone, which the next plan will see.
            Err(error) if error.is_conflict() || error.is_not_found() => return Ok(()),
            Err(error) => return Err(failed("Update", kind, name)(error)),
        }
        self.record_success("Updated", kind, name);
        Ok(())
    }

    /// Creates the Secret with a new token. An existing Secret is kept, if it has a token.
    pub(super) async fn ensure_token(&self, mut secret: Value) -> Outcome {
        let token = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        secret["stringData"] = json!({TOKEN_KEY: token});
        secret["metadata"]["ownerReferences"] = self.object.as_owner();
        let resource = ApiResource::erase::<Secret>(&());
        let key = &self.object.key;
        let secrets = self.engine.kube.objects(&resource, &key.namespace);
        let failed = failed("Create", "Secret", &key.name);
        match secrets.create::<IgnoredAny>(&secret).await {
            Err(error) if error.is_conflict() => {}
            result => return result.map(drop).map_err(failed),
        }
        // The garbage collector is about to delete the Secret of an earlier cluster of this name.
        let is_earlier = |it: &Owner| it.kind == "RayCluster" && it.uid != self.object.meta.uid;
        let stays = |meta: Meta| !meta.deleting && !meta.owner.as_ref().is_some_and(is_earlier);
        let error = match secrets.get::<RawObject<IgnoredAny, IgnoredAny>>(&key.name).await {
            Ok(Some(existing)) if stays(existing.meta()) => {
                if existing.rest.get("data").is_some_and(|data| data.get(TOKEN_KEY).is_some()) {
                    return Ok(());
                }
                conflict(
                    "one of that name exists, without the key auth_token; add the key, or set \
                     authOptions to another secretName or to the mode disabled",
                )
            }
            Ok(_) => conflict("that of an earlier cluster has not gone yet"),
            Err(error) => error,
        };
        Err(failed(error))
    }
}

/// Updates a child by server-side apply. Fields that users or other controllers added are kept.
async fn apply(
    objects: &Objects<'_>,
    meta: &Meta,
    live: &Value,
    child: &Child,
    owners: Value,
) -> Result<RawObject<Value, IgnoredAny>, ApiError> {
    let mut object = child.annotated();
    object["metadata"]["ownerReferences"] = owners;
    if child.kind == ChildKind::Service
        && let Ok(spec) = ServiceSpec::deserialize(&object["spec"])
    {
        // Parsing drops unknown fields of the user's, which a create ignores and an apply refuses.
        // `clusterIP` is left out because it is immutable, and the API server then keeps it.
        object["spec"] = json!(ServiceSpec { cluster_ip: None, ..spec });
    }
    let ports = ports_without_clash(items(&live["spec"]["ports"]), items(&object["spec"]["ports"]));
    // The annotation of earlier releases is removed by a patch, because an apply would leave it if
    // another manager owns it. The hash goes with it, so that a failed apply is planned again.
    if ports.is_some() || live["metadata"]["annotations"][APPLIED].is_string() {
        let mut patch = json!({"metadata": {
            "resourceVersion": meta.version.to_string(),
            "annotations": {APPLIED: null, APPLIED_HASH: null},
        }});
        if let Some(ports) = ports {
            patch["spec"]["ports"] = ports;
        }
        objects.merge::<IgnoredAny>(meta, patch).await?;
    }
    let takes = |manager: &str, path: &[&str]| takes_over(&object, manager, path);
    objects.apply_taking_over(meta, object.clone(), takes).await
}

/// Whether a field that `manager` wrote becomes ours, so that it is removed once we stop rendering
/// it. What KubeRay wrote and `object` lacks stays KubeRay's, so that adoption removes nothing but
/// stale ports and selector keys.
fn takes_over(object: &Value, manager: &str, path: &[&str]) -> bool {
    // The last two are older releases of KubeRay, and any writer of an object that had no managed
    // fields.
    let is_kuberay = matches!(manager, "kuberay-operator" | "manager" | "before-first-apply");
    let is_rendered = match *path {
        ["spec", field] => !object["spec"][field].is_null(),
        ["metadata", map @ ("labels" | "annotations"), key] => {
            !object["metadata"][map][key].is_null()
        }
        _ => false,
    };
    manager == "slipway" || (is_kuberay && is_rendered)
}

/// The ports to patch in before an apply, if a live port has a desired name and another number.
/// An apply matches ports by number, so it could leave both, and be refused for the repeated name.
fn ports_without_clash(live: &[Value], desired: &[Value]) -> Option<Value> {
    let clashes = |a: &Value, b: &Value| a["name"] == b["name"] && a["port"] != b["port"];
    live.iter().find(|a| desired.iter().any(|b| clashes(a, b)))?;
    let is_other =
        |a: &&Value| desired.iter().all(|b| a["name"] != b["name"] && a["port"] != b["port"]);
    Some(desired.iter().chain(live.iter().filter(is_other)).cloned().collect())
}

/// A conflict that the reconciler found itself, to be reported like one from the API server.
fn conflict(why: &str) -> ApiError {
    ApiError::Refused(Status { code: 409, message: why.into(), ..Status::default() }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adoption_takes_over_only_what_is_rendered() {
        let object = json!({"metadata": {"labels": {"a": "1"}}, "spec": {"ports": []}});
        let takes =
            |manager, path: &str| takes_over(&object, manager, &Vec::from_iter(path.split('/')));
        for rendered in ["metadata/labels/a", "spec/ports"] {
            assert!(takes("kuberay-operator", rendered) && !takes("kubectl", rendered));
        }
        for other in ["metadata", "metadata/labels/b", "metadata/annotations/a", "spec/externalIPs"]
        {
            assert!(takes("slipway", other) && !takes("kuberay-operator", other));
        }
    }
}
