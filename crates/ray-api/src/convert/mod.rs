//! Converts between the API's messages and Kubernetes objects. Nothing here does I/O.

mod check;
mod environment;
mod read;
mod template;
#[cfg(test)]
mod tests;
mod update;
mod volume;
mod write;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use slipway_resources::json::items;

pub use check::{check_service, template_names};
pub use read::{read_event, read_service};
pub use template::{PodSize, read_template, write_template};
pub use update::updated;
pub use write::write_service;

/// The API sees only the services that have this label.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "kuberay-apiserver");
pub const TEMPLATE_LABEL: (&str, &str) = ("ray.io/config-type", "compute-template");
const USER_LABEL: &str = "ray.io/user";
const TEMPLATE_NAME: &str = "ray.io/compute-template";
const IMAGE_AS_GIVEN: &str = "ray.io/compute-image";

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn number(value: &Value) -> i32 {
    value.as_i64().and_then(|number| number.try_into().ok()).unwrap_or_default()
}

fn list<T>(list: &Value, read: impl FnMut(&Value) -> T) -> Vec<T> {
    items(list).iter().map(read).collect()
}

fn texts(map: &Value) -> BTreeMap<String, String> {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
}

/// `None` for an empty string, so that its field is omitted.
fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Removes the fields that are null or an empty list.
fn pruned(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(pruned).collect(),
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, it)| !it.is_null() && *it != json!([]));
            set.map(|(key, field)| (key, pruned(field))).collect()
        }
        other => other,
    }
}
