//! Edits to objects that are kept as JSON, so that fields newer than our types pass through.

use serde_json::Value;
pub use slipway_resources::json::{items, push};

/// Appends the item, unless the list has one with the same value for `key`.
pub fn push_if_absent(list: &mut Value, key: &str, item: Value) {
    if !items(list).iter().any(|present| present[key] == item[key]) {
        push(list, item);
    }
}

/// Sets every field of `fields` in `object`.
pub fn extend(object: &mut Value, fields: Value) {
    if let Value::Object(fields) = fields {
        fields.into_iter().for_each(|(key, value)| object[key] = value);
    }
}

/// A copy of an object's named fields.
pub fn pick(object: &Value, fields: &[&str]) -> Value {
    let present = fields.iter().filter(|field| !object[field].is_null());
    present.map(|field| (*field, object[field].clone())).collect()
}

pub fn remove(object: &mut Value, field: &str) -> Option<Value> {
    object.as_object_mut()?.remove(field)
}

pub fn without_nulls(mut value: Value) -> Value {
    slipway_resources::json::drop_nulls(&mut value);
    value
}
