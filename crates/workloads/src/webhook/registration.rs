//! Registers the webhooks for work that Slipway does not run, in just the namespaces that a Queue
//! covers. Their configurations take their address from the validating webhook's, and go with it.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::core::{ApiResource, GroupVersionKind};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use slipway_kinds::Kind;
use slipway_reconcile::{ApiError, Cache, Key, Meta, RawObject, View};
use slipway_resources::bento;
use slipway_resources::queue::{self, KUEUE_LABEL};
use slipway_resources::workload::{self, GATE};
use tokio::sync::Notify;

use crate::Holder;
use crate::owners::READABLE;
use crate::settings::UnheldWork;
use crate::watches::retry;

/// By which `slipway doctor` finds the mutating webhook.
const LABEL: &str = "slipway.dev/webhook";

#[derive(Clone)]
struct Configuration {
    meta: Meta,
    /// Of its first webhook.
    client: Value,
}

impl View for Configuration {
    type Spec = IgnoredAny;
    type Status = IgnoredAny;
    const CLUSTER_WIDE: bool = true;

    fn read(raw: RawObject<IgnoredAny, IgnoredAny>) -> Option<(Key, Self)> {
        let client =
            raw.rest.get("webhooks").map_or(Value::Null, |it| it[0]["clientConfig"].clone());
        Some((Key::default(), Self { meta: raw.meta(), client }))
    }

    slipway_reconcile::meta_field!();
}

struct Watched {
    name: String,
    cache: Cache<Configuration>,
}

impl Holder {
    pub(crate) async fn register_webhooks(&self) {
        if !self.serves_webhook {
            return;
        }
        let name = &self.settings.webhook_configuration;
        let validating = ApiResource::erase::<ValidatingWebhookConfiguration>(&());
        let all = [
            (name.clone(), validating.clone()),
            (name.clone(), ApiResource::erase::<MutatingWebhookConfiguration>(&())),
            (format!("{name}-submitters"), validating),
        ];
        let all = all.map(|(name, resource)| Watched { name, cache: Cache::new(resource) });
        let changed = Notify::new();
        let watch = async |it: &Watched| {
            let named = format!("metadata.name={}", it.name);
            it.cache.watch_selected(&self.driver.kube, "", &named, |_| changed.notify_one()).await;
        };
        let keep = async {
            let mut covered = self.tracker.covered.subscribe();
            self.tracker.synced().await;
            tokio::join!(all[0].cache.synced(), all[1].cache.synced(), all[2].cache.synced());
            loop {
                covered.mark_unchanged();
                retry("register the webhook that holds pods", || self.register(&all)).await;
                tokio::select! {
                    _ = covered.changed() => {}
                    () = changed.notified() => {}
                }
            }
        };
        tokio::join!(watch(&all[0]), watch(&all[1]), watch(&all[2]), keep);
    }

    async fn register(&self, [source, holds, records]: &[Watched; 3]) -> Result<(), ApiError> {
        let found = source.cache.get(&Key::default()).pop().filter(|it| !it.meta.deleting);
        let Some(found) = found.filter(|it| it.client.is_object()) else { return Ok(()) };
        let mut namespaces =
            Vec::from_iter(self.tracker.covered.borrow().iter().flat_map(|it| it.keys().cloned()));
        // The cluster, and the webhook itself, must be able to start while the webhook is down.
        namespaces
            .retain(|name| name != "kube-system" && found.client["service"]["namespace"] != **name);
        let ApiResource { api_version, kind, .. } = source.cache.resource();
        let owner = json!({"apiVersion": api_version, "kind": kind, "name": source.name, "uid": found.meta.uid});
        for (target, purpose, mut webhooks) in [
            (holds, "hold", holding_webhooks(&found.client, self.settings.unheld_work)),
            (records, "submitters", vec![recording_webhook(&found.client)]),
        ] {
            let resource = target.cache.resource();
            let objects = self.driver.kube.objects(resource, "");
            if namespaces.is_empty() {
                for existing in target.cache.get(&Key::default()) {
                    objects.delete(&existing.meta, None).await?;
                }
                continue;
            }
            let covered = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
            webhooks
                .iter_mut()
                .for_each(|it| it["namespaceSelector"] = json!({"matchExpressions": [covered]}));
            let object = json!({
                "apiVersion": resource.api_version,
                "kind": resource.kind,
                "metadata": {"name": target.name, "labels": {LABEL: purpose}, "ownerReferences": [owner]},
                "webhooks": webhooks,
            });
            target.cache.insert(objects.apply(&target.name, &object).await?);
        }
        Ok(())
    }
}

fn webhook(name: &str, client: &Value, rules: Vec<Value>, conditions: &[&str]) -> Value {
    let condition = |(at, it)| json!({"name": format!("condition-{at}"), "expression": it});
    json!({
        "name": format!("{name}.slipway.dev"),
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
        "timeoutSeconds": 5,
        "clientConfig": client,
        "rules": rules,
        "matchConditions": Vec::from_iter(conditions.iter().enumerate().map(condition)),
    })
}

