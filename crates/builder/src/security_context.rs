//! The build container's security context, and the flag that overrides it.

use k8s_openapi::api::core::v1::SecurityContext;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The default context, with the operator's fields applied over it. A null removes a field.
pub fn with_overrides(overrides: Option<&Map<String, Value>>) -> Map<String, Value> {
    // No capability is added. buildah makes a user namespace and mounts inside it, which the
    // runtimes' default profiles forbid.
    let defaults = [
        ("privileged", json!(false)),
        ("runAsUser", json!(0)),
        ("seccompProfile", json!({"type": "Unconfined"})),
        ("appArmorProfile", json!({"type": "Unconfined"})),
    ];
    let mut all = Map::from_iter(defaults.map(|(field, value)| (field.to_owned(), value)));
    all.extend(overrides.cloned().unwrap_or_default());
    all.retain(|_, value| !value.is_null());
    all
}

/// Reads `--build-security-context`.
pub fn parse(text: &str) -> Result<Map<String, Value>, String> {
    let given: Value = serde_saphyr::from_str(text).map_err(|_| "expected JSON or YAML")?;
    let known = SecurityContext::deserialize(&given).map_err(|error| error.to_string())?;
    if known.privileged == Some(true) {
        return Err("build pods are never privileged; add the capabilities that they lack".into());
    }
    match unknown_field(&given, &json!(known)) {
        Some(field) => Err(format!("a container's securityContext has no field {field}")),
        None => Ok(given.as_object().cloned().unwrap_or_default()),
    }
}

fn unknown_field(given: &Value, known: &Value) -> Option<String> {
    let mut set = given.as_object()?.iter().filter(|(_, value)| !value.is_null());
    set.find_map(|(field, value)| match known.get(field) {
        Some(known) => Some(format!("{field}.{}", unknown_field(value, known)?)),
        None => Some(field.clone()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_operators_fields_replace_ours_and_a_mistake_is_named() {
        let chosen = parse(r#"{"capabilities": {"add": ["SETFCAP"]}, "appArmorProfile": null}"#);
        let expected = json!({
            "privileged": false, "runAsUser": 0, "seccompProfile": {"type": "Unconfined"},
            "capabilities": {"add": ["SETFCAP"]},
        });
        assert_eq!(Value::from(with_overrides(Some(&chosen.unwrap()))), expected);
        for (text, words) in [
            ("{capabilities: {ad: [A]}}", "no field capabilities.ad"),
            ("hostUsers: false", "no field hostUsers"),
            ("runAsUser: root", "expected i64"),
            ("privileged: true", "never privileged"),
            ("[]", "expected"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(words), "{text}: {message}");
        }
    }
}
