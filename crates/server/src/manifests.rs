//! The schemas of every kind's manifest, for the OpenAPI document.

use serde_json::{Map, Value, json};
use slipway_kinds::{Kind, Properties};
use slipway_resources::schema::OpenApiSchema;

/// Adds `JobManifest`, a schema for each kind, and their parts.
pub fn add_to(schemas: &mut Map<String, Value>) {
    schemas.extend(kubernetes_types().as_object().cloned().unwrap_or_default());
    let mut manifests = Vec::new();
    for kind in Kind::own() {
        let OpenApiSchema { mut root, components } = kind.spec_schema();
        let Properties { api_version, kind, schema_prefix, .. } = kind.properties();
        let name = format!("{schema_prefix}{kind}");
        let spec_name = format!("{name}Spec");
        let mut spec = reference(&spec_name);
        if let Some(description) = root.as_object_mut().and_then(|it| it.remove("description")) {
            spec["description"] = description;
        }
        let constant = |value: &str| json!({"type": "string", "enum": [value], "default": value});
        let manifest = json!({
            "type": "object",
            "description": format!("A {kind} of {api_version}."),
            "required": ["apiVersion", "kind", "metadata", "spec"],
            "properties": {
                "apiVersion": constant(api_version), "kind": constant(kind),
                "metadata": reference("ObjectMeta"), "spec": spec,
            },
        });
        manifests.push(reference(&name));
        for (name, schema) in components.into_iter().chain([(spec_name, root), (name, manifest)]) {
            let known = schemas.entry(&name).or_insert_with(|| schema.clone());
            assert!(*known == schema, "two types have the schema name {name}");
        }
    }
    schemas.insert("JobManifest".to_owned(), json!({"oneOf": manifests}));
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

/// The fields that most jobs use. Every other field of Kubernetes' own types is allowed as an
/// additional property.
fn kubernetes_types() -> Value {
    let text = json!({"type": "string"});
    let list = |item: &Value| json!({"type": "array", "items": item});
    let texts = json!({"type": "object", "additionalProperties": text});
    let objects = list(&json!({"type": "object"}));
    let containers = list(&reference("Container"));
    let open = |required: &[&str], properties: Value| {
        let mut schema =
            json!({"type": "object", "properties": properties, "additionalProperties": true});
        if !required.is_empty() {
            schema["required"] = json!(required);
        }
        schema
    };
    json!({
        "ObjectMeta": open(&[], json!({
            "name": text, "generateName": text, "namespace": text, "labels": texts, "annotations": texts,
        })),
        "PodTemplate": open(&[], json!({"metadata": reference("ObjectMeta"), "spec": reference("PodSpec")})),
        "PodSpec": open(&["containers"], json!({
            "containers": containers, "initContainers": containers, "volumes": objects,
            "nodeSelector": texts, "tolerations": objects, "serviceAccountName": text,
            "priorityClassName": text, "terminationGracePeriodSeconds": {"type": "integer"},
        })),
        "Container": open(&["name"], json!({
            "name": text, "image": text, "imagePullPolicy": text, "command": list(&text),
            "args": list(&text), "workingDir": text, "env": list(&reference("EnvVar")),
            "resources": reference("ResourceRequirements"), "volumeMounts": objects,
        })),
        "EnvVar": open(&["name"], json!({"name": text, "value": text})),
        "ResourceRequirements": open(&[], json!({"requests": texts, "limits": texts})),
    })
}
