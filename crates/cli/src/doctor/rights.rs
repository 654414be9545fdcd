//! Whether each service's account has the rights that the service uses, and no wider ones.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::Api;
use kube::api::PostParams;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use slipway_kinds::{Kind, Service};
use slipway_resources::kinds::Group;

use super::install::InstalledService;
use super::{Finding, Findings, Install};
use crate::connection::Cluster;

/// The table that the chart makes its roles from.
const RIGHTS: &str = include_str!("../../../../deploy/helm/slipway/files/rights.yaml");
const POLICIES: &str = include_str!("../../../../deploy/helm/slipway/files/policies.yaml");
const CONCURRENT_REVIEWS: usize = 16;
const MAX_NAMED: usize = 5;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rights {
    cluster: Vec<Rule>,
    served: Vec<Rule>,
    invited: Vec<Rule>,
    building: Vec<Rule>,
    home: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    /// Only a rule for `KINDS` may lack one, and is then for every group.
    group: Option<String>,
    resources: Vec<String>,
    names: Option<Vec<String>>,
    verbs: Vec<String>,
    when: Option<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Right<'a> {
    namespace: &'a str,
    group: &'a str,
    resource: String,
    /// Empty for any object.
    name: &'a str,
    verb: &'a str,
}

pub async fn check(cluster: &Cluster, install: &Install) -> Findings {
    let table: BTreeMap<String, Rights> = serde_saphyr::from_str(RIGHTS)?;
    let mut findings = Vec::new();
    let mut checked = 0;
    for service in accounts(install) {
        let Some(rights) = table.get(&service.name) else { continue };
        let needed = needed(rights, service, install);
        checked += needed.len();
        let reviews =
            futures::stream::iter(&needed).map(|right| missing_right(cluster, service, right));
        let missing: Vec<_> = reviews.buffered(CONCURRENT_REVIEWS).try_collect().await?;
        let missing: Vec<String> = missing.into_iter().flatten().collect();
        if !missing.is_empty() {
            let named = missing[..missing.len().min(MAX_NAMED)].join(", ");
            let what = format!("{} lacks {} rights: {named}", service.account, missing.len());
            findings.push(Finding::failure(what, "Run `helm upgrade`, which restores its roles."));
        }
    }
    if findings.is_empty() && checked > 0 {
        findings.push(Finding::ok(format!("the services have all {checked} that they use")));
    }
    Ok(findings)
}

/// Whether Secrets and `pods/exec` are held as narrowly as the chart grants them.
pub async fn limits(cluster: &Cluster, install: &Install) -> Findings {
    let policies: BTreeMap<String, BTreeMap<String, IgnoredAny>> =
        serde_saphyr::from_str(POLICIES)?;
    let any_secret =
        Right { namespace: "", group: "", resource: "secrets".into(), name: "", verb: "get" };
    let mut findings = Vec::new();
    for service in accounts(install) {
        let account = &service.account;
        if missing_right(cluster, service, &any_secret).await?.is_none() {
            findings.push(Finding::warning(
                format!("{account} may read every Secret"),
                "Have tenants bind its role for Secrets instead, and turn rbac.allSecrets off.",
            ));
        }
        let own = policies.get(&service.name).filter(|_| !install.observes());
        for policy in own.into_iter().flatten().map(|(name, _)| format!("{account}-{name}")) {
            if !is_enforced(cluster, &policy).await? {
                findings.push(Finding::failure(
                    format!("the admission policy {policy} is not enforced"),
                    "Run `helm upgrade`, which restores it.",
                ));
            }
        }
    }
    if findings.is_empty() && !install.0.is_empty() {
        findings.push(Finding::ok("no service may read every Secret, or exec into every pod"));
    }
    Ok(findings)
}

async fn is_enforced(cluster: &Cluster, policy: &str) -> kube::Result<bool> {
    let policies = Api::<ValidatingAdmissionPolicy>::all(cluster.client.clone());
    let bindings = Api::<ValidatingAdmissionPolicyBinding>::all(cluster.client.clone());
    let actions = bindings.get_opt(policy).await?.and_then(|it| it.spec?.validation_actions);
    let denies = actions.is_some_and(|actions| actions.iter().any(|action| action == "Deny"));
    Ok(denies && policies.get_opt(policy).await?.is_some())
}

