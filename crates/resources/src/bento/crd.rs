//! The two CustomResourceDefinitions, with upstream's columns.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::ApiResource;
use schemars::JsonSchema;
use serde_json::{Value, json};

use super::{BentoRequestSpec, BentoSpec, Open, bento_resource, request_resource};
use crate::schema;

pub fn crds() -> [CustomResourceDefinition; 2] {
    let open = schema::structural::<Open>();
    let mut request = object_schema::<BentoRequestSpec>();
    request["properties"]["status"] = json!({"type": "object", "properties": {
        "conditions": {"type": "array", "items": open},
        "imageBuilderPodStatus": open,
        "slipway": open,
    }});
    let request_columns = [
        ("Bento-Tag", ".spec.bentoTag"),
        ("Download-Url", ".spec.downloadUrl"),
        ("Image", ".spec.image"),
        ("Image-Exists", ".status.conditions[?(@.type=='ImageExists')].status"),
        ("Bento-Available", ".status.conditions[?(@.type=='BentoAvailable')].status"),
        ("Image-Builder-Pod-Phase", ".status.imageBuilderPodStatus.phase"),
    ];

    let mut bento = object_schema::<BentoSpec>();
    bento["properties"]["status"] =
        json!({"type": "object", "properties": {"ready": {"type": "boolean"}}});
    bento["properties"]["spec"]["x-kubernetes-validations"] =
        json!([{"rule": "has(self.tag) || has(self.bentoTag)", "message": "tag is required"}]);
    [
        crd(&request_resource(), &request_columns, &request),
        crd(&bento_resource(), &[("Tag", ".spec.tag"), ("Image", ".spec.image")], &bento),
    ]
}

/// The schema of a whole object, with a `status` that may hold anything.
pub fn object_schema<Spec: JsonSchema>() -> Value {
    json!({
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": schema::object_metadata(),
            "spec": schema::structural::<Spec>(),
            "status": {},
        },
    })
}

fn crd(of: &ApiResource, columns: &[(&str, &str)], schema: &Value) -> CustomResourceDefinition {
    let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
    let columns = columns
        .iter()
        .map(|(name, path)| json!({"name": name, "type": "string", "jsonPath": path}));
    let definition = json!({
        "metadata": {"name": format!("{}.{}", of.plural, of.group)},
        "spec": {
            "group": of.group,
            "scope": "Namespaced",
            "names": {
                "kind": of.kind,
                "listKind": format!("{}List", of.kind),
                "plural": of.plural,
                "singular": of.kind.to_ascii_lowercase(),
            },
            "versions": [{
                "name": of.version,
                "served": true,
                "storage": true,
                "additionalPrinterColumns": Vec::from_iter(columns.chain([age])),
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    });
    serde_json::from_value(definition).expect("the definition has the form of a CRD")
}
