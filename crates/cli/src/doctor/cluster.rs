//! Kubernetes itself, the CRDs, rival operators and the webhook.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use slipway_reconcile::{Kube, ObserveOnly, Rival, keeps_our_status};
use slipway_resources::kinds::{Group, JOB_KINDS};

use super::{Finding, Findings, Install, or_ok};
use crate::connection::{Cluster, WEBHOOK, is_denied_by_webhook};

const OLDEST_MINOR: u32 = 30;
const APPLY_CRDS: &str = "Run `slipway crds | kubectl apply --server-side --force-conflicts -f -`, or upgrade the chart.";

pub fn version(info: &Info) -> Finding {
    let what = format!("Kubernetes {}", info.git_version);
    match info.minor.trim_end_matches('+').parse() {
        Ok(..OLDEST_MINOR) => {
            Finding::failure(what, format!("Upgrade to 1.{OLDEST_MINOR} or later."))
        }
        _ => Finding::ok(what),
    }
}

fn served_crds(install: &Install) -> Vec<Crd> {
    slipway_kinds::crds().into_iter().filter(|crd| install.serves(&crd.name_any())).collect()
}

fn resource_of(crd: &Crd) -> ApiResource {
    let spec = &crd.spec;
    let kind = GroupVersionKind::gvk(&spec.group, &spec.versions[0].name, &spec.names.kind);
    ApiResource::from_gvk_with_plural(&kind, &spec.names.plural)
}

pub async fn crds(cluster: &Cluster, install: &Install) -> Findings {
    let api = Api::<Crd>::all(cluster.client.clone());
    let wanted = served_crds(install);
    let mut missing = Vec::new();
    let mut pruning = Vec::new();
    let mut other = Vec::new();
    for ours in &wanted {
        let name = ours.name_any();
        let version = &ours.spec.versions[0];
        let keeps = |crd: &Crd| keeps_our_status(&json!(crd.spec), &version.name);
        match api.get_opt(&name).await? {
            None => missing.push(name),
            Some(found) if keeps(ours) && !keeps(&found) => pruning.push(name),
            Some(found)
                if !ours.spec.versions.iter().all(|it| found.spec.versions.contains(it)) =>
            {
                other.push(name)
            }
            Some(_) => {}
        }
    }
    if install.observes() {
        let found = wanted.len() - missing.len();
        return Ok(vec![Finding::ok(format!("{found} are there to observe"))]);
    }
    let list = |what: &str, names: Vec<String>| {
        (!names.is_empty()).then(|| format!("{what}: {}", names.join(", ")))
    };
    let failures = [
        list("missing", missing),
        list("would drop status.slipway, so are only observed, or have no history", pruning),
    ];
    let failures = failures.into_iter().flatten().map(|what| Finding::failure(what, APPLY_CRDS));
    let warning =
        list("from another version", other).map(|what| Finding::warning(what, APPLY_CRDS));
    Ok(or_ok(failures.chain(warning).collect(), format!("all {} are current", wanted.len())))
}

pub async fn rivals(cluster: &Cluster, install: &Install) -> Findings {
    let namespaces: Vec<String> = install.namespaces().into_iter().map(str::to_owned).collect();
    let kube = Kube::new(cluster.client.clone(), 1).confined_to(&namespaces);
    let mut findings = Vec::new();
    for rival in Rival::list(&kube).await? {
        if rival.is_kueue(&kube).await? {
            findings.push(Finding::warning(
                format!(
                    "{} is Kueue, so Slipway holds no work that has its labels",
                    rival.deployment
                ),
                "Slipway's queues only count that work. Uninstall Kueue to have them hold it too.",
            ));
        }
        let mut kinds = Vec::new();
        for kind in served_crds(install).iter().map(resource_of) {
            if rival.contests(&kube, &kind).await? {
                kinds.push(kind.kind);
            }
        }
        let what = format!("{} runs {}", rival.deployment, kinds.join(", "));
        let remedy = ObserveOnly::Rival(rival.deployment).to_string();
        match kinds.is_empty() {
            true => {}
            false if install.observes() => findings.push(Finding::ok(what)),
            false => findings.push(Finding::warning(what, remedy)),
        }
    }
    Ok(or_ok(findings, "no known operator runs the same kinds"))
}

/// Submits a bad job as a dry run, which proves the route, the certificate and the service at once.
pub async fn webhook(cluster: &Cluster, install: &Install) -> Findings {
    let configurations = Api::<ValidatingWebhookConfiguration>::all(cluster.client.clone());
    let configurations = configurations.list(&ListParams::default()).await?;
    let mut webhooks = configurations.iter().flat_map(|it| it.webhooks.iter().flatten());
    let kind = JOB_KINDS.iter().find(|kind| install.serves(&kind.to_string()));
    let finding = match (webhooks.any(|webhook| webhook.name == WEBHOOK), kind) {
        _ if install.observes() => Finding::ok("off, since Slipway only observes"),
        (false, _) => Finding::warning(
            "off, so a bad job is stored and then fails",
            "Set webhook.enabled in the chart.",
        ),
        (true, None) => Finding::ok("registered; no training kind is on to try it with"),
        (true, Some(kind)) => {
            let namespace = install.namespaces().first().copied().unwrap_or(&cluster.namespace);
            let resource = kind.api_resource();
            // Wrong, but in a way that the CRD lets through.
            let bad = if kind.group == Group::Trainer { json!({"name": "?"}) } else { json!({}) };
            let job = DynamicObject::new("slipway-doctor", &resource)
                .data(json!({"spec": {kind.replica_field(): bad}}));
            let api = Api::namespaced_with(cluster.client.clone(), namespace, &resource);
            match api.create(&PostParams { dry_run: true, ..PostParams::default() }, &job).await {
                Err(error) if is_denied_by_webhook(&error) => Finding::ok("refuses a bad job"),
                Err(error) => return Err(cluster.explain(error)),
                Ok(_) => Finding::failure(
                    "let a bad job through",
                    "Check that admission is ready, that the webhook's caBundle is set, and that \
                     the API server can reach port 9443 of its pods.",
                ),
            }
        }
    };
    Ok(vec![finding])
}
