//! Updates an Ingress only in the fields that its cluster's manifest has changed.
//!
//! KubeRay before 1.7 routed a single path, and never reverted a user's edit. Writing the whole
//! Ingress could therefore open the dashboard to more callers. Server-side apply cannot change one
//! field of a rule, because `rules` is an atomic list.

use serde_json::Value;

use crate::observe::{APPLIED, CHILD_LABEL, Child};

/// The merge patch for the `live` Ingress. One that KubeRay made gains only our label and annotation.
pub fn patch(live: &Value, desired: &Child) -> Value {
    let applied = live["metadata"]["annotations"][APPLIED].as_str();
    let applied: Option<Value> = applied.and_then(|text| serde_json::from_str(text).ok());
    let mut patch = carry_over(applied.as_ref().unwrap_or(&desired.object), &desired.object, live);
    patch["metadata"]["annotations"][APPLIED] = desired.object.to_string().into();
    patch["metadata"]["labels"][CHILD_LABEL] = "true".into();
    patch
}

/// `live`, with the differences between `old` and `new`. A field that `new` has dropped is null.
fn carry_over(old: &Value, new: &Value, live: &Value) -> Value {
    match (old, new, live) {
        _ if old == new => live.clone(),
        (Value::Object(before), Value::Object(after), Value::Object(fields)) => {
            let mut fields = fields.clone();
            for key in before.keys().chain(after.keys()) {
                fields.insert(key.clone(), carry_over(&old[key], &new[key], &live[key]));
            }
            fields.into()
        }
        // A rendered Ingress has one rule with one path. Further ones are the user's.
        (Value::Array(before), Value::Array(after), Value::Array(items))
            if before.len() == 1 && after.len() == 1 && !items.is_empty() =>
        {
            let first = carry_over(&old[0], &new[0], &live[0]);
            [first].into_iter().chain(items[1..].iter().cloned()).collect()
        }
        _ => new.clone(),
    }
}
