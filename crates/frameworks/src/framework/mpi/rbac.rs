//! RBAC that lets the launcher run commands in its own workers, and in no other pod.

use serde_json::json;

use super::worker_names;
use crate::extra::{Extra, ExtraKind};
use crate::job::{Job, Role};

const RBAC: &str = "rbac.authorization.k8s.io/v1";
pub(super) const ACCOUNT: ExtraKind = ExtraKind::new("v1", "ServiceAccount", "serviceaccounts");
pub(super) const ROLE: ExtraKind = ExtraKind::new(RBAC, "Role", "roles");
pub(super) const BINDING: ExtraKind = ExtraKind::new(RBAC, "RoleBinding", "rolebindings");

fn own_name(job: &Job) -> String {
    format!("{}-launcher", job.name)
}

fn chosen_account(launcher: &Role) -> Option<&str> {
    let named = |field| launcher.pod_spec()[field].as_str().filter(|name| !name.is_empty());
    named("serviceAccountName").or_else(|| named("serviceAccount"))
}

pub(super) fn account_name(job: &Job, launcher: &Role) -> String {
    chosen_account(launcher).map_or_else(|| own_name(job), str::to_owned)
}

pub(super) fn objects(job: &Job, launcher: &Role) -> [Extra; 3] {
    let name = own_name(job);
    let account = account_name(job, launcher);
    let workers = worker_names(job);
    let metadata = json!({"labels": {"app": job.name}});
    let mut rules =
        vec![json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]})];
    // A rule with no names would cover every pod in the namespace.
    if !workers.is_empty() {
        rules.push(json!({
            "apiGroups": [""],
            "resources": ["pods/exec"],
            "resourceNames": workers,
            // kubectl opens a WebSocket, which counts as `get`, before it falls back to SPDY.
            "verbs": ["create", "get"],
        }));
    }
    let binding = json!({
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": job.namespace}],
    });
    [
        match chosen_account(launcher) {
            Some(_) => job.shared(ACCOUNT, &account, json!({})),
            None => job.owned(ACCOUNT, &account, json!({"metadata": metadata})),
        },
        job.owned(ROLE, &name, json!({"metadata": metadata, "rules": rules})),
        // Without the right to `bind`, an account can only bind a Role that exists.
        Extra { follows: Some(ROLE), ..job.owned(BINDING, &name, binding) },
    ]
}
