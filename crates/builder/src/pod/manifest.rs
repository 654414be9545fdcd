//! Renders the build pod. It holds no URL, build argument or credential.

use serde_json::{Map, Value, json};
use slipway_resources::bento::{self, label, origin};
use slipway_resources::json::{drop_nulls, items};
use slipway_resources::kinds::JOB_UID_VARIABLE;

use super::build_namespace::{self, non_empty_fields};
use super::job::{BuildInputs, PodJob};
use super::view::{CONTAINER, REVISION};
use crate::cluster_config::Defaults;
use crate::error::Result;
use crate::request::{BuildRequest, owner_reference};
use crate::security_context;
use crate::settings::Settings;

const ARCHITECTURE: &str = "kubernetes.io/arch";
const ISTIO_INJECT: &str = "sidecar.istio.io/inject";
const GRACE_SECONDS: u32 = 1;
const QUOTA_FIELDS: [&str; 6] = [
    "nodeSelector",
    "priorityClassName",
    "runtimeClassName",
    "resources",
    "resourceClaims",
    "overhead",
];
const COMMAND: &str = "until [ -e /work/ready ]; do sleep 0.1; done; exec sh /work/in/build.sh";

/// The operator's pod spec, combined with the request's. In its own namespace, a request may
/// override any field. Unless either selects an architecture, the result selects the builder's own.
pub fn placement(
    settings: &Settings,
    request: &BuildRequest,
    defaults: &Defaults,
) -> Result<Value> {
    let own = &defaults.extra_pod_spec;
    let requested = json!(request.spec.image_builder_extra_pod_spec);
    let mut spec = Value::Object(match settings.build_namespace {
        Some(_) => build_namespace::placement(own, &requested)?,
        None => own.clone().into_iter().chain(non_empty_fields(&requested)).collect(),
    });
    spec["nodeSelector"] = fields(&spec["nodeSelector"]).into();
    spec["nodeSelector"][ARCHITECTURE] = architecture(&spec).into();
    Ok(spec)
}

pub fn architecture(placement: &Value) -> &str {
    let own = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    placement["nodeSelector"][ARCHITECTURE].as_str().unwrap_or(own)
}

/// Adds only a preference, since the nodes may have been fixed, or may be the only ones.
fn with_nodes_avoided(nodes: &[String], affinity: &Value) -> Value {
    const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
    let is_not = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    let elsewhere = json!({"matchFields": Vec::from_iter(nodes.iter().map(is_not))});
    let mut terms = affinity["nodeAffinity"][PREFERRED].as_array().cloned().unwrap_or_default();
    terms.push(json!({"weight": 100, "preference": elsewhere}));
    let mut all = Value::from(fields(affinity));
    all["nodeAffinity"] = fields(&affinity["nodeAffinity"]).into();
    all["nodeAffinity"][PREFERRED] = terms.into();
    all
}

fn fields(object: &Value) -> Map<String, Value> {
    object.as_object().cloned().unwrap_or_default()
}

pub fn variables(request: &BuildRequest, defaults: &Defaults) -> Vec<Value> {
    let requested = request.spec.image_builder_extra_container_env.iter().map(|it| &it.0);
    defaults.extra_container_env.iter().chain(requested).cloned().collect()
}

fn resources(request: &BuildRequest, defaults: &Defaults) -> Value {
    let requested = request.spec.image_builder_container_resources.as_ref().map(|it| &it.0);
    requested.unwrap_or(&defaults.default_image_builder_container_resources).clone()
}

