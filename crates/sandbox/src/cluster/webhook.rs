//! Registers the admission service's webhook with the API server.

use std::collections::BTreeSet;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{SandboxContext, pki, services};
use crate::host::network::CONTROL_PLANE_IP;

const NAME: &str = "slipway";

pub struct Flags {
    /// With these, `admission` answers the API server's calls.
    pub admission: [String; 2],
    /// With these, `training` has pods report their progress to it.
    pub training: [String; 2],
}

pub async fn register(ctx: &SandboxContext) -> Result<Flags> {
    // Only a sandbox with nodes has a network of its own, and pods to be reached by.
    let (listen, for_pods) =
        if ctx.has_node() { ("0.0.0.0", CONTROL_PLANE_IP) } else { ("127.0.0.1", "127.0.0.1") };
    let keys = pki::generate(&["127.0.0.1", CONTROL_PLANE_IP])?;
    let port = ctx.launcher.port()?;
    let directory = ctx.path("webhook");
    ctx.write("webhook/tls.crt", &keys.certificate)?;
    ctx.write("webhook/tls.key", &keys.key)?;

    let groups = ["get", "crds", "--output=jsonpath={.items[*].spec.group}"];
    let groups = services::kubectl(ctx, &groups).await?;
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": NAME},
        "webhooks": [{
            "name": "validate.slipway.dev",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            // The reconcilers apply the same rules.
            "failurePolicy": "Ignore",
            "clientConfig": {
                "url": format!("https://127.0.0.1:{port}/validate"),
                "caBundle": BASE64_STANDARD.encode(&keys.authority),
            },
            "rules": [{
                "operations": ["CREATE", "UPDATE"],
                "apiGroups": groups.split_whitespace().collect::<BTreeSet<_>>(),
                "apiVersions": ["*"],
                "resources": ["*"],
            }],
            // As in the chart: Slipway's own writes, for which pods wait, need no check.
            "matchConditions": [{"name": "not-workloads", "expression": "request.resource.resource != 'workloads'"}],
        }],
    });
    services::apply(ctx, &ctx.write("webhook.json", configuration.to_string())?).await?;
    Ok(Flags {
        admission: [
            format!("--webhook-listen={listen}:{port}"),
            format!("--webhook-cert-dir={}", directory.display()),
        ],
        training: [
            format!("--progress-url=https://{for_pods}:{port}"),
            format!("--progress-ca-from={NAME}"),
        ],
    })
}
