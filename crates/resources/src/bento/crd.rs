//! The two CustomResourceDefinitions, with upstream's columns.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::json;

use super::{BentoRequestSpec, BentoSpec, Open, bento_resource, request_resource};
use crate::crd::{AGE, define};
use crate::schema;

pub fn request_crd() -> CustomResourceDefinition {
    let open = schema::structural::<Open>();
    let mut request = schema::object_of::<BentoRequestSpec>();
    request["properties"]["status"] = json!({"type": "object", "properties": {
        "conditions": {"type": "array", "items": open},
        "imageBuilderPodStatus": open,
        "slipway": open,
    }});
    let request_columns = [
        ("Bento-Tag", "string", ".spec.bentoTag"),
        ("Download-Url", "string", ".spec.downloadUrl"),
        ("Image", "string", ".spec.image"),
        ("Image-Exists", "string", ".status.conditions[?(@.type=='ImageExists')].status"),
        ("Bento-Available", "string", ".status.conditions[?(@.type=='BentoAvailable')].status"),
        ("Image-Builder-Pod-Phase", "string", ".status.imageBuilderPodStatus.phase"),
        AGE,
    ];
    define(&request_resource(), &request, &request_columns)
}

pub fn bento_crd() -> CustomResourceDefinition {
    let mut bento = schema::object_of::<BentoSpec>();
    bento["properties"]["status"] =
        json!({"type": "object", "properties": {"ready": {"type": "boolean"}}});
    bento["properties"]["spec"]["x-kubernetes-validations"] =
        json!([{"rule": "has(self.tag) || has(self.bentoTag)", "message": "tag is required"}]);
    let bento_columns = [("Tag", "string", ".spec.tag"), ("Image", "string", ".spec.image"), AGE];
    define(&bento_resource(), &bento, &bento_columns)
}
