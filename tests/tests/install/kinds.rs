//! The chart against the registry of kinds. A failure names what the chart lacks for a new kind.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde_json::{Value, json};
use slipway_kinds::{Kind, Service};

use crate::tools::{items, render};

/// Asserts that a role of the chart's component grants each of the verbs on the kind.
fn assert_granted(objects: &[Value], component: &str, verbs: &[&str], kind: Kind, suffix: &str) {
    let resource = format!("{}{suffix}", kind.resource().plural);
    let roles = objects.iter().filter(|it| {
        it["kind"] == "ClusterRole"
            && it["metadata"]["labels"]["app.kubernetes.io/component"] == component
    });
    let rules = Vec::from_iter(roles.flat_map(|role| items(&role["rules"])));
    for verb in verbs {
        let wanted = [("apiGroups", kind.group()), ("resources", &resource), ("verbs", verb)];
        let is_granted = rules.iter().any(|rule| {
            wanted.iter().all(|(field, value)| items(&rule[field]).contains(&json!(value)))
        });
        assert!(is_granted, "{component} may not {verb} {resource}.{}", kind.group());
    }
}

#[tokio::test]
async fn the_services_have_the_rights_that_each_kind_needs() {
    let objects = render("").await;
    for kind in Kind::all() {
        let properties = kind.properties();
        let reconciler = properties.service.as_ref();
        assert_granted(&objects, reconciler, &["get", "list", "watch"], kind, "");
        let status =
            if kind.crd().spec.versions[0].subresources.is_some() { "/status" } else { "" };
        assert_granted(&objects, reconciler, &["update", "patch"], kind, status);
        if properties.can_queue {
            assert_granted(&objects, "admission", &["list"], kind, "");
        }
        if properties.finalizer.is_some() {
            assert_granted(&objects, reconciler, &["patch"], kind, "");
            assert_granted(&objects, "release-pods", &["list", "patch"], kind, "");
        }
    }
}

#[tokio::test]
async fn a_reconciler_that_only_observes_may_read_its_kinds() {
    let objects = render("observe=true").await;
    for kind in Kind::all() {
        let reconciler = kind.properties().service;
        // With `observe`, the chart installs no builder and no admission.
        if !matches!(reconciler, Service::Builder | Service::Admission) {
            assert_granted(&objects, reconciler.as_ref(), &["get", "list", "watch"], kind, "");
        }
    }
}

#[tokio::test]
async fn the_webhook_is_called_for_each_crd_that_users_write_and_for_nothing_else() {
    let objects = render("").await;
    let configuration =
        objects.iter().find(|it| it["kind"] == "ValidatingWebhookConfiguration").unwrap();
    let mut called_for = BTreeSet::new();
    for rule in items(&configuration["webhooks"][0]["rules"]) {
        assert_eq!(rule["operations"], json!(["CREATE", "UPDATE"]));
        assert_eq!(rule["apiVersions"], json!(["*"]));
        let group = rule["apiGroups"][0].as_str().unwrap();
        let plurals = items(&rule["resources"]).iter().filter_map(Value::as_str);
        called_for.extend(plurals.map(|plural| format!("{plural}.{group}")));
    }
    let mut crds = BTreeSet::from_iter(slipway_kinds::crds().iter().map(ResourceExt::name_any));
    crds.remove(&Kind::Workload.crd_name());
    assert_eq!(called_for, crds);
}