/// The fields of the pod's spec that bear on quota. Tenants can read them in the request's status.
pub fn quota_fields(request: &BuildRequest, inputs: &BuildInputs) -> Value {
    let mut spec = non_empty_fields(&inputs.placement);
    spec.retain(|field, _| QUOTA_FIELDS.contains(&field.as_str()));
    let mut spec = Value::from(spec);
    let trim =
        |it: &Value| json!({"resources": it["resources"], "restartPolicy": it["restartPolicy"]});
    spec["initContainers"] = items(&inputs.placement["initContainers"]).iter().map(trim).collect();
    spec["containers"] = json!([{"resources": resources(request, &inputs.defaults)}]);
    spec["terminationGracePeriodSeconds"] = GRACE_SECONDS.into();
    // The API server stores no null in a status, and the stored copy is compared with this one.
    drop_nulls(&mut spec);
    spec
}

pub fn pod(name: &str, job: &PodJob, nodes_to_avoid: &[String]) -> Value {
    let PodJob { settings, request, inputs, .. } = job;
    let defaults = &inputs.defaults;
    let in_request_namespace = settings.build_namespace.is_none();
    let (repository, version) = bento::split_tag(&request.spec.bento_tag).unwrap_or_default();
    let requested =
        json!(in_request_namespace.then_some(&request.spec.image_builder_extra_pod_metadata));
    let metadata = |part: &str, own: Value| {
        let sources = [&defaults.extra_pod_metadata[part], &requested[part], &own];
        Map::from_iter(sources.into_iter().flat_map(fields))
    };
    let labels = json!({
        label::IS_BUILDER: "true",
        label::REPOSITORY: bento::label_value(repository),
        label::VERSION: bento::label_value(version),
        label::REQUEST: bento::label_value(&request.key.name),
    });
    let mut labels = metadata("labels", labels);
    let mut annotations = metadata("annotations", json!({REVISION: request.revision}));
    if settings.build_without_istio && !annotations.contains_key(ISTIO_INJECT) {
        labels.entry(ISTIO_INJECT).or_insert("false".into());
    }
    let mut owners = vec![owner_reference(&request.key.name, &request.uid)];
    let mut env = variables(request, defaults);
    if !in_request_namespace {
        owners.clear();
        labels.insert(origin::NAMESPACE_LABEL.into(), json!(request.key.namespace));
        annotations.insert(origin::REQUEST_ANNOTATION.into(), request.key.to_string().into());
        annotations.insert(origin::UID_ANNOTATION.into(), json!(request.uid));
        let requested = env.split_off(defaults.extra_container_env.len());
        env.extend(requested.iter().filter_map(build_namespace::downward_api_variable));
    }

    env.push(json!({"name": JOB_UID_VARIABLE, "value": request.uid}));

    let mut spec = inputs.placement.clone();
    if let Some(flavor) = job.tracker.pod_permit().and_then(|permit| permit.flavor) {
        flavor.apply_to(&mut spec);
    }
    if !nodes_to_avoid.is_empty() {
        spec["affinity"] = with_nodes_avoided(nodes_to_avoid, &spec["affinity"]);
    }
    if spec["serviceAccountName"].is_null() {
        spec["serviceAccountName"] = json!(job.service_account);
    }
    if let Some(nanoseconds @ 1..) = request.spec.image_build_timeout {
        spec["activeDeadlineSeconds"] = nanoseconds.unsigned_abs().div_ceil(1_000_000_000).into();
    }
    spec["restartPolicy"] = "Never".into();
    spec["automountServiceAccountToken"] = false.into();
    spec["enableServiceLinks"] = false.into();
    spec["terminationGracePeriodSeconds"] = GRACE_SECONDS.into();
    spec["volumes"] = json!([{"name": "work", "emptyDir": {}}]);
    spec["containers"] = json!([{
        "name": CONTAINER,
        "image": settings.build_image,
        "command": ["sh", "-c", COMMAND],
        "env": env,
        "resources": resources(request, defaults),
        "volumeMounts": [{"name": "work", "mountPath": "/work"}],
        "securityContext": security_context::with_overrides(settings.build_security_context.as_ref()),
    }]);
    let metadata = json!({"name": name, "labels": labels, "annotations": annotations, "ownerReferences": owners});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}
