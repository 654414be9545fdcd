//! Writes Services, rights, Ingresses and tokens.

use k8s_openapi::api::core::v1::Secret;
use kube::core::{ApiResource, Status};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_reconcile::{ApiError, KubeEvent, Owner, RawObject, View};
use uuid::Uuid;

use super::{Apply, Outcome, failed};
use crate::auth::TOKEN_KEY;
use crate::json::{patch_from, remove};
use crate::observe::{APPLIED, CHILD_LABEL, Child, ChildKind, ChildView};

impl<T: View> Apply<'_, T> {
    pub(super) async fn write(&self, child: Child) -> Outcome {
        let (cache, name) = (self.engine.children(child.kind), child.name());
        let kind = &cache.resource().kind;
        let mut object = child.object.clone();
        object["metadata"]["annotations"][APPLIED] = child.object.to_string().into();
        // One that KubeRay made lacks our label, so the cache cannot say whether it exists.
        let found = self.objects(cache).get::<RawObject<Value, IgnoredAny>>(name).await;
        let Some(found) = found.map_err(failed("Read", kind, name))? else {
            return self.create(cache, object).await.map(drop);
        };
        let ours =
            ChildView::read(found).filter(|(_, it)| it.meta.is_owned_by(&self.object.meta.uid));
        let Some((_, held)) = ours else {
            return Err(failed("Create", kind, name)(taken("something else has that name")));
        };
        if let Some(why) = &held.meta.unreadable {
            return Err(failed("Update", kind, name)(taken(why)));
        }
        let mut patch = match child.kind {
            ChildKind::Ingress => super::ingress::patch(&held, &child.object),
            _ => patch_from(&held.applied, &object),
        };
        patch["metadata"]["annotations"][APPLIED] = child.object.to_string().into();
        patch["metadata"]["labels"][CHILD_LABEL] = "true".into();
        if let Some(spec) = patch.get_mut("spec").filter(|spec| spec["selector"].is_object()) {
            spec["selector"] = patch_from(&held.spec["selector"], &object["spec"]["selector"]);
            // A Service keeps its address for life.
            remove(spec, "clusterIP");
        }
        let event = KubeEvent::normal(format!("Updated{kind}"), format!("Updated {name}"));
        self.merge(cache, &held.meta, patch, Some(event)).await.map(drop)
    }

    pub(super) async fn ensure_token(&self, mut secret: Value) -> Outcome {
        let token = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        secret["stringData"] = json!({TOKEN_KEY: token});
        secret["metadata"]["ownerReferences"] = self.object.as_owner();
        let (resource, key) = (ApiResource::erase::<Secret>(&()), &self.object.key);
        let secrets = self.engine.kube.objects(&resource, &key.namespace);
        let failed = failed("Create", "Secret", &key.name);
        let found = match secrets.create::<IgnoredAny>(&secret).await {
            Err(error) if error.is_conflict() => {
                secrets.get::<RawObject<IgnoredAny, IgnoredAny>>(&key.name).await
            }
            answer => return answer.map(drop).map_err(failed),
        };
        // Kubernetes is about to delete that of an earlier cluster of this name.
        let is_earlier = |it: &Owner| it.kind == "RayCluster" && it.uid != self.object.meta.uid;
        let has_token = |secret: &RawObject<_, _>| {
            secret.rest.get("data").is_some_and(|it| it.get(TOKEN_KEY).is_some())
        };
        match found.map(|found| found.map(|secret| (secret.meta(), has_token(&secret)))) {
            Ok(Some((meta, has_token)))
                if !meta.deleting && !meta.owner.as_ref().is_some_and(is_earlier) =>
            {
                let advice = "one of that name exists, without the key auth_token; add the key, or set \
                              authOptions to another secretName or to the mode disabled";
                if has_token { Ok(()) } else { Err(failed(taken(advice))) }
            }
            Ok(_) => Err(failed(taken("that of an earlier cluster has not gone yet"))),
            Err(error) => Err(failed(error)),
        }
    }
}

fn taken(why: &str) -> ApiError {
    ApiError::Refused(Status { code: 409, message: why.into(), ..Status::default() }.into())
}