/// One service for each account, since Deployments of `training` share theirs.
fn accounts(install: &Install) -> Vec<&InstalledService> {
    let by_account = install.0.iter().map(|it| ((&it.namespace, &it.account), it));
    BTreeMap::from_iter(by_account).into_values().collect()
}

fn needed<'a>(
    rights: &'a Rights,
    service: &'a InstalledService,
    install: &'a Install,
) -> BTreeSet<Right<'a>> {
    let training = Kind::all().filter(|kind| kind.properties().service == Service::Training);
    let kinds: Vec<_> = training.filter(|kind| install.serves(&kind.crd_name())).collect();
    let is_on = |feature: &str| match feature {
        _ if install.named(feature).is_some() => true,
        "buildNamespace" => service.flag("BUILD_NAMESPACE").is_some(),
        _ if install.observes() => false,
        "running" => true,
        "rivals" => service.flag("IGNORE_RIVALS").is_none(),
        "placeholders" => service.flag("NO_PLACEHOLDERS").is_none(),
        "gangs" => service.flag("GANG_SCHEDULER_NAME").is_some(),
        "progress" => install.named("training").is_some_and(|it| it.flag("PROGRESS_URL").is_some()),
        "proxy" => service.flag("DASHBOARD_ROUTE") == Some("proxy"),
        "launchers" => install.serves("mpijobs.kubeflow.org"),
        "kubedl" => kinds.iter().any(|kind| kind.group() == Group::KubeDl.name()),
        _ => kinds.iter().any(|kind| kind.name() == feature),
    };
    let served = Some(install.namespaces()).filter(|all| !all.is_empty()).unwrap_or(vec![""]);
    let building = service.flag("BUILD_NAMESPACE").map_or(served.clone(), |one| vec![one]);
    let scopes = [
        (&rights.cluster, vec![""], false),
        (&rights.served, served, install.observes()),
        // Namespaces that are not listed bind the role themselves, so they are not checked.
        (&rights.invited, install.namespaces(), false),
        (&rights.building, building, false),
        (&rights.home, vec![&*service.namespace], false),
    ];
    let mut needed = BTreeSet::new();
    for (rules, namespaces, read_only) in scopes {
        for rule in rules.iter().filter(|rule| rule.when.as_deref().is_none_or(is_on)) {
            let may_write = !read_only || rule.group.as_deref() == Some("slipway.dev");
            let is_used =
                |verb: &&String| may_write || matches!(verb.as_str(), "get" | "list" | "watch");
            let resources =
                rule.resources.iter().flat_map(|resource| match rule.group.as_deref() {
                    Some(group) if !resource.starts_with("KINDS") => {
                        vec![(group, resource.clone())]
                    }
                    group => kinds
                        .iter()
                        .filter(|it| group.is_none_or(|group| group == it.group()))
                        .map(|it| (it.group(), resource.replace("KINDS", &it.resource().plural)))
                        .collect(),
                });
            let names =
                rule.names.as_ref().map_or(vec![""], |it| it.iter().map(|it| &**it).collect());
            for (group, resource) in resources {
                for verb in rule.verbs.iter().filter(is_used) {
                    for name in &names {
                        for namespace in &namespaces {
                            let resource = resource.clone();
                            needed.insert(Right { namespace, group, resource, name, verb });
                        }
                    }
                }
            }
        }
    }
    needed
}

/// The right in words, if the account lacks it.
async fn missing_right(
    cluster: &Cluster,
    service: &InstalledService,
    right: &Right<'_>,
) -> anyhow::Result<Option<String>> {
    let Right { namespace, group, resource: whole, name, verb } = right;
    let (resource, subresource) = whole.split_once('/').unwrap_or((whole, ""));
    let review: SubjectAccessReview = serde_json::from_value(json!({"spec": {
        "user": format!("system:serviceaccount:{}:{}", service.namespace, service.account),
        "resourceAttributes": {
            "namespace": namespace, "group": group, "verb": verb,
            "resource": resource, "subresource": subresource, "name": name,
        },
    }}))?;
    let answer = Api::all(cluster.client.clone()).create(&PostParams::default(), &review).await?;
    let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
    let object = if name.is_empty() { whole.clone() } else { format!("{whole}/{name}") };
    Ok((!answer.status.is_some_and(|it| it.allowed)).then(|| format!("{verb} {object}{place}")))
}
