//! Keeps extreme objects from affecting other tenants or the machine.

use fastrand::Rng;
use serde_json::{Value, json};

use super::edges;

/// No scheduler has this name, so no real node runs a mutated pod.
pub const SCHEDULER: &str = "nobody.invalid";
/// Nothing listens on this port.
pub const LOOPBACK: &str = "127.0.0.1:1";

/// Fields that are never mutated: those that give a pod rights on a node, bind it or cause traffic,
/// those with cluster-wide effects, and those that legitimately block deletion.
#[rustfmt::skip]
const FORBIDDEN: &[&str] = &[
    "hostNetwork", "hostPID", "hostIPC", "hostUsers", "hostPath", "hostPort", "hostAliases",
    "securityContext", "nodeName", "schedulerName", "dnsConfig", "addresses", "daemonEndpoints",
    "externalName", "loadBalancer", "podCIDR", "podCIDRs", "globalDefault", "finalizers",
    "ownerReferences", "namespace", "apiVersion", "kind",
];

/// A field holds an address if its name, in lower case, contains one of these.
const ADDRESSES: &[&str] =
    &["url", "image", "host", "server", "address", "source", "repo", "location", "endpoint"];

pub fn is_forbidden(field: &str) -> bool {
    FORBIDDEN.contains(&field) || field.ends_with("IP") || field.ends_with("IPs")
}

pub fn is_address(field: &str) -> bool {
    let field = field.to_lowercase().replace("resource", "");
    ADDRESSES.iter().any(|word| field.contains(word))
}

/// An address that leads nowhere. Only what follows its host is extreme.
pub fn address(random: &mut Rng, field: &str) -> Value {
    let field = field.to_lowercase();
    if field.contains("host") || field.contains("server") {
        return format!("{}.invalid", "h".repeat(edges::pick(random, &[1, 63, 4_000]))).into();
    }
    let scheme = if field.contains("image") { "" } else { "http://" };
    format!("{scheme}{LOOPBACK}/{}", edges::text(random)).into()
}

/// Runs after the mutations, and sets the fields that keep the object harmless.
pub fn confine(object: &mut Value, tenant: &str) {
    let kind = object["kind"].as_str().unwrap_or_default().to_owned();
    let Some(spec) = object.get_mut("spec").filter(|spec| spec.is_object()) else { return };
    match &*kind {
        "Node" => spec["unschedulable"] = true.into(),
        // A paused Deployment creates no pods.
        "Deployment" => spec["paused"] = true.into(),
        "BentoRequest" => spec["imageBuilderExtraPodSpec"]["schedulerName"] = SCHEDULER.into(),
        // A selector that matched another tenant's namespace would rightly hold its jobs.
        "Queue" if spec["namespaceSelector"].is_object() => {
            spec["namespaceSelector"]["matchLabels"][super::TENANT_LABEL] = tenant.into();
        }
        _ => {}
    }
    keep_off_nodes(spec);
}

fn keep_off_nodes(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            if fields.contains_key("containers") {
                fields.insert("schedulerName".into(), json!(SCHEDULER));
            }
            fields.values_mut().for_each(keep_off_nodes);
        }
        Value::Array(items) => items.iter_mut().for_each(keep_off_nodes),
        _ => {}
    }
}
