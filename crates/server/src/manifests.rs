//! The job kinds' schemas for the OpenAPI document, made from their CRDs.
//!
//! A CRD repeats each type wherever it is used. Here each has a name, so that generated clients
//! have one class for it.

use serde_json::{Map, Value, json};
use slipway_kinds::{Kind, Properties};

/// Adds `JobManifest`, a schema for each kind, and their parts.
pub fn add_to(schemas: &mut Map<String, Value>) {
    schemas.extend(kubernetes_types().as_object().cloned().unwrap_or_default());
    let mut manifests = Vec::new();
    for kind in Kind::all() {
        let crd = kind.crd();
        let Properties { api_version, kind, schema_prefix: group_prefix, .. } = kind.properties();
        let name = format!("{group_prefix}{kind}");
        let mut spec =
            json!(crd.spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"].take();
        SchemaNamer { schemas, group_prefix, owner: &name }
            .name_parts(&mut spec, &format!("{name}Spec"));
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
        schemas.insert(name, manifest);
    }
    schemas.insert("JobManifest".to_owned(), json!({"oneOf": manifests}));
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

struct SchemaNamer<'a> {
    schemas: &'a mut Map<String, Value>,
    group_prefix: &'a str,
    owner: &'a str,
}

impl SchemaNamer<'_> {
    /// Replaces each object in the schema, the innermost first, with a reference.
    fn name_parts(&mut self, schema: &mut Value, name: &str) {
        let Some(keywords) = schema.as_object_mut() else { return };
        if keywords.get("x-kubernetes-int-or-string").is_some() {
            keywords.insert("anyOf".into(), json!([{"type": "integer"}, {"type": "string"}]));
        }
        keywords.retain(|key, _| !key.starts_with("x-") && key != "nullable" && key != "default");
        for inner in ["items", "additionalProperties"] {
            let one = if name.ends_with("ReplicaSpecs") { "ReplicaSpec" } else { singular(name) };
            keywords.get_mut(inner).into_iter().for_each(|schema| self.name_parts(schema, one));
        }
        let Some(Value::Object(fields)) = keywords.get_mut("properties") else { return };
        if name == "Template" && fields.contains_key("spec") {
            *schema = reference("PodTemplate");
            return;
        }
        for (field, schema) in fields {
            let (first, rest) = field.split_at(field.ceil_char_boundary(1));
            self.name_parts(schema, &format!("{}{rest}", first.to_ascii_uppercase()));
        }
        // The description stays on the field, since other fields may share the type.
        let description = keywords.remove("description");
        let mut names =
            ["", self.group_prefix, self.owner].map(|prefix| format!("{prefix}{name}")).to_vec();
        names.extend((2..10).map(|number| format!("{}{name}{number}", self.owner)));
        let is_free_or_same =
            |name: &String| self.schemas.get(name).is_none_or(|known| known == &*schema);
        if let Some(name) = names.into_iter().find(is_free_or_same) {
            let named = std::mem::replace(schema, reference(&name));
            self.schemas.insert(name, named);
        }
        description.into_iter().for_each(|text| schema["description"] = text);
    }
}

fn singular(name: &str) -> &str {
    name.strip_suffix('s').unwrap_or(name)
}

/// The fields that most jobs use. Every other field of Kubernetes' own types is allowed as an additional property.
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
