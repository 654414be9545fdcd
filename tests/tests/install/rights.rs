//! The rights that the chart grants, and the page that says why. `accounts` uses them.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use slipway_resources::kinds::JOB_KINDS;

use crate::manual::sections;
use crate::tools::{HOME, items, render};

/// A service, where, a resource and a verb.
type Right = [String; 4];

fn granted(objects: &[Value]) -> BTreeSet<Right> {
    let mut rights = BTreeSet::new();
    for role in objects.iter().filter(|it| it["kind"] == "Role" || it["kind"] == "ClusterRole") {
        let metadata = &role["metadata"];
        let Some(service) = metadata["labels"]["app.kubernetes.io/component"].as_str() else {
            continue;
        };
        let place = match metadata["namespace"].as_str() {
            None if metadata["name"] == format!("slipway-{service}-secrets") => "invited",
            None => "cluster",
            Some(HOME) => "home",
            Some("builds") => "building",
            Some(_) => "served",
        };
        for rule in items(&role["rules"]) {
            for resource in items(&rule["resources"]).iter().filter_map(Value::as_str) {
                let resource = match rule["apiGroups"][0].as_str() {
                    Some("batch") => format!("{resource}.batch"),
                    _ => JOB_KINDS.iter().fold(resource.to_owned(), |name, kind| {
                        name.replace(&kind.plural(), "jobs")
                    }),
                };
                let verbs = items(&rule["verbs"]).iter().filter_map(Value::as_str);
                rights
                    .extend(verbs.map(|verb| [service, place, &resource, verb].map(String::from)));
            }
        }
    }
    rights
}

fn explained() -> BTreeSet<Right> {
    let mut rights = BTreeSet::new();
    for (service, text) in sections("rights.md") {
        for row in text.lines().skip_while(|line| !line.ends_with("| Verbs | Why |")).skip(2) {
            let cells = Vec::from_iter(row.split('|').map(str::trim));
            let ["", place, resources, verbs, why, ""] = cells[..] else { continue };
            assert!(!why.is_empty(), "{row}");
            for resource in resources.split(", ").map(|it| it.trim_matches('`')) {
                let right = |verb| [&service, place, resource, verb].map(String::from);
                rights.extend(verbs.split(", ").map(right));
            }
        }
    }
    rights
}

#[tokio::test]
async fn the_page_explains_each_right_that_the_chart_grants_and_no_other() {
    let all = "namespaces={team},builder.buildNamespace=builds,\
               training.settings.gang-scheduler-name=volcano,\
               ray.settings.dashboard-route=proxy,server.settings.ray-api-account=team/robot";
    let (granted, explained) = (granted(&render(all).await), explained());
    // A namespace that is listed has invited every service.
    let is_by_invitation = |[service, place, resource, verb]: &Right| {
        place == "served"
            && explained.contains(&[service, "invited", resource, verb].map(String::from))
    };
    let unexplained = granted.difference(&explained).filter(|it| !is_by_invitation(it));
    assert_eq!(Vec::from_iter(unexplained), Vec::<&Right>::new());
    assert_eq!(Vec::from_iter(explained.difference(&granted)), Vec::<&Right>::new());
}

#[tokio::test]
async fn secrets_need_no_binding_in_listed_namespaces_or_if_all_are_granted() {
    for (values, place) in [("namespaces={team}", "served"), ("rbac.allSecrets=true", "cluster")] {
        let granted = granted(&render(values).await);
        for service in ["notifier", "ray"] {
            assert!(granted.contains(&[service, place, "secrets", "get"].map(String::from)));
        }
    }
}

#[tokio::test]
async fn users_may_read_every_kind_and_write_all_but_those_of_the_cluster() {
    let objects = render("").await;
    let may = |role: &str, verb: &str, group: &str, plural: &str| {
        let role = objects.iter().find(|it| it["metadata"]["name"] == role).unwrap();
        items(&role["rules"]).iter().any(|rule| {
            [("apiGroups", group), ("resources", plural), ("verbs", verb)]
                .iter()
                .all(|(field, wanted)| items(&rule[field]).contains(&json!(wanted)))
        })
    };
    for crd in slipway_kinds::crds() {
        let (group, plural) = (&crd.spec.group, &crd.spec.names.plural);
        assert_eq!(may("slipway-view", "list", group, plural), plural != "notifications");
        assert_eq!(
            may("slipway-edit", "create", group, plural),
            !["queues", "workloads", "clustertrainingruntimes"].contains(&&**plural)
        );
        assert!(!may("slipway-edit", "update", group, &format!("{plural}/status")));
    }
}
