//! Where a request's pods live: beside it, or in the operator's `--build-namespace`.
//!
//! There a name in the pod's spec would mean one of that namespace's Secrets or accounts, and a
//! label or an annotation could have a webhook or a network policy grant more. So a request chooses
//! only among nodes, and its variables are sent with the context.

use serde_json::{Map, Value, json};

use slipway_resources::bento::BentoRequestSpec;
use slipway_resources::problem::{Path, Problems};

use crate::error::{BuildError, Result};
use crate::settings::Settings;

/// A label, and two annotations that stand for an owner, which cannot be in another namespace.
pub const REQUEST_NAMESPACE: &str = "slipway.dev/request-namespace";
pub const REQUEST: &str = "slipway.dev/request";
pub const REQUEST_UID: &str = "slipway.dev/request-uid";
const NODE_CHOICES: [&str; 4] =
    ["nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"];

/// The fields of an object that are not empty.
pub fn given_fields(object: &Value) -> Map<String, Value> {
    let is_set = |(_, value): &(String, Value)| {
        ![json!(null), json!(""), json!([]), json!({})].contains(value)
    };
    object.as_object().cloned().into_iter().flatten().filter(is_set).collect()
}

/// Names each field of the request that a pod in the build namespace goes without.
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
        for field in given_fields(&object).keys().filter(|it| !NODE_CHOICES.contains(&it.as_str()))
        {
            let why = format!("is not used, since build pods run in the namespace {namespace}");
            problems.warn(Path::of(["spec", parent, field]), why);
        }
    }
}

/// The operator's fields of the pod's spec, with the request's choice of nodes where that leaves
/// the operator's whole.
pub fn placement(operators: &Map<String, Value>, asked: &Value) -> Result<Map<String, Value>> {
    let add = |to: &mut Map<String, Value>, parent: &str, (field, value): (String, Value)| {
        let refusal = format!(
            "spec.imageBuilderExtraPodSpec.{parent}{field} differs from the operator's, which holds \
             in the build namespace"
        );
        (*to.entry(field).or_insert(value.clone()) == value)
            .then_some(())
            .ok_or(BuildError::permanent(refusal))
    };
    let (mut spec, mut asked) = (operators.clone(), given_fields(asked));
    asked.retain(|field, _| NODE_CHOICES.contains(&field.as_str()));
    if let Some(Value::Object(labels)) = asked.remove("nodeSelector") {
        let selector = spec.get("nodeSelector").and_then(Value::as_object);
        let mut selector = selector.cloned().unwrap_or_default();
        labels.into_iter().try_for_each(|label| add(&mut selector, "nodeSelector.", label))?;
        spec.insert("nodeSelector".to_owned(), selector.into());
    }
    asked.into_iter().try_for_each(|field| add(&mut spec, "", field))?;
    Ok(spec)
}

/// The request's variable, if it tells only of the pod itself. Even a plain value could copy one of
/// the operator's, as `$(NAME)`.
pub fn harmless_variable(variable: &Value) -> Option<Value> {
    let mut from = given_fields(&variable["valueFrom"]);
    from.retain(|source, _| ["fieldRef", "resourceFieldRef"].contains(&source.as_str()));
    (!from.is_empty()).then(|| json!({"name": variable["name"], "valueFrom": from}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_may_narrow_the_operators_nodes_and_not_leave_them() {
        let operators = given_fields(&json!({"nodeSelector": {"pool": "a"}, "tolerations": [1]}));
        let place = |asked| placement(&operators, &asked).map(Value::from).map_err(|it| it.message);
        let asked = json!({"nodeSelector": {"zone": "b"}, "serviceAccountName": "admin"});
        let expected = json!({"nodeSelector": {"pool": "a", "zone": "b"}, "tolerations": [1]});
        assert_eq!(place(asked), Ok(expected));
        let refused = |asked| place(asked).unwrap_err();
        assert!(refused(json!({"nodeSelector": {"pool": "b"}})).contains("nodeSelector.pool"));
        assert!(refused(json!({"tolerations": [2]})).contains("PodSpec.tolerations"));
    }
}
