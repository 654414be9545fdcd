//! The chart's ClusterRoles for users. They are aggregated into `view`, `edit` and `admin` only if
//! the controller manager runs.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::{SandboxContext, services};

const ROLES: &str = include_str!("../../../../deploy/helm/slipway/files/user-roles.yaml");

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Role {
    part_of: Vec<String>,
    verbs: Vec<String>,
    /// By API group.
    resources: BTreeMap<String, Vec<String>>,
}

pub async fn install(ctx: &SandboxContext) -> Result<()> {
    let roles: BTreeMap<String, Role> = serde_saphyr::from_str(ROLES)?;
    let roles = roles.into_iter().map(|(name, Role { part_of, verbs, resources })| {
        let mut labels = json!({"app.kubernetes.io/name": "slipway"});
        for aggregate in part_of {
            labels[format!("rbac.authorization.k8s.io/aggregate-to-{aggregate}")] = "true".into();
        }
        let rule =
            |(group, resources)| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": {"name": format!("slipway-{name}"), "labels": labels},
            "rules": Vec::from_iter(resources.into_iter().map(rule)),
        })
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(roles)});
    services::apply(ctx, &ctx.write("user-roles.json", list.to_string())?).await
}