fn rule(operation: &str, group: &str, kind: &str) -> Value {
    let plural = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural;
    json!({"operations": [operation], "apiGroups": [group], "apiVersions": ["*"], "resources": [plural]})
}

/// The validating webhook learns who created each top owner.
fn recording_webhook(client: &Value) -> Value {
    let rules = READABLE.iter().map(|(group, kind)| rule("CREATE", group, kind)).collect();
    let mut webhook = webhook("submitters", client, rules, &[&format!("!({IS_OWNED})")]);
    webhook["sideEffects"] = "NoneOnDryRun".into();
    webhook
}

const IS_OWNED: &str = "has(object.metadata.ownerReferences) && \
    object.metadata.ownerReferences.exists(it, has(it.controller) && it.controller)";

fn holding_webhooks(client: &Value, unheld: UnheldWork) -> Vec<Value> {
    let mut client = client.clone();
    match client["url"].as_str() {
        Some(url) => client["url"] = format!("{}/mutate", url.trim_end_matches("/validate")).into(),
        None => client["service"]["path"] = "/mutate".into(),
    }
    let pods = |operation| vec![rule(operation, "", "Pod")];
    let jobs =
        |operation| crate::job::resources().map(|it| rule(operation, &it.group, &it.kind)).to_vec();
    let (asks, of_others) = (asks_for_quota(), format!("!({})", is_made_by_its_operator()));
    let has_gate = |object| {
        format!(
            "(has({object}.spec.schedulingGates) && {object}.spec.schedulingGates.exists(it, it.name == '{GATE}'))"
        )
    };
    let loses_gate = format!("{} && !{}", has_gate("oldObject"), has_gate("object"));
    let may_not = format!("!{}", may("patch", "'slipway.dev'", "'workloads'", "''"));
    let is_applied = format!(
        "has(request.options.fieldManager) && request.options.fieldManager == 'kubectl-client-side-apply' && {}",
        has_label(KUEUE_LABEL),
    );
    let mut suspendable = jobs("UPDATE");
    let own = Kind::all().filter(|kind| kind.can_suspend());
    suspendable.extend(own.map(|kind| rule("UPDATE", kind.group(), kind.name())));
    let mut webhooks = vec![
        webhook("pods", &client, pods("CREATE"), &[&asks, &of_others]),
        webhook("gates", &client, pods("UPDATE"), &[&format!("{loses_gate} && {may_not}")]),
        // Their owners may name a queue. Most need none, so they are never refused.
        webhook(
            "owned-pods",
            &client,
            pods("CREATE"),
            &[IS_OWNED, &format!("!({asks})"), &of_others],
        ),
        // The gates of its pods hold a Job that is not suspended.
        webhook("jobs", &client, jobs("CREATE"), &[]),
        webhook("applies", &client, suspendable, &[&is_applied]),
    ];
    if unheld == UnheldWork::Refuse {
        webhooks[..2].iter_mut().for_each(|it| it["failurePolicy"] = "Fail".into());
    }
    // Another webhook may add a container.
    webhooks.iter_mut().for_each(|it| it["reinvocationPolicy"] = "IfNeeded".into());
    webhooks
}

fn has_label(key: &str) -> String {
    format!("(has(object.metadata.labels) && '{key}' in object.metadata.labels)")
}

/// The arguments but the verb are expressions.
fn may(verb: &str, group: &str, resource: &str, subresource: &str) -> String {
    format!(
        "authorizer.group({group}).resource({resource}).subresource({subresource})\
         .namespace(request.namespace).check('{verb}').allowed()"
    )
}

/// The pod itself names a queue, or asks for an extended resource or a device.
fn asks_for_quota() -> String {
    let asks = |list| {
        format!(
            "(has(object.spec.{list}) && object.spec.{list}.exists(it, has(it.resources) && \
             has(it.resources.limits) && it.resources.limits.exists(name, name.contains('/'))))"
        )
    };
    let claims = "has(object.spec.resourceClaims)".to_owned();
    [
        has_label(queue::LABEL),
        has_label(KUEUE_LABEL),
        claims,
        asks("containers"),
        asks("initContainers"),
    ]
    .join(" || ")
}

/// The pod is of a kind that Slipway runs, whose reconciler has held it already. Anyone can write an
/// owner reference or a label, but only an operator may write its kind's status.
fn is_made_by_its_operator() -> String {
    let own = Kind::all().filter(|kind| kind.name() != workload::KIND);
    let own =
        json!(Vec::from_iter(own.map(|kind| format!("{}/{}", kind.api_version(), kind.name()))));
    let owner =
        "object.metadata.ownerReferences.filter(it, has(it.controller) && it.controller)[0]";
    let group = format!("{owner}.apiVersion.split('/')[0]");
    let runs_owner = may("update", &group, &format!("{owner}.kind.lowerAscii() + 's'"), "'status'");
    let builds = bento::request_resource();
    let runs_builds =
        may("update", &format!("'{}'", builds.group), &format!("'{}'", builds.plural), "'status'");
    format!(
        "({IS_OWNED} && {owner}.apiVersion + '/' + {owner}.kind in {own} && {runs_owner}) || ({} && {runs_builds})",
        has_label(bento::label::IS_BUILDER)
    )
}
