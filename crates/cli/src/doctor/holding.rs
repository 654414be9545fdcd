//! Whether the mutating webhook holds pods in the namespaces that Queues cover.

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::{DynamicObject, ListParams, PostParams};
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};
use serde_json::json;
use slipway_resources::json::Lenient;
use slipway_resources::{queue, workload};

use super::{Finding, Findings, Install};
use crate::connection::{Cluster, status_code};

const WEBHOOK_LABEL: &str = "slipway.dev/webhook=hold";
const UNHELD: &str = "so Jobs and pods start unheld, though they still count against their queue, \
                      and submitters go unrecorded";
const CHECK_ADMISSION: &str =
    "Check that admission is ready, and that the API server can reach port 9443 of its pods.";
/// A namespace's own policies may refuse the pod, so a few are tried.
const MAX_TRIES: usize = 3;

pub async fn check(cluster: &Cluster, install: &Install) -> Findings {
    if install.observes() {
        return Ok(Vec::new());
    }
    let mut covered = covered_namespaces(cluster, install).await?;
    if covered.is_empty() {
        return Ok(vec![Finding::ok("no Queue covers a namespace")]);
    }
    let configurations = Api::<MutatingWebhookConfiguration>::all(cluster.client.clone());
    let configurations = configurations.list(&ListParams::default().labels(WEBHOOK_LABEL)).await?;
    let webhooks = configurations.iter().flat_map(|it| it.webhooks.iter().flatten());
    let selectors = webhooks.map(|it| it.namespace_selector.clone().unwrap_or_default());
    let selectors = Vec::from_iter(selectors.filter_map(|it| Selector::try_from(it).ok()));
    covered.retain(|(namespace, _)| selectors.iter().any(|it| it.matches(namespace.labels())));

    let mut finding = Finding::warning(
        format!("the mutating webhook is absent, {UNHELD}"),
        "Set webhook.enabled in the chart, and check that admission is ready. Under Compose, the \
         cluster cannot reach it.",
    );
    for (namespace, queue) in covered.iter().take(MAX_TRIES) {
        let namespace = namespace.name_any();
        let finding = match is_gated(cluster, &namespace, queue).await {
            Ok(true) => Finding::ok(format!("a pod in {namespace} would wait for its queue")),
            Ok(false) => {
                Finding::failure(format!("the mutating webhook is down, {UNHELD}"), CHECK_ADMISSION)
            }
            Err(error) if is_webhook_unreachable(&error) => Finding::failure(
                format!("a webhook is down, so pods are refused: {}", cluster.explain(error)),
                CHECK_ADMISSION,
            ),
            Err(error) => {
                finding = Finding::warning(
                    format!("cannot be tried in {namespace}: {}", cluster.explain(error)),
                    "Create a pod there that names the queue, with --dry-run=server, and look for \
                     its scheduling gate.",
                );
                continue;
            }
        };
        return Ok(vec![finding]);
    }
    Ok(vec![finding])
}

/// Each with the name of a queue that covers it.
async fn covered_namespaces(
    cluster: &Cluster,
    install: &Install,
) -> kube::Result<Vec<(Namespace, String)>> {
    let api =
        Api::<Lenient<DynamicObject>>::all_with(cluster.client.clone(), &queue::api_resource());
    let queues = match api.list(&ListParams::default()).await {
        // The check of the CRDs reports this.
        Err(error) if status_code(&error) == Some(404) => return Ok(Vec::new()),
        queues => queues?,
    };
    let queues =
        Vec::from_iter(queues.iter().map(|it| (it.name_any(), queue::read(&json!(it.object)).0)));
    let served = install.namespaces();
    let namespaces =
        Api::<Namespace>::all(cluster.client.clone()).list(&ListParams::default()).await?;
    let with_queue = |namespace: Namespace| {
        let name = namespace.name_any();
        let (queue, _) = queues.iter().find(|(_, spec)| spec.covers(&name, namespace.labels()))?;
        // The webhook leaves out what must start while it is down.
        let is_exempt = name == "kube-system" || install.0.iter().any(|it| it.namespace == name);
        let is_served = !is_exempt && (served.is_empty() || served.contains(&&*name));
        (is_served && namespace.metadata.deletion_timestamp.is_none())
            .then(|| (namespace, queue.clone()))
    };
    Ok(namespaces.into_iter().filter_map(with_queue).collect())
}

/// Creates a pod as a dry run. It passes the strictest Pod Security level, and a ResourceQuota.
async fn is_gated(cluster: &Cluster, namespace: &str, queue: &str) -> kube::Result<bool> {
    let pod = json!({
        "metadata": {"generateName": "slipway-doctor-", "labels": {queue::LABEL: queue}},
        "spec": {"containers": [{
            "name": "doctor",
            "image": "none",
            "resources": {"limits": {"cpu": "100m", "memory": "128Mi"}},
            "securityContext": {
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }]},
    });
    let pod: Pod = serde_json::from_value(pod).map_err(kube::Error::SerdeError)?;
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let created = Api::namespaced(cluster.client.clone(), namespace).create(&dry_run, &pod).await?;
    let gates = created.spec.and_then(|spec| spec.scheduling_gates).unwrap_or_default();
    Ok(gates.iter().any(|gate| gate.name == workload::GATE))
}

/// The API server says so only in words.
fn is_webhook_unreachable(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.message.contains("failed calling webhook"))
}
