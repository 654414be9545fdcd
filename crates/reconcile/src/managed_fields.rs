//! Transfers fields between the managers in `metadata.managedFields`.

use serde_json::{Map, Value, json};

/// Moves each field that `takes(manager, path)` selects, with everything below it, to
/// the `Apply` entry of `new_manager`. Returns `None` if there is nothing to move.
pub(crate) fn transfer(
    mut entries: Vec<Value>,
    new_manager: &str,
    api_version: &str,
    takes: impl Fn(&str, &[&str]) -> bool,
) -> Option<Vec<Value>> {
    let is_main_resource = |entry: &Value| entry["subresource"].is_null();
    let is_ours = |entry: &Value| entry["manager"] == new_manager && entry["operation"] == "Apply";
    let own = entries.extract_if(.., |entry| is_main_resource(entry) && is_ours(entry)).last();
    let mut taken = Map::new();
    for entry in entries.iter_mut().filter(|entry| is_main_resource(entry)) {
        let manager = entry["manager"].as_str().unwrap_or_default().to_owned();
        let Some(fields) = entry["fieldsV1"].as_object_mut() else { continue };
        union(&mut taken, extract(fields, &[], &|path| takes(&manager, path)));
    }
    if taken.is_empty() {
        return None;
    }
    union(&mut taken, own.and_then(|it| it["fieldsV1"].as_object().cloned()).unwrap_or_default());
    entries.retain(|entry| entry["fieldsV1"] != json!({}));
    entries.push(json!({
        "manager": new_manager,
        "operation": "Apply",
        "apiVersion": api_version,
        "fieldsType": "FieldsV1",
        "fieldsV1": taken,
    }));
    Some(entries)
}

/// Removes the selected members from a set in the `FieldsV1` format, and returns them as a set.
fn extract(
    set: &mut Map<String, Value>,
    parent: &[&str],
    takes: &dyn Fn(&[&str]) -> bool,
) -> Map<String, Value> {
    let mut taken = Map::new();
    set.retain(|key, children| {
        let path = [parent, &[key.strip_prefix("f:").unwrap_or(key)]].concat();
        if takes(&path) {
            taken.insert(key.clone(), children.take());
            return false;
        }
        let below = children.as_object_mut().map(|children| extract(children, &path, takes));
        let Some(below) = below.filter(|below| !below.is_empty()) else { return true };
        taken.insert(key.clone(), below.into());
        *children != json!({})
    });
    taken
}

/// Adds one set in the `FieldsV1` format to another.
fn union(set: &mut Map<String, Value>, other: Map<String, Value>) {
    for (key, children) in other {
        match (set.get_mut(&key), children) {
            (Some(Value::Object(known)), Value::Object(children)) => {
                // A member is written as `{}` if it has no children, and otherwise with a `.`.
                if known.is_empty() != children.is_empty() {
                    known.insert(".".to_owned(), json!({}));
                }
                union(known, children);
            }
            (_, children) => drop(set.insert(key, children)),
        }
    }
}

#[test]
fn only_the_selected_fields_move_and_only_once() {
    let entry = |manager, operation, fields| json!({"manager": manager, "operation": operation, "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": fields});
    let labels = json!({"f:labels": {"f:team": {}}});
    let status = json!({"manager": "old", "subresource": "status", "fieldsV1": {"f:spec": {}}});
    let entries = vec![
        entry("us", "Apply", json!({"f:spec": {"f:a": {}}})),
        entry("us", "Update", json!({"f:spec": {"f:b": {}}})),
        entry("old", "Update", json!({"f:metadata": labels, "f:spec": {"f:b": {"f:c": {}}}})),
        status.clone(),
    ];
    let take_spec = |entries| transfer(entries, "us", "v1", |_, path| path == ["spec"]);
    let expected = vec![
        entry("old", "Update", json!({"f:metadata": labels})),
        status,
        entry("us", "Apply", json!({"f:spec": {"f:a": {}, "f:b": {".": {}, "f:c": {}}}})),
    ];
    assert_eq!(take_spec(entries), Some(expected.clone()));
    assert_eq!(take_spec(expected), None);

    let metadata = |labels| json!({"f:metadata": {"f:labels": labels}});
    let old = |labels| entry("old", "Update", metadata(labels));
    let ours = entry("us", "Apply", metadata(json!({"f:a": {}})));
    let take_a = |it| transfer(vec![it], "us", "v1", |_, path| path == ["metadata", "labels", "a"]);
    let rest = old(json!({".": {}, "f:b": {}}));
    assert_eq!(take_a(old(json!({".": {}, "f:a": {}, "f:b": {}}))), Some(vec![rest, ours.clone()]));
    assert_eq!(take_a(old(json!({"f:a": {}}))), Some(vec![ours]));
}
