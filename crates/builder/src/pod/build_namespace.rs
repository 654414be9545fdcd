//! What a request may set on a pod that runs in `--build-namespace` instead of its own namespace.
//!
//! There, a name in the pod's spec would refer to one of the build namespace's Secrets or
//! ServiceAccounts, and a label or an annotation could make a webhook or a network policy grant
//! more. So a request may set only scheduling fields, and its variables are sent with the build
//! context.

use serde_json::{Map, Value, json};
use slipway_resources::bento::BentoRequestSpec;
use slipway_resources::problem::{Path, Problems};

use crate::error::{Result, permanent};
use crate::settings::Settings;

const SCHEDULING_FIELDS: [&str; 4] =
    ["nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"];

/// The fields of an object that are not empty.
pub fn non_empty_fields(object: &Value) -> Map<String, Value> {
    let is_set = |(_, value): &(String, Value)| {
        ![json!(null), json!(""), json!([]), json!({})].contains(value)
    };
    object.as_object().cloned().into_iter().flatten().filter(is_set).collect()
}

/// Warns of each field of the request that a pod in the build namespace ignores.
pub fn warn_of_unused_fields(
    settings: &Settings,
    spec: &BentoRequestSpec,
    problems: &mut Problems,
) {
    let Some(namespace) = &settings.build_namespace else { return };
    for (parent, object) in [
        ("imageBuilderExtraPodSpec", json!(spec.image_builder_extra_pod_spec)),
        ("imageBuilderExtraPodMetadata", json!(spec.image_builder_extra_pod_metadata)),
    ] {
        let fields = non_empty_fields(&object);
        for field in fields.keys().filter(|it| !SCHEDULING_FIELDS.contains(&it.as_str())) {
            let why = format!("is not used, since build pods run in the namespace {namespace}");
            problems.warn(Path::of(["spec", parent, field]), why);
        }
    }
}

/// Adds the request's scheduling fields to the operator's pod spec. Fails if they conflict.
pub fn placement(defaults: &Map<String, Value>, requested: &Value) -> Result<Map<String, Value>> {
    let add = |to: &mut Map<String, Value>, parent: &str, (field, value): (String, Value)| {
        if *to.entry(&field).or_insert(value.clone()) == value {
            return Ok(());
        }
        Err(permanent!(
            "spec.imageBuilderExtraPodSpec.{parent}{field} differs from the operator's, which holds \
             in the build namespace"
        ))
    };
    let mut spec = defaults.clone();
    let mut requested = non_empty_fields(requested);
    requested.retain(|field, _| SCHEDULING_FIELDS.contains(&field.as_str()));
    if let Some(Value::Object(labels)) = requested.remove("nodeSelector") {
        let selector = spec.get("nodeSelector").and_then(Value::as_object);
        let mut selector = selector.cloned().unwrap_or_default();
        labels.into_iter().try_for_each(|label| add(&mut selector, "nodeSelector.", label))?;
        spec.insert("nodeSelector".to_owned(), selector.into());
    }
    requested.into_iter().try_for_each(|field| add(&mut spec, "", field))?;
    Ok(spec)
}

/// Keeps a request's variable only if it comes from the downward API. Even a literal value could
/// copy one of the operator's variables, as `$(NAME)`.
pub fn downward_api_variable(variable: &Value) -> Option<Value> {
    let mut from = non_empty_fields(&variable["valueFrom"]);
    from.retain(|source, _| ["fieldRef", "resourceFieldRef"].contains(&source.as_str()));
    (!from.is_empty()).then(|| json!({"name": variable["name"], "valueFrom": from}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_may_narrow_the_operators_nodes_and_not_leave_them() {
        let defaults =
            non_empty_fields(&json!({"nodeSelector": {"pool": "a"}, "tolerations": [1]}));
        let place =
            |requested| placement(&defaults, &requested).map(Value::from).map_err(|it| it.message);
        let requested = json!({"nodeSelector": {"zone": "b"}, "serviceAccountName": "admin"});
        let expected = json!({"nodeSelector": {"pool": "a", "zone": "b"}, "tolerations": [1]});
        assert_eq!(place(requested), Ok(expected));
        let refused = |requested| place(requested).unwrap_err();
        assert!(refused(json!({"nodeSelector": {"pool": "b"}})).contains("nodeSelector.pool"));
        assert!(refused(json!({"tolerations": [2]})).contains("PodSpec.tolerations"));
    }
}
