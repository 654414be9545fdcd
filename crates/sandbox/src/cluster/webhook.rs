//! Registers the admission service's webhook with the API server.

use std::collections::BTreeSet;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{SandboxContext, pki, services};

/// Returns the flags with which `serve` answers the API server's calls.
pub async fn register(ctx: &SandboxContext) -> Result<[String; 2]> {
    let keys = pki::generate(&["127.0.0.1"])?;
    let port = ctx.launcher.port()?;
    let directory = ctx.path("webhook");
    ctx.write("webhook/tls.crt", &keys.certificate)?;
    ctx.write("webhook/tls.key", &keys.key)?;

    let groups = ["get", "crds", "--output=jsonpath={.items[*].spec.group}"];
    let groups = services::kubectl(ctx, &groups).await?;
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "slipway"},
        "webhooks": [{
            "name": "validate.slipway.dev",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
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
        }],
    });
    services::apply(ctx, &ctx.write("webhook.json", configuration.to_string())?).await?;
    Ok([
        format!("--webhook-listen=127.0.0.1:{port}"),
        format!("--webhook-cert-dir={}", directory.display()),
    ])
}
