//! The build pod as Kubernetes gets it. It holds no URL, argument or credential.

use serde_json::{Map, Value, json};
use slipway_resources::bento::{self, label};

use super::Job;
use crate::build::Order;
use crate::build::tenant::Defaults;
use crate::settings::Settings;

pub const CONTAINER: &str = "builder";
pub const REVISION: &str = "slipway.dev/revision";
const ARCHITECTURE: &str = "kubernetes.io/arch";
const ISTIO_INJECT: &str = "sidecar.istio.io/inject";
const COMMAND: &str = "until [ -e /work/ready ]; do sleep 0.1; done; exec sh /work/in/build.sh";

/// The architecture that the pod selects, or else the builder's own.
pub fn architecture(order: &Order, defaults: &Defaults) -> String {
    let own = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    placement(order, defaults)["nodeSelector"][ARCHITECTURE].as_str().unwrap_or(own).to_owned()
}

/// The operator's fields of the pod's spec, each replaced by the request's if it has one.
fn placement(order: &Order, defaults: &Defaults) -> Value {
    let is_set = |(_, value): &(String, Value)| {
        ![json!(null), json!(""), json!([]), json!({})].contains(value)
    };
    let asked = fields(&json!(order.spec.image_builder_extra_pod_spec)).into_iter().filter(is_set);
    Value::Object(defaults.extra_pod_spec.clone().into_iter().chain(asked).collect())
}

fn fields(object: &Value) -> Map<String, Value> {
    object.as_object().cloned().unwrap_or_default()
}

pub fn variables(order: &Order, defaults: &Defaults) -> Vec<Value> {
    let asked = order.spec.image_builder_extra_container_env.iter().map(|it| &it.0);
    defaults.extra_container_env.iter().chain(asked).cloned().collect()
}

pub fn pod(name: &str, settings: &Settings, order: &Order, job: &Job) -> Value {
    let (request, defaults) = (&order.spec, job.defaults);
    let (repository, version) = bento::split_tag(&request.bento_tag).unwrap_or_default();
    let asked = json!(request.image_builder_extra_pod_metadata);
    let metadata = |part: &str, own: Value| {
        Map::from_iter(
            [&defaults.extra_pod_metadata[part], &asked[part], &own].into_iter().flat_map(fields),
        )
    };
    let labels = json!({
        label::IS_BUILDER: "true",
        label::REPOSITORY: bento::label_value(repository),
        label::VERSION: bento::label_value(version),
        label::REQUEST: bento::label_value(&order.key.name),
    });
    let mut labels = metadata("labels", labels);
    let annotations = metadata("annotations", json!({REVISION: order.revision}));
    if settings.build_without_istio && !annotations.contains_key(ISTIO_INJECT) {
        labels.entry(ISTIO_INJECT).or_insert("false".into());
    }
    let resources = request.image_builder_container_resources.as_ref().map(|it| &it.0);

    let mut spec = placement(order, defaults);
    spec["nodeSelector"] = fields(&spec["nodeSelector"]).into();
    spec["nodeSelector"][ARCHITECTURE] = architecture(order, defaults).into();
    if spec["serviceAccountName"].is_null() {
        spec["serviceAccountName"] = json!(job.service_account);
    }
    if let Some(nanoseconds @ 1..) = request.image_build_timeout {
        spec["activeDeadlineSeconds"] = nanoseconds.unsigned_abs().div_ceil(1_000_000_000).into();
    }
    spec["restartPolicy"] = "Never".into();
    spec["automountServiceAccountToken"] = false.into();
    spec["enableServiceLinks"] = false.into();
    spec["terminationGracePeriodSeconds"] = 1.into();
    spec["volumes"] = json!([{"name": "work", "emptyDir": {}}]);
    spec["containers"] = json!([{
        "name": CONTAINER,
        "image": settings.build_image,
        "command": ["sh", "-c", COMMAND],
        "env": variables(order, defaults),
        "resources": resources.unwrap_or(&defaults.default_image_builder_container_resources),
        "volumeMounts": [{"name": "work", "mountPath": "/work"}],
        // No capability is added. buildah makes a user namespace and mounts inside it, which the
        // runtimes' default profiles forbid.
        "securityContext": {
            "privileged": false,
            "runAsUser": 0,
            "seccompProfile": {"type": "Unconfined"},
            "appArmorProfile": {"type": "Unconfined"},
        },
    }]);
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [crate::control::owner(&order.key.name, &order.uid)],
        },
        "spec": spec,
    })
}
