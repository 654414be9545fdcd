//! Whether each service's account has the rights that the service uses.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::Api;
use kube::api::PostParams;
use serde::Deserialize;
use serde_json::json;
use slipway_resources::kinds::{Group, JOB_KINDS};

use super::install::Service;
use super::{Finding, Findings, Install};
use crate::connection::Cluster;

/// The table that the chart makes its roles from.
const RIGHTS: &str = include_str!("../../../../deploy/helm/slipway/files/rights.yaml");
const CONCURRENT_REVIEWS: usize = 16;
const MAX_NAMED: usize = 5;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rights {
    cluster: Vec<Rule>,
    served: Vec<Rule>,
    home: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    /// Without one, the rule is for each training kind.
    group: Option<String>,
    resources: Vec<String>,
    verbs: Vec<String>,
    when: Option<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Right<'a> {
    namespace: &'a str,
    group: &'a str,
    resource: String,
    verb: &'a str,
}

pub async fn check(cluster: &Cluster, install: &Install) -> Findings {
    let table: BTreeMap<String, Rights> = serde_saphyr::from_str(RIGHTS)?;
    let accounts: BTreeMap<_, _> =
        install.0.iter().map(|it| ((&it.namespace, &it.account), it)).collect();
    let (mut findings, mut checked) = (Vec::new(), 0);
    for service in accounts.into_values() {
        let Some(rights) = table.get(&service.name) else { continue };
        let needed = needed(rights, service, install);
        checked += needed.len();
        let reviews = futures::stream::iter(&needed).map(|right| lack(cluster, service, right));
        let lacking: Vec<_> = reviews.buffered(CONCURRENT_REVIEWS).try_collect().await?;
        let lacking: Vec<String> = lacking.into_iter().flatten().collect();
        if !lacking.is_empty() {
            let named = lacking[..lacking.len().min(MAX_NAMED)].join(", ");
            let what = format!("{} lacks {} rights: {named}", service.account, lacking.len());
            findings.push(Finding::broken(what, "Run `helm upgrade`, which restores its roles."));
        }
    }
    if findings.is_empty() && checked > 0 {
        findings.push(Finding::fine(format!("the services have all {checked} that they use")));
    }
    Ok(findings)
}

fn needed<'a>(
    rights: &'a Rights,
    service: &'a Service,
    install: &'a Install,
) -> BTreeSet<Right<'a>> {
    let kinds: Vec<_> = JOB_KINDS.iter().filter(|kind| install.serves(&kind.to_string())).collect();
    let is_on = |feature: &str| match feature {
        _ if install.named(feature).is_some() => true,
        _ if install.observes() => false,
        "running" => true,
        "rivals" => service.flag("IGNORE_RIVALS").is_none(),
        "gangs" => service.flag("GANG_SCHEDULER_NAME").is_some(),
        "proxy" => service.flag("DASHBOARD_ROUTE") == Some("proxy"),
        "kubedl" => kinds.iter().any(|kind| kind.group == Group::KubeDl),
        _ => kinds.iter().any(|kind| kind.kind() == feature),
    };
    let served = Some(install.namespaces()).filter(|all| !all.is_empty()).unwrap_or(vec![""]);
    let scopes = [
        (&rights.cluster, vec![""], false),
        (&rights.served, served, install.observes()),
        (&rights.home, vec![&*service.namespace], false),
    ];
    let mut needed = BTreeSet::new();
    for (rules, namespaces, read_only) in scopes {
        for rule in rules.iter().filter(|rule| rule.when.as_deref().is_none_or(is_on)) {
            let may_write = !read_only || rule.group.as_deref() == Some("slipway.dev");
            let is_used =
                |verb: &&String| may_write || matches!(verb.as_str(), "get" | "list" | "watch");
            let resources = rule.resources.iter().flat_map(|resource| match &rule.group {
                Some(group) => vec![(group.as_str(), resource.clone())],
                None => kinds
                    .iter()
                    .map(|it| (it.group.name(), resource.replace("jobs", &it.plural())))
                    .collect(),
            });
            for (group, resource) in resources {
                for verb in rule.verbs.iter().filter(is_used) {
                    let right =
                        |namespace| Right { namespace, group, resource: resource.clone(), verb };
                    needed.extend(namespaces.iter().copied().map(right));
                }
            }
        }
    }
    needed
}

/// The right in words, if the account lacks it.
async fn lack(
    cluster: &Cluster,
    service: &Service,
    right: &Right<'_>,
) -> anyhow::Result<Option<String>> {
    let Right { namespace, group, resource: whole, verb } = right;
    let (resource, subresource) = whole.split_once('/').unwrap_or((whole, ""));
    let review: SubjectAccessReview = serde_json::from_value(json!({"spec": {
        "user": format!("system:serviceaccount:{}:{}", service.namespace, service.account),
        "resourceAttributes": {
            "namespace": namespace, "group": group, "verb": verb,
            "resource": resource, "subresource": subresource,
        },
    }}))?;
    let answer = Api::all(cluster.client.clone()).create(&PostParams::default(), &review).await?;
    let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
    Ok((!answer.status.is_some_and(|it| it.allowed)).then(|| format!("{verb} {whole}{place}")))
}
