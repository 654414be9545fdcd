//! Converts a container's environment variables.

use serde_json::{Value, json};

use super::{items, non_empty, text};
use crate::proto::env_value_from::Source;
use crate::proto::{EnvValueFrom, EnvironmentVariables};

/// Each source with its field in `valueFrom`, and the fields in that for the message's `name` and
/// `key`.
const SOURCES: [(Source, &str, &str, &str); 4] = [
    (Source::Configmap, "configMapKeyRef", "name", "key"),
    (Source::Secret, "secretKeyRef", "name", "key"),
    (Source::Resourcefield, "resourceFieldRef", "containerName", "resource"),
    (Source::Field, "fieldRef", "", "fieldPath"),
];
/// For the autoscaler, these sources become `envFrom` entries.
const ENV_FROM_SOURCES: [(Source, &str); 2] =
    [(Source::Configmap, "configMapRef"), (Source::Secret, "secretRef")];

fn value_from(source: Source, name: impl Into<String>, key: impl Into<String>) -> EnvValueFrom {
    EnvValueFrom { source: source.into(), name: name.into(), key: key.into() }
}

/// The variables that every head, or every worker, is given.
pub fn built_in(is_head: bool) -> EnvironmentVariables {
    let mut all = EnvironmentVariables::default();
    let mut add = |variable: &str, source: Source, name: &str, key: &str| {
        all.values_from.insert(variable.into(), value_from(source, name, key));
    };
    add("MY_POD_IP", Source::Field, "", "status.podIP");
    if !is_head {
        add("MY_POD_NAME", Source::Field, "", "metadata.name");
        add("CPU_REQUEST", Source::Resourcefield, "ray-worker", "requests.cpu");
        add("CPU_LIMITS", Source::Resourcefield, "ray-worker", "limits.cpu");
        add("MEMORY_REQUESTS", Source::Resourcefield, "ray-worker", "requests.memory");
        add("MEMORY_LIMITS", Source::Resourcefield, "ray-worker", "limits.memory");
        all.values.insert("RAY_DISABLE_DOCKER_CPU_WARNING".into(), "1".into());
        all.values.insert("TYPE".into(), "worker".into());
    }
    all
}

pub fn write(variables: &EnvironmentVariables) -> Vec<Value> {
    let literal = |(name, value): (_, &String)| json!({"name": name, "value": non_empty(value)});
    let references = variables.values_from.iter().filter_map(|(variable, from)| {
        let (_, reference, name, key) =
            SOURCES.into_iter().find(|(source, ..)| *source == from.source())?;
        let mut fields = json!({key: from.key});
        if !name.is_empty() {
            fields[name] = non_empty(&from.name).into();
        }
        Some(json!({"name": variable, "valueFrom": {reference: fields}}))
    });
    variables.values.iter().map(literal).chain(references).collect()
}

pub fn read(env: &Value) -> EnvironmentVariables {
    let mut variables = EnvironmentVariables::default();
    for variable in items(env) {
        let from = SOURCES.into_iter().find_map(|(source, reference, name, key)| {
            let fields = variable["valueFrom"].get(reference)?;
            Some(value_from(source, text(&fields[name]), text(&fields[key])))
        });
        let name = text(&variable["name"]);
        match from {
            Some(from) => drop(variables.values_from.insert(name, from)),
            None => drop(variables.values.insert(name, text(&variable["value"]))),
        }
    }
    variables
}

/// The autoscaler's `env` and `envFrom`.
pub fn write_for_autoscaler(variables: &EnvironmentVariables) -> (Vec<Value>, Vec<Value>) {
    let mut single = variables.clone();
    let mut whole = Vec::new();
    single.values_from.retain(|_, from| {
        let reference = ENV_FROM_SOURCES.into_iter().find(|(source, _)| *source == from.source());
        whole.extend(reference.map(|(_, reference)| json!({reference: {"name": from.name}})));
        reference.is_none()
    });
    // Sorted because reading them back changes their keys, and writing them again must give the
    // same order.
    whole.sort_by_key(Value::to_string);
    whole.dedup();
    (write(&single), whole)
}

pub fn read_for_autoscaler(options: &Value) -> Option<EnvironmentVariables> {
    let mut variables = read(&options["env"]);
    for entry in items(&options["envFrom"]) {
        for (source, reference) in ENV_FROM_SOURCES {
            let Some(name) = entry.get(reference).map(|it| text(&it["name"])) else { continue };
            let is_taken = variables.values_from.contains_key(&name);
            let key = if is_taken { format!("{name}-{reference}") } else { name.clone() };
            variables.values_from.insert(key, value_from(source, name, ""));
        }
    }
    Some(variables).filter(|variables| *variables != EnvironmentVariables::default())
}
