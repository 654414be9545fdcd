//! Writes Services, rights, Ingresses and tokens.

use k8s_openapi::api::core::v1::Secret;
use kube::core::{ApiResource, Status};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_reconcile::{ApiError, Notice, View, Wire};
use uuid::Uuid;

use super::{Apply, Outcome, failed};
use crate::json::{patch_from, remove};
use crate::observe::{APPLIED, Child, ChildView};
use crate::render::TOKEN_KEY;

impl<T: View> Apply<'_, T> {
    pub(super) async fn write(&self, child: Child) -> Outcome {
        let (cache, name) = (self.engine.children(child.kind), child.name());
        let kind = &cache.resource().kind;
        let mut object = child.object.clone();
        object["metadata"]["annotations"][APPLIED] = child.object.to_string().into();
        // One that KubeRay made lacks our label, so the cache cannot say whether it exists.
        let found = self.objects(cache).get::<Wire<Value, IgnoredAny>>(name).await;
        let Some(found) = found.map_err(failed("Read", kind, name))? else {
            return self.create(cache, object).await.map(drop);
        };
        let ours =
            ChildView::read(found).filter(|(_, it)| it.meta.is_owned_by(&self.object.meta.uid));
        let Some((_, held)) = ours else {
            let taken = Status {
                code: 409,
                message: "something else has that name".into(),
                ..Status::default()
            };
            return Err(failed("Create", kind, name)(ApiError::Refused(taken.into())));
        };
        let mut patch = patch_from(&held.applied, &object);
        if let Some(spec) = patch.get_mut("spec").filter(|spec| spec["selector"].is_object()) {
            spec["selector"] = patch_from(&held.spec["selector"], &object["spec"]["selector"]);
            // A Service keeps its address for life.
            remove(spec, "clusterIP");
        }
        let notice = Notice::normal(format!("Updated{kind}"), format!("Updated {name}"));
        self.merge(cache, &held.meta, patch, Some(notice)).await.map(drop)
    }

    pub(super) async fn provide_token(&self, mut secret: Value) -> Outcome {
        let token = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        secret["stringData"] = json!({TOKEN_KEY: token});
        secret["metadata"]["ownerReferences"] = self.object.as_owner();
        let (resource, key) = (ApiResource::erase::<Secret>(&()), &self.object.key);
        match self
            .engine
            .kube
            .objects(&resource, &key.namespace)
            .create::<IgnoredAny>(&secret)
            .await
        {
            Err(error) if !error.is_conflict() => Err(failed("Create", "Secret", &key.name)(error)),
            _ => Ok(()),
        }
    }
}
