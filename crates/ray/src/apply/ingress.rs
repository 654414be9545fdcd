//! An Ingress changes only where its cluster's manifest has.
//!
//! KubeRay before 1.7 routed a single path and never undid an edit. To write what we would have
//! made could open the dashboard to more callers.

use serde_json::{Value, json};

use crate::json::patch_from;
use crate::observe::ChildView;

pub fn patch(held: &ChildView, wanted: &Value) -> Value {
    let mut patch = json!({});
    if held.applied.is_null() {
        return patch;
    }
    if held.applied["metadata"] != wanted["metadata"] {
        patch["metadata"] = patch_from(&held.applied["metadata"], &wanted["metadata"]);
    }
    let spec = carry_over(&held.applied["spec"], &wanted["spec"], &held.spec);
    patch["spec"] = patch_from(&held.spec, &spec);
    patch
}

/// `live`, with the differences between `old` and `new`.
fn carry_over(old: &Value, new: &Value, live: &Value) -> Value {
    match (old, new, live) {
        _ if old == new => live.clone(),
        (Value::Object(before), Value::Object(after), Value::Object(fields)) => {
            let mut fields = fields.clone();
            for key in before.keys().chain(after.keys()) {
                fields.insert(key.clone(), carry_over(&old[key], &new[key], &live[key]));
            }
            fields.into_iter().filter(|(_, field)| !field.is_null()).collect()
        }
        // We make one rule with one path.
        (Value::Array(before), Value::Array(after), Value::Array(items))
            if before.len() == 1 && after.len() == 1 && !items.is_empty() =>
        {
            let first = carry_over(&old[0], &new[0], &live[0]);
            [first].into_iter().chain(items[1..].iter().cloned()).collect()
        }
        _ => new.clone(),
    }
}
