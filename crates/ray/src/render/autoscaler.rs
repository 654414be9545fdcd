//! Ray's autoscaler: its container in the head pod, and its RBAC objects.

use serde_json::{Value, json};
use slipway_resources::ray::AUTOSCALER_CONTAINER;

use super::pod::{add_identity, guaranteed, mount_empty_dir, ray, set_default};
use super::{ParsedCluster, start};
use crate::json::{extend, pick, push, push_if_absent};
use crate::observe::{Child, ChildKind};

const START: &str = "ray kuberay-autoscaler --cluster-name $(RAY_CLUSTER_NAME) \
                     --cluster-namespace $(RAY_CLUSTER_NAMESPACE)";
/// The fields of `autoscalerOptions` that replace the container's.
const OVERRIDES: &[&str] = &[
    "image",
    "imagePullPolicy",
    "resources",
    "securityContext",
    "envFrom",
    "volumeMounts",
    "command",
    "args",
];

impl ParsedCluster<'_> {
    pub(super) fn add_autoscaler(&self, pod: &mut Value) {
        let mut container = pick(ray(pod), &["image"]);
        let fields = json!({
            "name": AUTOSCALER_CONTAINER,
            "imagePullPolicy": "IfNotPresent",
            "resources": guaranteed("500m", "512Mi"),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        extend(&mut container, fields);
        extend(&mut container, start::bash(START));
        add_identity(&mut container, "RAY_HEAD_POD_NAME");
        set_default(&mut container, "KUBERAY_CRD_VER", "v1");
        set_default(&mut container, "KUBERAY_GEN_AUTOSCALER_START_CMD", START);
        if let Some(options) = &self.spec.autoscaler_options {
            extend(&mut container, pick(&json!(options), OVERRIDES));
            options.env.iter().for_each(|variable| push(&mut container["env"], variable.clone()));
        }
        self.add_token(&mut container);
        let logs = mount_empty_dir(pod, "ray-logs", "/tmp/ray", json!({}));
        push_if_absent(&mut container["volumeMounts"], "mountPath", logs);
        if let Some(version) = self.spec.autoscaler_version() {
            set_default(ray(pod), "RAY_enable_autoscaler_v2", version == "v2");
        }
        push(&mut pod["spec"]["containers"], container);
        pod["spec"]["serviceAccountName"] = self.own_account().unwrap_or(self.name()).into();
    }

    pub(super) fn autoscaler_rbac(&self) -> Vec<Child> {
        if !self.spec.autoscales() {
            return Vec::new();
        }
        let name = self.name();
        let metadata = self.metadata(self.name());
        let rules = json!([
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
            {"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["patch"]},
            {
                "apiGroups": ["ray.io"],
                "resources": ["rayclusters"],
                "resourceNames": [name],
                "verbs": ["get", "patch"],
            },
        ]);
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            "subjects": [{
                "kind": "ServiceAccount",
                "name": self.own_account().unwrap_or(name),
                "namespace": self.object.key.namespace,
            }],
        });
        let mut rights = vec![
            ChildKind::Role.with(json!({"metadata": metadata, "rules": rules})),
            ChildKind::RoleBinding.with(binding),
        ];
        if self.own_account().is_none() {
            rights.push(ChildKind::ServiceAccount.with(json!({"metadata": metadata})));
        }
        rights
    }

    fn own_account(&self) -> Option<&str> {
        let pod = &self.spec.head_group_spec.template["spec"];
        pod["serviceAccountName"].as_str().filter(|name| !name.is_empty())
    }
}
